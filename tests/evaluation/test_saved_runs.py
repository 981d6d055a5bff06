"""Predictions files: resuming from them, and comparing against them."""

import gzip
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from text import tiny_checkpoints as tiny
from torch.utils.data import DataLoader, TensorDataset

from fastnn_client import InputError, Outputs, evaluate
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.fingerprints import fingerprinter
from fastnn_client.processors import (
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    TokenizedProcessor,
)

REVIEWS = [{"text": tiny.sentence(1 + 7 * n % 30, n), "label": n % 2} for n in range(90)]
QUESTIONS = [
    {"question": "who works", "context": (text := tiny.sentence(6, n)), "answers": [text]}
    for n in range(30)
]
GENERATOR = torch.Generator().manual_seed(0)
LOADER = DataLoader(
    TensorDataset(torch.randn(50, 4, generator=GENERATOR), torch.arange(50) % 3), batch_size=8
)
RUNS = {
    "sentiment": (REVIEWS, TextClassificationProcessor),
    "answers": (QUESTIONS, QuestionAnsweringProcessor),
    "linear": (LOADER, None),
}


def rows_sent(client):
    return int(client.server.statistics()[0].get("inference_count", 0))


def read(path):
    content = path.read_bytes()
    lines = (gzip.decompress(content) if path.suffix == ".gz" else content).splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", ["p.jsonl", "p.jsonl.gz"])
@pytest.mark.parametrize("model", RUNS)
def test_a_file_cut_anywhere_resumes_to_the_same_score(served, tmp_path, model, name):
    (data, kind), path = RUNS[model], tmp_path / name
    with served.client(model) as client:
        processor = kind and kind.from_client(client)
        options = {"predictions": path, "resume": True, "progress": False}
        whole = evaluate(client, data, processor, **options)
        content, lines = path.read_bytes(), read(path)
        assert len(lines) == whole.examples
        for size in [*random.Random(0).sample(range(len(content)), 3), len(content)]:
            path.write_bytes(content[:size])
            before = rows_sent(client)
            again = evaluate(client, data, processor, **options)
            assert (again.metrics, again.intervals) == (whole.metrics, whole.intervals)
            assert (again.confusion, again.run.fingerprint) == (
                whole.confusion,
                whole.run.fingerprint,
            )
            assert [line["fingerprint"] for line in read(path)] == [x["fingerprint"] for x in lines]
            assert rows_sent(client) - before == whole.examples - again.resumed
            if path.suffix == ".jsonl" and kind:
                assert again.resumed == content[:size].count(b"\n")
    assert again.resumed == whole.examples


def test_tokenized_rows_score_and_resume_as_with_a_subclass_that_sees_tensors(served, tmp_path):
    class SeesTensors(TokenizedProcessor):
        def judge(self, example, result, target):
            assert type(result) is Outputs
            return super().judge(example, result, target)

    def run(kind, name):
        options = {"resume": True, "batch_tokens": 1, "concurrency": 1, "progress": False}
        report = evaluate(client, rows, kind(), predictions=tmp_path / name, **options)
        saved = [line["exact"] for line in read(tmp_path / name)]
        return report.metrics, report.confusion, report.worst_errors, saved

    with served.client("sentiment") as client:
        tokenizer = TextClassificationProcessor.from_client(client).tokenizer
        rows = [{**tokenizer(review["text"]), "labels": review["label"]} for review in REVIEWS]
        expected, path = run(SeesTensors, "subclass.jsonl"), tmp_path / "plain.jsonl"
        assert run(TokenizedProcessor, path.name) == expected
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        assert run(TokenizedProcessor, path.name) == expected


def test_other_data_and_options_are_refused_and_the_file_is_kept(served, tmp_path):
    path = tmp_path / "p.jsonl"
    options = {"predictions": path, "resume": True, "progress": False}
    with served.client("sentiment") as client:
        processor = TextClassificationProcessor.from_client(client)
        evaluate(client, REVIEWS[:20], processor, **options)
        content = path.read_bytes()
        shorter = TextClassificationProcessor.from_client(client, max_length=9)
        relabelled = [*REVIEWS[:5], {**REVIEWS[5], "label": 0}, *REVIEWS[6:]]
        for data, own, cause in [
            (REVIEWS[1:], processor, "other data.*example 0 differs"),
            (relabelled, processor, "other data or labels: example 5"),
            (REVIEWS[:10], processor, "it has 20 examples, and the data 10"),
            (REVIEWS, shorter, "option max_length"),
        ]:
            with pytest.raises(InputError, match=cause):
                evaluate(client, data, own, **options)
            assert path.read_bytes() == content
        path.write_bytes(content.replace(b'"version": "1"', b'"version": "7"'))
        with pytest.raises(InputError, match="version '7', not '1'"):
            evaluate(client, REVIEWS, processor, **options)


def test_a_failed_run_keeps_its_results_and_says_how_to_go_on(served, tmp_path):
    options = {"predictions": tmp_path / "p.jsonl", "progress": False}
    with served.client("sentiment") as client:
        processor = TextClassificationProcessor.from_client(client)
        with pytest.raises(InputError, match="example 70: unknown label.*--resume"):
            evaluate(client, [*REVIEWS[:70], {"text": "a", "label": "?"}], processor, **options)
        mended = evaluate(client, REVIEWS, processor, resume=True, **options)
        assert mended.resumed == 70
        assert mended.metrics == evaluate(client, REVIEWS, processor, progress=False).metrics


@pytest.mark.parametrize("model", RUNS)
def test_a_model_against_itself_differs_in_nothing(served, tmp_path, model):
    (data, kind), path = RUNS[model], tmp_path / "p.jsonl"
    with served.client(model) as client, served.client(model, "http") as twin:
        processor = kind and kind.from_client(client, max_length=16)
        first = evaluate(client, data, processor, predictions=path, against=twin, progress=False)
        second = evaluate(client, data, processor, against=path, progress=False)
        for report in first, second:
            assert report.against.metrics == first.metrics
            assert (report.against.fixed, report.against.broken, report.against.worse) == (0, 0, ())
        with pytest.raises(InputError, match="other data"):
            evaluate(client, list(data)[1:], processor, against=path, progress=False)


def test_a_loader_of_texts_and_labels(served):
    loader = DataLoader([("good", 1), ("bad", 0), ("so good", 1), ("dull", 1)], batch_size=2)
    with served.client("wordy") as client:
        assert evaluate(client, loader, progress=False).metrics["accuracy"] == 75


@dataclass(frozen=True)
class Pair:
    left: object
    right: object


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
numeric = arrays.arrays(
    st.sampled_from(["f2", "f4", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
)
values = st.recursive(
    leaves | numeric | numeric.map(torch.tensor) | st.integers(0, 9).map(np.float32),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.integers() | st.just("$"), inner)
    ),
    max_leaves=6,
)


@given(values)
def test_a_result_comes_back_as_it_was(value):
    text = json.dumps(typed_json.dump(value), allow_nan=False)
    restored = typed_json.load(json.loads(text))
    assert (repr(restored), json.dumps(typed_json.dump(restored))) == (repr(value), text)


def test_a_file_cannot_name_a_class_that_is_no_record():
    with pytest.raises(ValueError, match="not a class of results"):
        typed_json.load({"$": "subprocess:Popen", "args": "true"})


def test_a_fingerprint_stays_what_saved_files_hold():
    fingerprint = fingerprinter(None)
    example = {"text": "é", "ids": [1, 2**40], "label": 0.5, "pixels": torch.ones(2, 2)}
    assert (
        fingerprint({"source": "a.csv:2", **example}) == fingerprint(example) == "803a253a17544e81"
    )
    assert fingerprint({**example, "ids": [1, 2]}) != fingerprint(example)

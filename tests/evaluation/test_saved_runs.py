"""Predictions files: resuming from them, and comparing against them."""

import gzip
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from text import tiny_checkpoints as tiny
from torch.utils.data import DataLoader, TensorDataset

from fastnn_client import InputError, evaluate
from fastnn_client.processors import (
    Processor,
    QuestionAnsweringProcessor,
    Row,
    TextClassificationProcessor,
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


def read(path):
    content = path.read_bytes()
    lines = (gzip.decompress(content) if path.suffix == ".gz" else content).splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]  # NaN is no JSON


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
            again = evaluate(client, data, processor, **options)
            assert (again.metrics, again.intervals) == (whole.metrics, whole.intervals)
            assert (again.confusion, again.run.fingerprint) == (
                whole.confusion,
                whole.run.fingerprint,
            )
            assert [line["fingerprint"] for line in read(path)] == [x["fingerprint"] for x in lines]
            assert (again.latency.rows if again.latency else 0) == whole.examples - again.resumed
            if path.suffix == ".jsonl" and kind:
                assert again.resumed == content[:size].count(b"\n")
    assert again.resumed == whole.examples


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


class Keeps:
    """A metric that adds the results to a list."""

    def __init__(self, results):
        self.update = lambda some, targets: results.extend(some)

    def compute(self):
        return 0


def scored_results(client, given, path):
    """The results that a metric gets, where the model's are `given` and `path` is resumed."""

    class Gives(Processor):
        def encode(self, example):
            return Row({"RAW": "a"}, context=example["label"])

        def decode(self, outputs, rows):
            return given[rows[0].context]

        def prediction_fields(self, example, result):
            return {}

    examples, results = [{"label": number} for number in range(len(given))], []
    options = {"predictions": path, "resume": True, "progress": False}
    evaluate(client, examples, Gives(), metrics={"none": Keeps(results)}, **options)
    return results


@settings(max_examples=15)
@given(st.lists(values, min_size=8, max_size=8))
def test_a_result_comes_back_as_it_was(served, tmp_path_factory, some):
    first, second = (tmp_path_factory.mktemp("results") / "p.jsonl" for _ in range(2))
    with served.client("raw") as client:
        scored_results(client, some, first)
        restored = scored_results(client, [None] * len(some), first)
        scored_results(client, restored, second)
    assert repr(restored) == repr(some)
    assert second.read_bytes() == first.read_bytes()


def test_a_file_cannot_name_a_class_that_is_no_record(served, tmp_path):
    path = tmp_path / "p.jsonl"
    with served.client("raw") as client:
        scored_results(client, [Pair(1, 2)], path)
        path.write_text(path.read_text().replace(f"{Pair.__module__}:Pair", "pathlib:Path"))
        with pytest.raises(InputError, match="pathlib:Path, which is not a class of results"):
            scored_results(client, [None], path)

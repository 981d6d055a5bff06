"""The base class: datasets, loaders, padding and pickling."""

import pickle
import subprocess
import sys
from itertools import count, islice

import pytest
import torch
from text.tiny_checkpoints import sentence, wordpiece_tokenizer
from torch.utils.data import DataLoader, Dataset

from fastnn_client import InputError
from fastnn_client.processors import (
    Processor,
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    load_processor,
)

TOKENIZER = wordpiece_tokenizer()
TEXTS = [sentence(1 + 7 * i % 12, seed=i) for i in range(21)]


class Summing(Processor):
    pad_values = {"numbers": 0}  # noqa: RUF012

    def encode(self, example):
        return {"numbers": example}

    def decode(self, outputs, rows):
        return int(outputs[0]["total"])


@pytest.fixture(scope="module")
def processor():
    return TextClassificationProcessor(wordpiece_tokenizer(), labels=["no", "yes"])


def plain(loader):
    return [(batch.indices.tolist(), batch["input_ids"].tolist()) for batch in loader]


def test_a_subclass_needs_only_encode_and_decode():
    (batch,) = Summing().process_batch([[1, 2], [3], [4, 5, 6]])
    assert batch["numbers"].tolist() == [[1, 2, 0], [3, 0, 0], [4, 5, 6]]
    assert Summing().process_output_batch({"total": batch["numbers"].sum(1)}, batch) == [3, 3, 15]


def test_nothing_is_padded_without_a_filler():
    processor = Summing()
    processor.pad_values = {}
    with pytest.raises(InputError, match="'numbers'.*pad_values"):
        list(processor.process_batch([[1, 2], [3]]))


def test_batches_equal_the_tokenizers_own(processor):
    loader = processor.process_batch(TEXTS, mini_batch_size=8)
    assert isinstance(loader, DataLoader)
    assert (len(loader), len(loader.dataset)) == (3, 21)
    for start, batch in zip((0, 8, 16), loader, strict=True):
        expected = TOKENIZER(TEXTS[start : start + 8], padding=True, return_tensors="pt")
        torch.testing.assert_close(dict(batch), dict(expected))
        assert batch.indices.tolist() == [*range(21)][start:][:8]


def test_grouping_by_length_pads_less_and_says_who_is_where(processor):
    ordered = list(processor.process_batch(TEXTS, 4))
    grouped = list(processor.process_batch(TEXTS, 4, group_by_length=True))
    assert sum(b["input_ids"].numel() for b in grouped) < sum(
        b["input_ids"].numel() for b in ordered
    )
    rows = {
        index: ids[mask.bool()].tolist()
        for batch in grouped
        for index, ids, mask in zip(
            batch.indices.tolist(), batch["input_ids"], batch["attention_mask"], strict=True
        )
    }
    assert [rows[i] for i in range(21)] == TOKENIZER(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("context", "workers"), [("fork", 2), pytest.param("spawn", 1, marks=pytest.mark.full)]
)
def test_workers_give_the_same_batches_even_from_a_generator(processor, context, workers):
    loader = processor.process_batch(
        iter(TEXTS), 4, num_workers=workers, multiprocessing_context=context
    )
    assert plain(loader) == plain(processor.process_batch(TEXTS, 4))


def test_an_endless_stream_is_read_lazily(processor):
    loader = processor.process_batch(sentence(3, seed) for seed in count())
    assert [batch.indices[0] for batch in islice(loader, 3)] == [0, 8, 16]
    with pytest.raises(TypeError):
        len(loader)


def test_windows_of_one_example_stay_in_one_batch():
    processor = QuestionAnsweringProcessor(wordpiece_tokenizer())
    examples = [("who", sentence(words, words)) for words in (5, 60, 6, 7, 300, 8)]
    loader = processor.process_batch(examples, mini_batch_size=4)
    batches = [batch.indices.tolist() for batch in loader]
    assert len(loader) == len(batches)
    assert [i for batch in batches for i in dict.fromkeys(batch)] == [0, 1, 2, 3, 4, 5]
    assert [set(batch) for batch in batches if len(batch) > 4] == [{4}]
    assert len(processor.process(examples)) == sum(map(len, batches))


def test_process_gives_a_dataset_for_your_own_loader(processor):
    dataset = processor.process(TEXTS)
    assert isinstance(dataset, Dataset)
    assert dataset[-1]["input_ids"].tolist() == TOKENIZER(TEXTS[-1])["input_ids"]
    own = DataLoader(dataset, 4, collate_fn=processor.collate, num_workers=2)
    assert plain(own) == plain(processor.process_batch(TEXTS, 4))


def test_a_streamed_dataset_is_not_repeated_by_workers(processor):
    stream = processor.process(dict.fromkeys(TEXTS).keys())
    loader = DataLoader(stream, 4, collate_fn=processor.collate, num_workers=2)
    assert sorted(i for batch in loader for i in batch.indices.tolist()) == [*range(21)]


def test_processors_and_batches_pickle(processor):
    copy = pickle.loads(pickle.dumps(processor))
    batches = pickle.loads(pickle.dumps(list(copy.process_batch(TEXTS))))
    assert plain(batches) == plain(processor.process_batch(TEXTS))


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("reviews.csv", "read_examples"),
        ({"text": "good"}, "in a list"),
        (DataLoader(["good", "bad"], 2), "DataLoader's dataset"),
        (["good", None], "example 1: it has no 'text'"),
        (
            [{"sentence": "good", "id": 7}],
            r"example 0 \(id 7\): it has no 'text'; it has: sentence",
        ),
        ([{"text": float("nan"), "source": "a.csv:3"}], "a.csv:3: 'text' must be a string"),
        (["\ud800"], "not valid Unicode"),
    ],
)
def test_bad_examples_are_named(processor, examples, message):
    with pytest.raises(InputError, match=message):
        list(processor.process_batch(examples))


def test_outputs_of_another_batch_are_refused(processor):
    (batch,) = processor.process_batch(TEXTS[:3])
    with pytest.raises(InputError, match="3 rows"):
        processor.process_output_batch({"logits": torch.zeros(4, 2)}, batch)
    with pytest.raises(InputError, match="gives left, right"):
        processor.process_output_batch(dict.fromkeys(["left", "right"], torch.zeros(3, 2)), batch)


def test_unknown_tasks_and_checkpoints_are_named(tmp_path):
    with pytest.raises(InputError, match="the tasks are question-answering"):
        load_processor("qa", tmp_path)
    with pytest.raises(InputError, match="cannot load"):
        load_processor("embedding", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="tokenizer"):
        load_processor("embedding", tmp_path)


def test_importing_a_processor_does_not_import_transformers():
    code = (
        "import sys; from fastnn_client.processors import QuestionAnsweringProcessor;"
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

"""Datasets and DataFrames as examples, and the names behind a `ClassLabel`."""

from functools import partial

import datasets
import pandas as pd
import pytest
import torch
from text import tiny_checkpoints as tiny

from fastnn_client import InputError
from fastnn_client.processors import (
    ImageClassificationProcessor,
    ObjectDetectionProcessor,
    Processor,
    Row,
    TextClassificationProcessor,
    TokenClassificationProcessor,
    TokenizedProcessor,
)

TOKENIZER = tiny.wordpiece_tokenizer()
FORMS = {
    "plain": lambda data: data,
    "torch": lambda data: data.with_format("torch"),
    "numpy": lambda data: data.with_format("numpy"),
    "pandas": lambda data: data.with_format("pandas"),
    "transformed": lambda data: data.with_transform(dict),
    "selected": lambda data: data.select([1, 0]).select([1, 0]),
    "streamed": lambda data: data.to_iterable_dataset(),
    "streamed torch": lambda data: data.to_iterable_dataset().with_format("torch"),
}


def dataset(key, labels, names, **columns):
    feature = datasets.ClassLabel(names=names)
    feature = datasets.List(feature) if isinstance(labels[0], list) else feature
    data = datasets.Dataset.from_dict({"other": labels, **columns}).cast_column("other", feature)
    return data.rename_column("other", key)


def examples_seen(kind, data, **options):
    """The examples in the form in which they reach the hooks of a processor of this kind."""

    class Shows(kind):
        def encode(self, example):
            return Row({}, context=example)

        def collate(self, rows):
            return Processor.collate(self, rows)

    return [row.context for batch in Shows(**options).process_batch(data) for row in batch.rows]


def targets(kind, data, **options):
    return list(map(kind(**options).target, examples_seen(kind, data, **options)))


classes = partial(targets, TextClassificationProcessor, tokenizer=TOKENIZER)


def classifier(labels, **options):
    return TextClassificationProcessor(TOKENIZER, labels=labels, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_labels_tags_and_boxes_go_by_name(form):
    data = form(dataset("label", [0, 1], ["POS", "neg"], input_ids=[[2, 3], [2, 9, 3]]))
    assert classes(data, labels=["neg", "pos"]) == [1, 0]
    assert targets(TokenizedProcessor, data, labels=["neg", "pos"]) == [1, 0]
    assert targets(TokenizedProcessor, data) == [0, 1]
    assert targets(ImageClassificationProcessor, data, labels=["a, neg", "b, pos"]) == [1, 0]

    data = form(dataset("label", [[0, 1], []], ["b", "a"]))
    several = classes(data, labels="ab", problem_type="multi_label_classification")
    assert several == [[1, 1], [0, 0]]

    data = dataset("tags", [[0, 1], [2]], ["S-LOC", "O", "B-PER"], tokens=[["a", "b"], ["c"]])
    tags = targets(TokenClassificationProcessor, form(data), tokenizer=TOKENIZER, labels=tiny.TAGS)
    assert tags == [["S-LOC", "O"], ["B-PER"]]

    data = form(dataset("labels", [[0], [1]], ["dog", "cat"], boxes=[[[0, 0, 1, 1]]] * 2))
    found = targets(ObjectDetectionProcessor, data, labels=["cat", "dog"])
    assert [one["labels"].tolist() for one in found] == [[1], [0]]


def test_a_tokenized_batch_holds_the_models_ids():
    data = dataset("label", [0, 1], ["pos", "neg"], input_ids=[[2, 3], [2, 9, 3]])
    processor = TokenizedProcessor(labels=["neg", "pos"])
    (batch,) = processor.process_batch(data, num_workers=1)
    assert batch["labels"].tolist() == [1, 0]
    assert processor.process(data)[0]["labels"] == 1


def test_other_names_go_by_id_only_where_each_resembles_the_models():
    imdb = dataset("label", [0, 1], ["neg", "pos"])
    assert classes(imdb, labels=["LABEL_0", "LABEL_1"]) == [0, 1]
    assert classes(imdb, labels=["NEGATIVE", "POSITIVE"]) == [0, 1]
    for labels in (["POSITIVE", "NEGATIVE"], ["pos", "other"], ["bad", "good"], tiny.SENTIMENTS):
        with pytest.raises(InputError, match="unknown label 'neg'"):
            classes(imdb, labels=labels)


def test_a_hidden_label_is_not_taken_for_the_last_class():
    with pytest.raises(InputError, match="unknown label -1"):
        classes(dataset("label", [-1], ["b", "a"]), labels="ab")


def test_slices_give_the_rows_of_the_dataset():
    data = datasets.Dataset.from_dict(
        {"n": range(2500), "ids": [[n] * (n % 3) for n in range(2500)]}
    )
    shuffled = data.shuffle(seed=0)
    assert examples_seen(Processor, shuffled) == shuffled.to_list()
    (first,) = examples_seen(Processor, data.take(1).with_format("torch"))
    assert isinstance(first["n"], torch.Tensor)


def test_a_users_processor_gets_the_datasets_own_values():
    data = dataset("label", [0, 1], ["b", "a"])
    assert targets(Processor, data) == [0, 1]
    assert targets(Processor, data.with_format("torch")) == [0, 1]


def test_a_data_frame_is_read_by_rows():
    frame = pd.DataFrame(
        {"text": ["a", "b"], "text_pair": ["c", None], "label": pd.Categorical(["y", "x"])}, [7, 3]
    )
    processor = classifier("xy")
    assert classes(frame, labels="xy") == [1, 0]
    assert [row.length for row in processor.process(frame)] == [5, 3]
    assert processor.process(frame["text"])[0].length == 3


@pytest.mark.parametrize(
    ("names", "expected"), [(["no", "yes"], [1, 1, 0, 0]), (["TRUE", "false"], [0, 0, 1, 1])]
)
def test_truth_values_are_names_first_and_else_ids(names, expected):
    labels = [True, "true", False, "False"]
    assert [classifier(names).target({"label": label}) for label in labels] == expected

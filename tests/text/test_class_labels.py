"""Datasets and DataFrames as examples, and the names behind a `ClassLabel`."""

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
    TextClassificationProcessor,
    TokenClassificationProcessor,
    TokenizedProcessor,
)
from fastnn_client.processors.loading import iterate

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


def targets(processor, data):
    examples = map(processor.as_example, iterate(processor.as_examples(data)))
    return list(map(processor.target, examples))


def classifier(labels, **options):
    return TextClassificationProcessor(TOKENIZER, labels=labels, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_labels_tags_and_boxes_go_by_name(form):
    data = form(dataset("label", [0, 1], ["POS", "neg"], input_ids=[[2, 3], [2, 9, 3]]))
    assert targets(classifier(["neg", "pos"]), data) == [1, 0]
    assert targets(TokenizedProcessor(labels=["neg", "pos"]), data) == [1, 0]
    assert targets(TokenizedProcessor(), data) == [0, 1]
    assert targets(ImageClassificationProcessor(labels=["a, neg", "b, pos"]), data) == [1, 0]

    data = form(dataset("label", [[0, 1], []], ["b", "a"]))
    several = classifier("ab", problem_type="multi_label_classification")
    assert targets(several, data) == [[1, 1], [0, 0]]

    data = dataset("tags", [[0, 1], [2]], ["S-LOC", "O", "B-PER"], tokens=[["a", "b"], ["c"]])
    tagger = TokenClassificationProcessor(TOKENIZER, labels=tiny.TAGS)
    assert targets(tagger, form(data)) == [["S-LOC", "O"], ["B-PER"]]

    data = form(dataset("labels", [[0], [1]], ["dog", "cat"], boxes=[[[0, 0, 1, 1]]] * 2))
    found = targets(ObjectDetectionProcessor(labels=["cat", "dog"]), data)
    assert [one["labels"].tolist() for one in found] == [[1], [0]]


def test_a_tokenized_batch_holds_the_models_ids():
    data = dataset("label", [0, 1], ["pos", "neg"], input_ids=[[2, 3], [2, 9, 3]])
    processor = TokenizedProcessor(labels=["neg", "pos"])
    (batch,) = processor.process_batch(data, num_workers=1)
    assert batch["labels"].tolist() == [1, 0]
    assert processor.process(data)[0]["labels"] == 1


def test_other_names_go_by_id_only_where_nothing_speaks_against_it(caplog):
    imdb = dataset("label", [0, 1], ["neg", "pos"])
    assert targets(classifier(["LABEL_0", "LABEL_1"]), imdb) == [0, 1]
    assert not caplog.text
    assert targets(classifier(["NEGATIVE", "POSITIVE"]), imdb) == [0, 1]
    assert caplog.text.count("'neg' as 'NEGATIVE', 'pos' as 'POSITIVE'") == 1
    for labels in (["POSITIVE", "NEGATIVE"], ["pos", "other"], tiny.SENTIMENTS):
        with pytest.raises(InputError, match="unknown label 'neg'"):
            targets(classifier(labels), imdb)


def test_a_hidden_label_is_not_taken_for_the_last_class():
    with pytest.raises(InputError, match="unknown label -1"):
        targets(classifier("ab"), dataset("label", [-1], ["b", "a"]))


def test_slices_give_the_rows_of_the_dataset():
    data = datasets.Dataset.from_dict(
        {"n": range(2500), "ids": [[n] * (n % 3) for n in range(2500)]}
    )
    shuffled = data.shuffle(seed=0)
    assert list(iterate(shuffled)) == shuffled.to_list()
    assert isinstance(next(iterate(data.with_format("torch")))["n"], torch.Tensor)


def test_a_users_processor_gets_the_datasets_own_values():
    data = dataset("label", [0, 1], ["b", "a"])
    assert targets(Processor(), data) == [0, 1]
    assert torch.stack(targets(Processor(), data.with_format("torch"))).tolist() == [0, 1]


def test_a_data_frame_is_read_by_rows():
    frame = pd.DataFrame(
        {"text": ["a", "b"], "text_pair": ["c", None], "label": pd.Categorical(["y", "x"])}, [7, 3]
    )
    processor = classifier("xy")
    assert targets(processor, frame) == [1, 0]
    assert [row.length for row in processor.process(frame)] == [5, 3]
    assert processor.process(frame["text"])[0].length == 3


@pytest.mark.parametrize(
    ("names", "expected"), [(["no", "yes"], [1, 1, 0, 0]), (["TRUE", "false"], [0, 0, 1, 1])]
)
def test_truth_values_are_names_first_and_else_ids(names, expected):
    labels = [True, "true", False, "False"]
    assert [classifier(names).target({"label": label}) for label in labels] == expected

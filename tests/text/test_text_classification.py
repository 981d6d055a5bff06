import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from text import tiny_checkpoints as tiny

from fastnn_client import InputError
from fastnn_client.processors import TextClassificationProcessor

MULTI = "multi_label_classification"
TEXTS = [tiny.sentence(words, words) for words in (1, 3, 9, 20, 200)]
TOKENIZERS = {side: tiny.wordpiece_tokenizer(truncation_side=side) for side in ("left", "right")}


def classifier(labels=tiny.SENTIMENTS, **options):
    return TextClassificationProcessor(TOKENIZERS["right"], labels=labels, **options)


@pytest.mark.parametrize(
    ("labels", "problem_type", "function"),
    [(tiny.SENTIMENTS, None, None), (tiny.SENTIMENTS, MULTI, None), (["score"], None, "none")],
)
def test_scores_equal_the_pipelines(tmp_path, labels, problem_type, function):
    name = "BertForSequenceClassification"
    model = tiny.save_checkpoint(tmp_path, name, labels, problem_type=problem_type)
    processor = TextClassificationProcessor.from_pretrained(tmp_path)
    pipeline = transformers.pipeline("text-classification", tmp_path, device="cpu")
    examples = [{"text": text} for text in TEXTS] + [{"text": "a", "text_pair": t} for t in TEXTS]
    for example, result in zip(examples, tiny.run_locally(processor, model, examples), strict=True):
        expected = pipeline(example, top_k=None, truncation=True, function_to_apply=function)
        assert result.label == expected[0]["label"]
        scores = {entry["label"]: entry["score"] for entry in expected}
        assert result.scores == pytest.approx([scores[label] for label in labels], abs=1e-4)
        if problem_type == MULTI:
            assert set(result.labels) == {label for label in labels if scores[label] > 0.5}


@given(
    st.integers(0, 30), st.integers(1, 30), st.integers(6, 20), st.sampled_from(["left", "right"])
)
def test_pairs_are_cut_as_the_tokenizer_cuts_them(first, second, max_length, side):
    tokenizer = TOKENIZERS[side]
    pair = tiny.sentence(first, 1), tiny.sentence(second, 2)
    processor = TextClassificationProcessor(tokenizer, labels="ab", max_length=max_length)
    row = processor.process([pair])[0]
    sizes = [len(tokenizer.tokenize(text)) for text in pair]
    assert row.truncated == (sum(sizes) + 3 > max_length)
    if min(sizes) < max_length:  # past that, the tokenizer may not see which text is longer
        expected = tokenizer(*pair, truncation=True, max_length=max_length)
        assert {name: value.tolist() for name, value in row.items()} == dict(expected)
    assert row.length == min(sum(sizes) + 3, max_length)


PIECES = st.sampled_from(
    [*"aB1 .\t\x00\x7f\u00e9\u00c9\u4e2d", "[MASK]", "[mask]", "Anna", "New Ee"]
)
MIXED = st.lists(PIECES, max_size=6).map("".join)


@pytest.mark.parametrize("added", ["New Ee", "\u00c9e"])
@pytest.mark.parametrize("lowercase", [True, False])
@settings(max_examples=15)
@given(st.lists(MIXED | st.tuples(MIXED, MIXED.filter(bool)), min_size=20, max_size=20))
def test_many_texts_at_once_get_the_tokenizers_own_ids(lowercase, added, texts):
    tokenizer = tiny.wordpiece_tokenizer(do_lower_case=lowercase)
    tokenizer.add_tokens([added])
    processor = TextClassificationProcessor(tokenizer, labels=tiny.SENTIMENTS)
    rows = processor.encode_batch([{"text": text} for text in texts * 4])
    expected = [tokenizer([text])["input_ids"][0] for text in texts]
    assert [row["input_ids"].tolist() for row in rows] == expected * 4


@pytest.mark.parametrize(
    "label", [2, "2", " 2 ", 2.0, "2.0", "Positive", " POSITIVE\t", np.int64(2), torch.tensor(2)]
)
def test_a_label_is_an_id_or_a_name_in_any_case(label):
    assert classifier().target({"label": label}) == 2


@pytest.mark.parametrize("label", [3, -1, 1.5, "pos", "", "nan", ["pos"], 10**400])
def test_an_unknown_label_is_named_beside_the_models(label):
    with pytest.raises(InputError, match="unknown label.*Negative, Neutral, Positive"):
        classifier().target({"label": label})


def test_names_that_are_numbers_win_over_ids():
    stars = classifier(["1", "2", "3"])
    assert stars.target({"label": "1"}) == 0
    for label in ("0", 1):  # the number 1 could be the name or the id
        with pytest.raises(InputError, match="label"):
            stars.target({"label": label})
    assert classifier(["0", "1"]).target({"label": 1}) == 1


@pytest.mark.parametrize(
    "label",
    [[0, 2], ["positive", "NEGATIVE"], "negative, positive", "0;2", [1, 0, 1], "[1.0, 0.0, 1.0]"],
)
def test_several_labels_are_names_ids_or_flags(label):
    assert classifier(problem_type=MULTI).target({"label": label}) == [1, 0, 1]


def test_two_labels_that_could_be_ids_or_flags_are_refused():
    processor = classifier(["a", "b"], problem_type=MULTI)
    assert processor.target({"label": [0.0, 1.0]}) == processor.target({"label": "b"}) == [0, 1]
    assert processor.target({"label": ""}) == processor.target({"label": []}) == [0, 0]
    with pytest.raises(InputError, match="ids or flags"):
        processor.target({"label": [0, 1]})


def test_a_regression_label_is_a_finite_number():
    assert classifier(["score"]).target({"label": " 3.5"}) == 3.5
    for label in ("high", "inf", float("nan")):
        with pytest.raises(InputError, match="must be a number"):
            classifier(["score"]).target({"label": label})


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (torch.zeros(1, 2), "has 3 labels, but the model scores 2"),
        (torch.zeros(1, 4, 3), "another task"),
        (torch.full((1, 3), torch.nan), "NaN"),
    ],
)
def test_logits_that_cannot_be_this_models_are_refused(logits, message):
    (batch,) = classifier().process_batch(["good"])
    with pytest.raises(InputError, match=message):
        classifier().process_output_batch({"logits": logits}, batch)


def test_one_label_may_stand_in_a_list():
    assert classifier().target({"label": ["positive"]}) == 2
    with pytest.raises(InputError, match="2 labels.*multi_label"):
        classifier().target({"label": ["positive", "neutral"]})


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("words", [(2000, 1000), (1000, 2000), (1500, 1500), (3, 2000)])
def test_long_pairs_are_cut_as_transformers_cuts_them(words, side):
    tokenizer = tiny.wordpiece_tokenizer(truncation_side=side)
    pair = [tiny.sentence(count, count) for count in words]
    row = TextClassificationProcessor(tokenizer, labels="ab").encode({"text": pair})
    assert row["input_ids"].tolist() == tokenizer(*pair, truncation=True)["input_ids"]
    assert row.truncated


def test_the_tokenizers_settings_and_later_tokens_are_followed():
    tokenizer, text = tiny.wordpiece_tokenizer(split_special_tokens=True), "a [SEP] <user> river"
    processor = TextClassificationProcessor(tokenizer, labels="ab")
    for _ in range(2):
        assert processor.encode({"text": text})["input_ids"].tolist() == tokenizer.encode(text)
        tokenizer.add_tokens(["<user>"])
    assert tokenizer.encode(text).count(tokenizer.sep_token_id) == 1

"""Tokenizing word by word gives what the tokenizer gives for the whole text."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text import tiny_checkpoints as tiny

from fastnn_client.processors import (
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    TokenClassificationProcessor,
)

PIECES = [*tiny.WORDS[:4], " ", " ", "  ", "\t", "\n", "\xa0", "\u0301", "É", "Σ", "東", "\0", ","]
texts = st.lists(st.sampled_from([*PIECES, "[MASK]", "x" * 60, "\u200b"]), max_size=12).map("".join)
TOKENIZER = tiny.wordpiece_tokenizer()
CLASSIFIER = TextClassificationProcessor(TOKENIZER, labels=tiny.SENTIMENTS)
TAGGER, UNCACHED = (TokenClassificationProcessor(TOKENIZER, labels=tiny.TAGS) for _ in range(2))
UNCACHED._words = None
ANSWERER = QuestionAnsweringProcessor(TOKENIZER)


@given(st.lists(texts, min_size=1, max_size=4))
def test_the_ids_are_the_tokenizers(some):
    assert CLASSIFIER._words is not None
    rows = CLASSIFIER.encode_batch([{"text": text} for text in some])
    expected = TOKENIZER(some, truncation=True).input_ids
    assert [row["input_ids"].tolist() for row in rows] == expected


@given(texts.map(lambda text: {"text": text}) | st.lists(texts).map(lambda own: {"tokens": own}))
def test_a_tagger_finds_the_same_words(example):
    cached, plain = (
        [(row["input_ids"].tolist(), row.context) for row in tagger.encode(example)]
        for tagger in (TAGGER, UNCACHED)
    )
    assert cached == plain


@given(texts)
def test_an_answerer_has_the_tokenizers_offsets(text):
    ((ids, offsets),) = ANSWERER._with_offsets([text])
    expected = TOKENIZER(text, add_special_tokens=False, return_offsets_mapping=True)
    assert (ids, list(map(tuple, offsets))) == (expected.input_ids, expected.offset_mapping)


@pytest.mark.parametrize("added", ["paris london", "paris\tlondon"])
def test_a_token_that_spans_words_is_kept_whole(added):
    tokenizer = tiny.wordpiece_tokenizer()
    tokenizer.add_tokens([added])
    row = TextClassificationProcessor(tokenizer, labels=["a", "b"]).encode({"text": "paris london"})
    assert row["input_ids"].tolist() == tokenizer("paris london").input_ids


def test_the_cache_is_not_pickled():
    processor = TextClassificationProcessor(TOKENIZER, labels=["a", "b"])
    size = len(pickle.dumps(processor))
    processor.encode({"text": " ".join(map(str, range(50)))})
    assert len(pickle.dumps(processor)) == size

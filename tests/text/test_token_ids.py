"""The ids, words and offsets of every text processor are those of transformers' tokenizer."""

import pickle
import string

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from text import tiny_checkpoints as tiny
from text.serverless import unpadded_rows
from tokenizers import Tokenizer, models, pre_tokenizers

from fastnn_client.processors import (
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    TokenClassificationProcessor,
)

PIECES = [*tiny.WORDS[:4], " ", " ", "  ", "\t", "\n", "\xa0", "\u0301", "É", "Σ", "東", "\0", ","]
texts = st.lists(st.sampled_from([*PIECES, "[MASK]", "x" * 60, "\u200b"]), max_size=12).map("".join)
TEXTS = [tiny.sentence(words, words) for words in (1, 3, 9, 20, 200)]
KINDS = [tiny.wordpiece_tokenizer, tiny.byte_level_tokenizer, tiny.metaspace_tokenizer]
TOKENIZERS = [make(truncation_side=side) for side in ("right", "left") for make in KINDS]
TOKENIZER = TOKENIZERS[0]
ROOMY = tiny.wordpiece_tokenizer(model_max_length=1000)  # no text of `texts` needs windows
CLASSIFIER = TextClassificationProcessor(TOKENIZER, labels=tiny.SENTIMENTS)
TAGGER = TokenClassificationProcessor(ROOMY, labels=tiny.TAGS)
ANSWERER = QuestionAnsweringProcessor(ROOMY)


@given(st.lists(texts, min_size=1, max_size=4))
def test_a_classifier_has_the_tokenizers_ids(some):
    rows = unpadded_rows(CLASSIFIER, some)
    assert [row["input_ids"] for row in rows] == TOKENIZER(some, truncation=True).input_ids


@pytest.mark.parametrize("tokenizer", TOKENIZERS[:3])
def test_texts_and_pairs_in_one_batch_equal_the_tokenizers_rows(tokenizer):
    given = [(text,) for text in TEXTS] + [("", "a"), ("who", TEXTS[-1]), ("",), ("[SEP] a",)]
    examples = [dict(zip(("text", "text_pair"), own, strict=False)) for own in given]
    processor = TextClassificationProcessor(tokenizer, labels="ab")
    expected = [dict(tokenizer(*own, truncation=True)) for own in given]
    assert unpadded_rows(processor, examples) == expected
    (batch,) = processor.process_batch(examples, len(examples))
    assert [row.index for row in batch.rows if row.truncated] == [4, 6]


@given(texts | st.lists(texts))
def test_a_tagger_has_the_tokenizers_ids_and_reads_each_word_at_its_first_token(example):
    split = isinstance(example, list)
    expected = ROOMY(example, is_split_into_words=split)
    (batch,) = TAGGER.process_batch([{"tokens" if split else "text": example}])
    assert batch["input_ids"].tolist() == [expected.input_ids]

    tag_ids = torch.arange(len(expected.input_ids)) % len(tiny.TAGS)
    logits = torch.eye(len(tiny.TAGS))[tag_ids]
    (result,) = TAGGER.process_output_batch({"logits": logits[None]}, batch)
    words = range(len(example)) if split else sorted(set(expected.word_ids()) - {None})
    spans = map(expected.word_to_tokens, words)
    assert list(result.tags) == [tiny.TAGS[tag_ids[s.start]] if s else "O" for s in spans]
    shown = example if split else [example[slice(*expected.word_to_chars(n))] for n in words]
    assert list(result.words) == shown


@given(texts)
def test_an_answerer_has_the_tokenizers_ids_and_offsets(context):
    expected = ROOMY(["who"], [context], return_offsets_mapping=True)
    (batch,) = ANSWERER.process_batch([("who", context)])
    assert batch["input_ids"].tolist() == expected.input_ids
    width = len(expected.input_ids[0])
    for token in range(3, width - 1)[:20]:
        logits = 9 * torch.eye(width)[token][None]
        outputs = {"start_logits": logits, "end_logits": logits}
        (answer,) = ANSWERER.process_output_batch(outputs, batch)
        assert (answer.start, answer.end) == expected.offset_mapping[0][token]


@pytest.mark.parametrize("added", ["paris london", "paris\tlondon"])
def test_a_token_that_spans_words_is_kept_whole(added):
    tokenizer = tiny.wordpiece_tokenizer()
    tokenizer.add_tokens([added])
    (row,) = unpadded_rows(TextClassificationProcessor(tokenizer, labels="ab"), ["paris london"])
    assert row["input_ids"] == tokenizer("paris london").input_ids


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([" " * 900, "x" * 150, "é東", *TEXTS]), max_size=12).map(" ".join),
    st.sampled_from(TOKENIZERS),
)
def test_a_long_text_is_cut_as_the_tokenizer_cuts_it(text, tokenizer):
    processor = TextClassificationProcessor(tokenizer, labels="ab", max_length=22)
    expected = tokenizer(text, truncation=True, max_length=22)
    assert unpadded_rows(processor, [text]) == [dict(expected)]
    assert processor.process([text])[0].truncated == (len(tokenizer.tokenize(text)) > 20)


def test_a_huge_text_is_not_tokenized_whole():
    """This tokenizer raises an error when it comes to a letter that it does not know."""
    letters = {letter: number for number, letter in enumerate(string.ascii_lowercase)}
    backend = Tokenizer(models.BPE(letters, [], unk_token="absent"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=64)
    with pytest.raises(Exception, match="absent"):
        tokenizer("a é")
    text = "a b " * 2000 + "é " * 500_000
    (row,) = unpadded_rows(TextClassificationProcessor(tokenizer, labels="ab"), [text])
    assert row["input_ids"] == [0, 1] * 32


def test_a_processor_keeps_nothing_of_its_texts():
    processor = TextClassificationProcessor(TOKENIZER, labels="ab")
    unpadded_rows(processor, ["a"])
    size = len(pickle.dumps(processor))
    unpadded_rows(processor, [" ".join(map(str, range(20)))])
    assert len(pickle.dumps(processor)) == size

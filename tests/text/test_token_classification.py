import pytest
import torch
import transformers
from text import tiny_checkpoints as tiny
from text.serverless import scores_of

from fastnn_client import InputError
from fastnn_client.processors import TokenClassificationProcessor

TOKENIZERS = [tiny.wordpiece_tokenizer, tiny.byte_level_tokenizer, tiny.metaspace_tokenizer]


def dictionary_tagger(tokenizer, tags, labels=tiny.TAGS):
    """Stands for a model that knows the tags of some words, and tags the rest with label 0."""
    table = torch.zeros(len(tokenizer), dtype=torch.int64)
    for word, tag in tags.items():
        table[tokenizer(f" {word}", add_special_tokens=False)["input_ids"][0]] = labels.index(tag)
    return lambda input_ids, **others: {"logits": 9 * torch.eye(len(labels))[table[input_ids]]}


def test_entities_equal_the_pipelines(tmp_path):
    model = tiny.save_checkpoint(tmp_path, "BertForTokenClassification", tiny.TAGS)
    processor = TokenClassificationProcessor.from_pretrained(tmp_path)
    pipeline = transformers.pipeline("ner", tmp_path, aggregation_strategy="first", device="cpu")
    texts = [tiny.sentence(12, seed) + " Anna's." for seed in range(10)]
    results = tiny.run_locally(processor, model, texts)
    assert sum(len(result.entities) for result in results) > 20
    for text, result in zip(texts, results, strict=True):
        expected = pipeline(text)
        assert [(e.label, e.start, e.end) for e in result.entities] == [
            (e["entity_group"], e["start"], e["end"]) for e in expected
        ]
        scores = [float(e["score"]) for e in expected]
        assert [e.score for e in result.entities] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("make_tokenizer", TOKENIZERS)
@pytest.mark.parametrize("split", [False, True])
def test_windows_find_every_entity_of_a_long_text_once(make_tokenizer, split):
    tokenizer = make_tokenizer()
    model = dictionary_tagger(tokenizer, {"anna": "B-PER", "bob": "I-PER", "paris": "B-LOC"})
    text = "the anna bob works in paris, " * 70 + "good"
    example = text.replace(",", " ,").split() if split else text
    processor = TokenClassificationProcessor(tokenizer, labels=tiny.TAGS)
    (result,) = tiny.run_locally(processor, model, [example])
    assert [(e.text, e.label) for e in result.entities] == [
        ("anna bob", "PER"),
        ("paris", "LOC"),
    ] * 70
    whole = " ".join(example) if split else text
    assert all(whole[e.start : e.end] == e.text for e in result.entities)
    assert list(result.words) == text.replace(",", " ,").split()


def test_words_without_tokens_and_empty_texts_keep_their_places():
    tokenizer = tiny.wordpiece_tokenizer()
    processor = TokenClassificationProcessor(tokenizer, labels=tiny.TAGS)
    model = dictionary_tagger(tokenizer, {"anna": "B-PER"})
    examples = [["\u200b", "", "anna", "new york", "anna", "\u200b"], [], "", " "]
    tags = [result.tags for result in tiny.run_locally(processor, model, examples)]
    assert tags == [("O", "O", "B-PER", "O", "B-PER", "O"), (), (), ()]


def test_parts_of_speech_do_not_join():
    tokenizer, labels = tiny.wordpiece_tokenizer(), ["DET", "NOUN"]
    model = dictionary_tagger(tokenizer, {"river": "NOUN", "city": "NOUN"}, labels)
    processor = TokenClassificationProcessor(tokenizer, labels=labels)
    (result,) = tiny.run_locally(processor, model, ["the river city"])
    assert [entity.text for entity in result.entities] == ["the", "river", "city"]


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER O B-LOC",
        "I-PER I-PER O I-LOC",
        "PER PER O LOC",
        "b-per i_Per o b-loc",
        "B-PER E-PER O S-LOC",
        "B-PER L-PER O U-LOC",
        "1 2 0 3",
    ],
)
def test_every_tagging_scheme_gives_the_same_score(tags):
    tokenizer = tiny.wordpiece_tokenizer()
    processor = TokenClassificationProcessor(tokenizer, labels=tiny.TAGS)
    example = {"tokens": ["anna", "bob", "in", "paris"], "tags": [f" {t} " for t in tags.split()]}
    model = dictionary_tagger(tokenizer, {"anna": "B-PER", "bob": "I-PER"})
    results = tiny.run_locally(processor, model, [example])
    scores = scores_of(processor, results, [example])
    assert scores == pytest.approx({"f1": 200 / 3, "precision": 100, "recall": 50})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"tags": ["O", "B-CITY"]}, r"'paris' \(word 2\): unknown label 'B-CITY'"),
        ({"tags": ["O", 9], "tag_sources": ["a:4", "a:5"]}, "^a:5: 'paris': unknown label 9"),
        ({"tags": ["O"]}, "each of its 2 words"),
        ({}, "no 'tags'"),
    ],
)
def test_bad_tags_are_named(more, message):
    processor = TokenClassificationProcessor(tiny.wordpiece_tokenizer(), labels=tiny.TAGS)
    with pytest.raises(InputError, match=message):
        processor.target({"tokens": ["in", "paris"], **more})


def test_a_tokenized_example_scores_by_its_tagged_tokens():
    tokenizer = tiny.wordpiece_tokenizer()
    processor = TokenClassificationProcessor(tokenizer, labels=tiny.TAGS)
    inputs = tokenizer("anna in zurich", padding="max_length", max_length=12)
    example = {**inputs, "labels": [-100, 1, 0, "B-LOC", *[-100] * 8]}
    model = dictionary_tagger(tokenizer, {"anna": "B-PER", "zurich": "B-LOC"})
    (result,) = tiny.run_locally(processor, model, [example])
    assert result.words == ("anna", "in", "zurich")
    assert list(result.tags) == processor.target(example) == ["B-PER", "O", "B-LOC"]
    with pytest.raises(InputError, match="lack the special tokens"):
        list(processor.process_batch([{"input_ids": [7, 8, 9]}]))

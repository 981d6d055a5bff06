"""Batches and their results, for built-in processors and for subclasses of them."""

import json
import pickle

import pytest
import torch
import transformers
from text import tiny_checkpoints as tiny
from text.serverless import plain, scores_of, served_model, unpadded_rows

from fastnn_client import InputError
from fastnn_client.processors import (
    EmbeddingProcessor,
    QuestionAnsweringProcessor,
    Row,
    TextClassificationProcessor,
    TokenClassificationProcessor,
    TokenizedProcessor,
)

MULTI = "multi_label_classification"
TOKENIZER = tiny.wordpiece_tokenizer()
TEXTS = [tiny.sentence(words, words) for words in (1, 3, 9, 20, 200)]


def classifier(**options):
    return TextClassificationProcessor(TOKENIZER, labels=tiny.SENTIMENTS, **options)


def test_workers_fork_safely_after_the_tokenizers_threads_ran(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # so tokenizers itself takes no care
    processor = classifier()
    expected = [batch["input_ids"].tolist() for batch in processor.process_batch(TEXTS * 20)]
    loader = processor.process_batch(TEXTS * 20, num_workers=1, multiprocessing_context="fork")
    loader.timeout = 60
    assert [batch["input_ids"].tolist() for batch in loader] == expected


@pytest.mark.parametrize(
    ("processor", "examples"),
    [
        (classifier(pad_widths=[8, 24]), TEXTS),
        (EmbeddingProcessor(TOKENIZER, pad_widths=[24, 8]), TEXTS),
        (TokenClassificationProcessor(TOKENIZER, labels=tiny.TAGS, pad_widths=[8, 24]), TEXTS),
        (QuestionAnsweringProcessor(TOKENIZER, pad_widths=[8, 24]), [("", t) for t in TEXTS]),
        (
            TokenizedProcessor(max_length=64, pad_widths=[8, 24]),
            [{"input_ids": ids, "labels": ids} for ids in TOKENIZER(TEXTS)["input_ids"]],
        ),
    ],
)
def test_batches_are_padded_to_a_few_widths(processor, examples):
    widths, rows = set(), iter(processor.process(examples))
    for batch in processor.process_batch(examples, 1):
        (width,) = {value.shape[1] for value in batch.values()}
        lengths = [len(next(rows)["input_ids"]) for _ in batch.indices]
        assert width == min(own for own in (8, 24, 48, 64) if own >= max(lengths))
        assert batch["attention_mask"].sum(1).tolist() == lengths
        widths.add(width)
    assert widths - {48} == {8, 24, 64}  # past the last, its multiples, up to the model's limit


def test_widths_must_be_numbers_of_tokens():
    for widths in (32, "32", [0], [1.5]):
        with pytest.raises(InputError, match="pad_widths"):
            classifier(pad_widths=widths)


def test_a_subclass_edits_the_row_and_the_result_of_one_example(tmp_path):
    class Edits(TextClassificationProcessor):
        def encode(self, example):
            row = super().encode({"text": example["text"].replace("bad", "good")})
            row["attention_mask"][-1] = 0
            return Row(row, context=example["text"])

        def decode(self, outputs, rows):
            return rows[0].context, outputs[0]["logits"].shape, super().decode(outputs, rows).scores

    model = tiny.save_checkpoint(tmp_path, "BertForSequenceClassification", tiny.SENTIMENTS)
    texts = ["bad film", "a bad bad film"]
    results = tiny.run_locally(Edits.from_pretrained(tmp_path), model, texts)
    for text, result in zip(texts, results, strict=True):
        inputs = TOKENIZER(text.replace("bad", "good"), return_tensors="pt")
        inputs["attention_mask"][0, -1] = 0
        scores = model(**inputs).logits[0].softmax(0).tolist()
        assert result == (text, (3,), pytest.approx(scores, abs=1e-5))


def test_a_subclass_that_decodes_windows_gets_them_all(tmp_path):
    class Counts(QuestionAnsweringProcessor):
        def decode(self, outputs, rows):
            return len(outputs), super().decode(outputs, rows)

    model = tiny.save_checkpoint(tmp_path, "BertForQuestionAnswering")
    examples = [("who", TEXTS[2]), ("who", TEXTS[4])]
    counts, answers = zip(
        *tiny.run_locally(Counts.from_pretrained(tmp_path), model, examples), strict=True
    )
    usual = QuestionAnsweringProcessor.from_pretrained(tmp_path)
    assert counts[0] == 1 < counts[1]
    assert list(answers) == tiny.run_locally(usual, model, examples)


def test_scores_by_name_line_up_where_labels_do_not():
    (batch,) = classifier().process_batch(["good"])
    logits = torch.tensor([[0.2, 0.1, 0.7]]).log()
    (result,) = classifier().process_output_batch({"logits": logits}, batch)
    for own in (result, pickle.loads(pickle.dumps(result))):
        assert list(own.scores_by_name) == ["Positive", "Negative", "Neutral"]
        assert list(own.scores_by_name.values()) == pytest.approx([0.7, 0.2, 0.1])
    (ready,) = classifier().process_output_batch({"probabilities": logits.exp()}, batch)
    assert ready.scores == pytest.approx(result.scores)


@pytest.mark.parametrize(("side", "pad_id"), [("left", 0), ("right", 4), ("right", None)])
@pytest.mark.parametrize("kind", [TextClassificationProcessor, TokenizedProcessor])
def test_a_decoder_classifier_does_not_depend_on_its_batch(tmp_path, kind, side, pad_id):
    tokenizer = tiny.wordpiece_tokenizer(padding_side=side, model_input_names=["input_ids"])
    model = tiny.save_decoder(tmp_path, "GPT2ForSequenceClassification", tokenizer, pad_id)
    examples = [{"text": text, "input_ids": tokenizer.encode(text)} for text in TEXTS[:4]]
    results = tiny.run_locally(kind.from_pretrained(tmp_path), model, examples)
    for example, result in zip(examples, results, strict=True):
        alone = model(torch.tensor([example["input_ids"]])).logits[0].softmax(0).tolist()
        scores = result.logits.softmax(0).tolist() if kind is TokenizedProcessor else result.scores
        assert scores == pytest.approx(alone, abs=1e-5)


def test_ids_stand_in_for_text_even_when_padded_or_too_long():
    padded = TOKENIZER(TEXTS, ["a"] * 5, padding=True, verbose=False)
    examples = [{key: padded[key][i] for key in padded} for i in range(5)]
    rows = unpadded_rows(classifier(), [{"text": "good"}, *examples])[1:]
    assert rows[:4] == [dict(TOKENIZER(text, "a")) for text in TEXTS[:4]]
    assert len(rows[4]["input_ids"]) == tiny.MAX_LENGTH
    assert classifier().process(examples)[4].truncated
    assert rows[4]["input_ids"][-1] == TOKENIZER.sep_token_id


def test_a_model_of_raw_text_gets_a_pair_in_its_own_form():
    def sent(*inputs, example=("a", "b")):
        processor = TextClassificationProcessor(labels="ab").for_model(served_model(inputs))
        return plain(*processor.process_batch([example]))

    assert sent("Q BYTES -1 1", "D BYTES -1") == {"Q": [["a"]], "D": ["b"]}
    assert sent("BOTH BYTES -1 2") == {"BOTH": [["a", "b"]]}
    assert sent("TEXT BYTES -1 -1", example="a") == {"TEXT": [["a"]]}
    with pytest.raises(InputError, match="has a pair, but the model takes one text"):
        sent("TEXT BYTES -1 1")


def test_a_processor_and_a_model_of_different_kinds_say_so():
    with pytest.raises(InputError, match="needs a tokenizer.*--checkpoint"):
        EmbeddingProcessor().for_model(served_model(["input_ids INT64 -1 -1"]))
    with pytest.raises(InputError, match="takes raw text"):
        QuestionAnsweringProcessor(TOKENIZER).for_model(served_model(["T BYTES 1"]))


def test_an_xlnet_is_still_padded_on_the_left(tmp_path):
    tiny.wordpiece_tokenizer(padding_side="left").save_pretrained(tmp_path)
    transformers.XLNetConfig().save_pretrained(tmp_path)
    (batch,) = TextClassificationProcessor.from_pretrained(tmp_path).process_batch(["a", "a a"])
    assert batch["attention_mask"].tolist() == [[0, 1, 1, 1], [1, 1, 1, 1]]


def test_the_served_versions_labels_replace_a_checkpoints_but_not_the_users(tmp_path, caplog):
    tiny.save_checkpoint(tmp_path, "BertForSequenceClassification", ["pos", "neg"])
    model = served_model(config={"id2label": {"0": "neg", "1": "pos"}})
    for kind in (TextClassificationProcessor, TokenizedProcessor):
        assert kind.from_pretrained(tmp_path).for_model(model).target({"label": "pos"}) == 1
        given = kind.from_pretrained(tmp_path, labels=["pos", "neg"])
        assert given.for_model(model).target({"label": "pos"}) == 0
    assert caplog.text.count("exported with neg, pos") == 2


@pytest.mark.parametrize(
    ("head", "kind", "options"),
    [
        ("ForSequenceClassification", TextClassificationProcessor, {}),
        ("ForSequenceClassification", TextClassificationProcessor, {"problem_type": MULTI}),
        ("ForTokenClassification", TokenClassificationProcessor, {}),
        ("ForQuestionAnswering", QuestionAnsweringProcessor, {}),
        ("Model", EmbeddingProcessor, {}),
    ],
)
def test_a_prediction_line_scores_as_its_result(tmp_path, head, kind, options):
    labels = None if head == "ForQuestionAnswering" else tiny.TAGS
    model = tiny.save_checkpoint(tmp_path, f"Bert{head}", labels)
    processor = kind.from_pretrained(tmp_path, **options)
    texts = [tiny.sentence(6, seed) for seed in range(20)]
    examples = [
        {
            "text": text,
            "text_pair": "a",
            "label": i % 5,
            "tokens": text.split(),
            "tags": [i % 5] * 6,
        }
        | {"question": "who", "context": text, "answers": text[:15]}
        for i, text in enumerate(texts)
    ]
    results = tiny.run_locally(processor, model, examples)
    lines = json.loads(json.dumps(list(map(processor.prediction_fields, examples, results))))
    read = list(map(processor.read_prediction, examples, lines))
    assert scores_of(processor, read, examples) == scores_of(processor, results, examples)


def test_a_lines_label_wins_a_rounded_tie_and_goes_by_name():
    line = {"label": "positive", "score": 0.5, "scores": {"negative": 0.5, "positive": 0.5}}
    result = classifier().read_prediction({}, line)
    assert scores_of(classifier(), [result], [{"label": 2}])["accuracy"] == 100
    with pytest.raises(InputError, match="'1' is none of this model's labels"):
        classifier().read_prediction({}, {**line, "label": "1"})

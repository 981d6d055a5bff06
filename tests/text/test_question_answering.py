import dataclasses
import json

import pytest
import torch
from text import tiny_checkpoints as tiny

from fastnn_client import InputError
from fastnn_client.processors import QuestionAnsweringProcessor

TOKENIZERS = [tiny.wordpiece_tokenizer, tiny.byte_level_tokenizer, tiny.metaspace_tokenizer]


def pointing_at(first, last, cls=0.0):
    """Stands for a model that is sure of the span from token id `first` to token id `last`."""

    def model(input_ids, **others):
        starts, ends = (10.0 * (input_ids == token) for token in (first, last))
        starts[:, 0] = ends[:, 0] = cls
        return {"start_logits": starts, "end_logits": ends}

    return model


def best_by_brute_force(model, tokenizer, question, context):
    """Every span of every window, each window going through the model alone."""
    cls, sep = [tokenizer.cls_token_id], [tokenizer.sep_token_id]
    head = cls + tokenizer(question, add_special_tokens=False)["input_ids"] + sep
    whole = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    room, spans, start = tiny.MAX_LENGTH - len(head) - 1, {}, 0
    while True:
        ids = whole["input_ids"][start : start + room]
        types = [0] * len(head) + [1] * (len(ids) + 1)
        with torch.no_grad():
            out = model(torch.tensor([head + ids + sep]), token_type_ids=torch.tensor([types]))
        starts, ends = (x[0, len(head) :].tolist() for x in (out.start_logits, out.end_logits))
        offsets = whole["offset_mapping"][start:]
        for i in range(len(ids)):
            for j in range(i, min(i + 6, len(ids))):
                key = offsets[i][0], offsets[j][1]
                spans[key] = max(spans.get(key, -1e9), starts[i] + ends[j])
        if start + room >= len(whole["input_ids"]):
            break
        start += room - 16
    scores = torch.tensor(list(spans.values())).softmax(0).tolist()
    return sorted(zip(spans, scores, strict=True), key=lambda pair: -pair[1])[:5]


def test_n_best_spans_and_scores_equal_a_brute_force_search(tmp_path):
    model = tiny.save_checkpoint(tmp_path, "BertForQuestionAnswering")
    processor = QuestionAnsweringProcessor.from_pretrained(
        tmp_path, overlap=16, max_answer_length=6
    )
    examples = [(tiny.sentence(3, n), tiny.sentence(n, n)) for n in (4, 30, 45, 90, 200)]
    answers, tokenizer = tiny.run_locally(processor, model, examples), tiny.wordpiece_tokenizer()
    for (question, context), answer in zip(examples, answers, strict=True):
        expected = best_by_brute_force(model, tokenizer, question, context)
        assert [(span.start, span.end) for span in answer.n_best] == [key for key, _ in expected]
        assert [s.score for s in answer.n_best] == pytest.approx([p for _, p in expected], abs=1e-4)
        assert answer.text == context[answer.start : answer.end] == answer.n_best[0].text
    assert json.loads(json.dumps(dataclasses.asdict(answers[0])))["text"] == answers[0].text


@pytest.mark.parametrize("make_tokenizer", TOKENIZERS)
@pytest.mark.parametrize("before", [0, 1, 55, 56, 57, 58, 59, 60, 400])
def test_an_answer_is_found_wherever_it_lies(make_tokenizer, before):
    tokenizer = make_tokenizer()
    context = "the river " * (before // 2) + "of " * (before % 2) + "in anna bob" + " the" * 90
    first, last = tokenizer(" anna bob", add_special_tokens=False)["input_ids"]
    # The same words in the question must not be taken for the answer.
    example = {"question": "who anna bob", "context": context}
    processor = QuestionAnsweringProcessor(tokenizer)
    (answer,) = tiny.run_locally(processor, pointing_at(first, last), [example])
    assert (answer.text, answer.start) == ("anna bob", context.index("anna"))


def test_no_answer_wins_only_where_allowed_and_past_the_threshold():
    tokenizer = tiny.wordpiece_tokenizer()
    anna = tokenizer.convert_tokens_to_ids("anna")

    def answer(**options):
        processor = QuestionAnsweringProcessor(tokenizer, **options)
        model = pointing_at(anna, anna, cls=11.0)
        return tiny.run_locally(processor, model, [("who", "in anna the")])[0].text

    assert answer() == "anna"
    assert answer(allow_no_answer=True) == ""
    assert answer(allow_no_answer=True, no_answer_threshold=3) == "anna"


@pytest.mark.parametrize("side", ["left", "right"])
def test_empty_texts_and_a_long_question(side):
    tokenizer = tiny.wordpiece_tokenizer(padding_side=side)
    anna = tokenizer.convert_tokens_to_ids("anna")
    processor = QuestionAnsweringProcessor(tokenizer)
    examples = [
        ("who", ""),
        ("", "the anna"),
        ("who " * 99, "the " * 99 + "anna"),
        ("who " * 99, ""),
    ]
    answers = tiny.run_locally(processor, pointing_at(anna, anna), examples)
    assert [answer.text for answer in answers] == ["", "anna", "anna", ""]
    rows = list(processor.process(examples))
    assert {row.index for row in rows if row.truncated} == {2, 3}
    assert max(row.length for row in rows) == tiny.MAX_LENGTH


@pytest.mark.parametrize("answers", [["a"], "a", {"text": ["a"]}, [{"text": "a"}]])
def test_answers_are_read_in_every_usual_form(answers):
    processor = QuestionAnsweringProcessor(tiny.wordpiece_tokenizer())
    assert processor.target({"answers": answers}) == ["a"]


def test_bad_answers_and_settings_are_refused():
    tokenizer = tiny.wordpiece_tokenizer()
    processor = QuestionAnsweringProcessor(tokenizer)
    for answers in (None, 1984, [1984], {"start": [1]}):
        with pytest.raises(InputError, match="answers"):
            processor.target({"answers": answers})
    for options in ({"max_length": 65}, {"max_length": 3}, {"overlap": 64}, {"n_best": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            QuestionAnsweringProcessor(tokenizer, **options)
    with pytest.raises(InputError, match="allow_no_answer"):
        processor.target({"answers": []})
    assert processor.for_scoring([{"answers": {"text": []}}]).target({"answers": []}) == []

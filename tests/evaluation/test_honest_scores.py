"""A score means what it says, whatever the model's outputs and the data's labels are called."""

import gc
import signal
import warnings
from contextvars import ContextVar

import pytest
from evaluation.by_hand import classifier, reviews

from fastnn_client import InputError, evaluate, iter_predictions, predict


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_probabilities_are_not_activated_again(plain, problem_type):
    with plain.client("softmaxed") as client:
        (result,) = predict(client, ["good"], classifier(problem_type=problem_type))
        assert (result.labels, result.scores) == (("pos",), pytest.approx((0.05, 0.95)))
        (result,) = predict(client, ["good"], classifier(activation="sigmoid"))
        assert result.score == pytest.approx(0.7211, abs=1e-4)


def test_a_model_without_a_mask_gets_rows_of_one_length(plain):
    with plain.client("maskless") as client:
        report = evaluate(client, reviews(200), classifier())
    assert report.metrics["accuracy"] == 100
    assert report.latency.requests < 50


def test_rows_go_alone_where_the_batch_changes_their_result(plain):
    with plain.client("together") as client:
        report = evaluate(client, reviews(40), classifier())
        results = predict(client, reviews(40), classifier(activation="none"))
        given = evaluate(client, reviews(40), classifier(), batch_tokens=512)
    assert {result.scores for result in results} == {(1, 2)}
    assert report.latency.requests == 40
    assert "sent alone" in report.to_html()
    assert given.latency.requests < 5
    assert not given.notes


def test_bare_ids_in_another_order_are_pointed_out(plain):
    examples = [{**one, "label": ["pos", "neg"].index(one["label"])} for one in reviews(40)]
    with plain.client("right") as right, plain.client("wrong") as wrong:
        (note,) = evaluate(right, examples, classifier()).notes
        assert not evaluate(wrong, examples, classifier()).notes
        assert not evaluate(wrong, reviews(40), classifier()).notes
    assert "pos as neg" in note


def test_two_models_are_compared_without_labels(plain):
    texts = [one["text"] for one in reviews(30)]
    with plain.client("right") as right, plain.client("wrong") as wrong:
        same = evaluate(right, texts, classifier(), against=right)
        other = evaluate(right, texts, classifier(), against=wrong).against
        with pytest.raises(InputError, match="example 1 has a label"):
            evaluate(right, ["good", *reviews(2)], classifier(), against=wrong)
    assert (same.metrics, same.against.agreement, same.against.max_difference) == ({}, 100, 0)
    assert (other.agreement, other.max_difference) == (0, pytest.approx(0.9051, abs=1e-4))
    first = other.differing_examples[0]
    assert (first.input, first.predicted, first.other) == ("bad", "neg", "pos")


def test_a_loader_keeps_its_batch_size(plain):
    with plain.client("right") as client:
        report = evaluate(client, classifier().process_batch(reviews(40), 4))
    assert (report.latency.requests, report.metrics["accuracy"]) == (10, 100)


def test_a_run_leaves_the_process_as_it_is_and_carries_its_context(plain):
    def state():
        return gc.get_threshold(), list(warnings.filters), signal.getsignal(signal.SIGINT)

    def headers():
        seen.add(tenant.get())
        return {}

    tenant, seen, processor = ContextVar("tenant", default="nobody"), set(), classifier()
    tenant.set("alice")
    with plain.client("right", headers=headers) as client:
        predict(client, reviews(2), processor)
        before = state()
        for _ in iter_predictions(client, reviews(600), processor):
            assert state() == before
    assert seen == {"alice"}


def test_control_codes_in_a_name_do_not_reach_an_error(plain):
    with plain.client("right") as client, pytest.raises(InputError) as caught:
        predict(client, [{"source": "a\x1b[2J.csv", "text": 3}], classifier())
    assert str(caught.value).startswith("a?[2J.csv: ")

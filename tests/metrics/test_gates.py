"""The flags that fail a run. Chances are summed exactly, or come from seeded simulations."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from metrics import simulated
from metrics.simulated import scored
from scipy import stats

from fastnn_client import FastNNError, InputError, Report
from fastnn_client._cli.gates import Gates
from fastnn_client.metrics import ClassificationScores, ErrorRates, NumberScores, Perplexity


def compared(metric, ours, theirs, targets):
    ours, theirs = scored(metric, ours, targets), scored(metric, theirs, targets)
    against = replace(ours.against(theirs), name="old")
    return Report(metrics=ours.compute(), against=against, examples=len(targets), seconds=1.0)


def classifiers(examples, broken, fixed=0):
    labels, place = torch.arange(examples) % 2, torch.arange(examples)
    ours, theirs = labels ^ (place < broken), labels ^ (place >= examples - fixed)
    return compared(ClassificationScores, torch.eye(2)[ours], torch.eye(2)[theirs], labels)


def failure(report, **flags):
    try:
        Gates(**flags).check(report)
    except FastNNError as error:
        return str(error)
    return ""


def passes(report, limit):
    return not failure(report, max_drop=[limit])


@pytest.mark.parametrize(
    ("examples", "fixing"),
    [(10, 0), (30, 0), (30, 0.05), pytest.param(200, 0.01, marks=pytest.mark.full)],
)
def test_a_true_loss_of_accuracy_at_the_limit_passes_at_most_5_times_in_100(examples, fixing):
    most = min(examples, 40)
    outcomes = [(b, f) for b in range(most) for f in range(8 if fixing else 1) if b + f <= examples]
    ends = np.array([classifiers(examples, *one).against.intervals["accuracy"] for one in outcomes])
    counts = [(broken, fixed, examples - broken - fixed) for broken, fixed in outcomes]
    for loss in np.linspace(0.001, min(20 / examples, 0.5), 200):
        chances = stats.multinomial.pmf(
            counts, examples, [loss + fixing, fixing, 1 - loss - 2 * fixing]
        )
        assert chances[ends[:, 0] >= -100 * loss].sum() <= 0.05, loss


def ruined(kind, examples, seed, share):
    """Two models that differ only on a share of the examples, which ours gets wholly wrong."""
    rng = np.random.default_rng([seed, 9])
    hit = rng.random(examples) < share
    if kind == "f1":  # and only in the rare class
        labels = torch.tensor(rng.random(examples) < 0.15).long()
        ours = labels * ~torch.tensor(hit)
        return compared(ClassificationScores, torch.eye(2)[ours], torch.eye(2)[labels], labels)
    if kind == "wer":
        theirs, said = simulated.sentences(examples, seed)
        return compared(ErrorRates, np.where(hit, "", theirs).tolist(), theirs, said)
    theirs, labels = simulated.amounts(examples, seed)
    ours = torch.where(torch.tensor(hit)[:, None], simulated.amounts(examples, seed + 1)[0], theirs)
    return compared(partial(NumberScores, "values"), ours, theirs, labels)


@pytest.mark.parametrize(
    ("kind", "share"),
    [
        ("f1", 0.4),
        pytest.param("f1", 0.6, marks=pytest.mark.full),
        *(
            pytest.param(kind, share, marks=pytest.mark.full)
            for kind in ("wer", "spearman", "mae", "rmse")
            for share in (0.07, 0.13, 0.25)
        ),
    ],
)
def test_so_does_a_rare_loss_in_another_score_on_30_examples(kind, share):
    loss = abs(ruined(kind, 10_000, 10**6, share).against.differences[kind])
    passed = [passes(ruined(kind, 30, 2 * seed, share), f"{kind}={loss}") for seed in range(400)]
    assert np.mean(passed) <= 0.05


@pytest.mark.parametrize(
    ("examples", "broken", "fixed", "limit"), [(30, 0, 0, 1), (30, 3, 0, 15), (200, 6, 8, 1)]
)
def test_too_few_examples_fail_and_are_told_how_many_would_do(examples, broken, fixed, limit):
    limit = f"accuracy={limit}"
    said = failure(classifiers(examples, broken, fixed), max_drop=[limit])
    times = int(re.search(r"take about ([\d,]+) examples", said)[1].replace(",", "")) / examples
    for growth, enough in (0.75, False), (1.25, True):
        grown = (round(growth * times * count) for count in (examples, broken, fixed))
        assert passes(classifiers(*grown), limit) == enough


def test_a_loss_past_the_limit_fails_where_fail_if_worse_passes(capsys):
    report = classifiers(30, broken=3)
    assert not failure(report, fail_if_worse=True)
    assert "To rule out a loss, use --max-drop" in capsys.readouterr().err
    assert "no number of examples" in failure(report, max_drop=["f1=50", "Accuracy=1"])
    assert "accuracy is worse than with old" in failure(classifiers(30, 9), fail_if_worse=True)


def test_a_rise_in_an_error_rate_is_the_loss(tmp_path):
    (good, said), (bad, _) = (simulated.sentences(60, 0, errors=e) for e in (0.1, 0.3))
    assert passes(compared(ErrorRates, good, bad, said), "wer=0")
    compared(ErrorRates, bad, good, said).save(tmp_path / "r.json")
    worse = Report.load(tmp_path / "r.json")
    assert not passes(worse, "wer=5") and passes(worse, "wer=40")


def test_a_difference_without_an_interval_proves_nothing():
    ours, sizes = simulated.likelihoods(50, seed=0)
    report = compared(Perplexity, ours, [(logprob, n + 1) for logprob, n in ours], sizes)
    assert "cannot decide" in failure(report, max_drop=["perplexity=1000"])


def test_agreement_is_a_gate_on_unlabelled_data():
    report = classifiers(30, 0)
    against = type(report.against)(agreement=98.5, max_difference=0.2)
    report = replace(report, metrics={}, against=against)
    Gates(fail_under=["agreement=99"], fail_over=["max_difference=200"]).require_among((), ())
    assert failure(report, fail_under=["agreement=99"]) == "agreement is 98.5, under 99"
    assert not failure(report, fail_under=["agreement=98"], fail_over=["max_difference=0.3"])
    assert "has no labels" in failure(report, max_drop=["accuracy=1"])


@pytest.mark.parametrize(
    "flags", [{"max_drop": ["f1=1"]}, {"fail_if_worse": True}, {"fail_under": ["agreement=9"]}]
)
def test_a_gate_that_needs_another_model_is_refused_without_one(flags):
    Gates(**flags).require_against(True)
    with pytest.raises(InputError, match="needs --against"):
        Gates(**flags).require_against(False)
    assert "needs --against" in failure(replace(classifiers(30, 0), against=None), **flags)


@pytest.mark.parametrize("limit", ["accuracy", "accuracy=-1", "accuracy=1%", "acc=1", "f1=101"])
def test_a_bad_limit_is_refused_before_the_run(limit):
    with pytest.raises(InputError, match="--max-drop"):
        Gates(max_drop=[limit]).require_among(["accuracy", "f1"], [])

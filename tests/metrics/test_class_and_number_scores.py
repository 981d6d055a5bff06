"""The scores of classes, numbers and rankings, each against an independent reference."""

import random
from statistics import fmean

import pytest
import pytrec_eval
import torch
from hypothesis import given
from hypothesis import strategies as st
from metrics import simulated
from metrics.simulated import score
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics as sklearn

from fastnn_client import InputError
from fastnn_client.metrics import (
    ClassificationScores,
    MultiLabelScores,
    NumberScores,
    RankingScores,
    Spearman,
    TensorScores,
)
from fastnn_client.metrics.ranking import ndcg_at_10, trec_order


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_accuracy_and_macro_f1_equal_scikit_learns(pairs):
    predicted, expected = torch.tensor(pairs).T
    assert score(ClassificationScores(), torch.eye(5)[predicted], expected) == pytest.approx(
        {
            "accuracy": 100 * sklearn.accuracy_score(expected, predicted),
            "f1": 100 * sklearn.f1_score(expected, predicted, average="macro"),
        }
    )


def test_ignored_targets_do_not_count_and_unknown_ones_are_refused():
    assert score(ClassificationScores(), torch.eye(2), torch.tensor([0, -100]))["accuracy"] == 100
    with pytest.raises(InputError, match="unknown label 2"):
        score(ClassificationScores(), torch.eye(2), torch.tensor([0, 2]))


def test_multi_label_scores_equal_scikit_learns():
    scores, noise = torch.rand(2, 50, 4, generator=torch.Generator().manual_seed(0))
    expected = (scores + noise > 1).int()
    assert score(MultiLabelScores(), scores, expected) == pytest.approx(
        {
            "accuracy": 100 * sklearn.accuracy_score(expected, scores > 0.5),
            "f1": 100 * sklearn.f1_score(expected, scores > 0.5, average="macro"),
        }
    )


def test_each_classs_scores_equal_scikit_learns():
    scores, labels = simulated.classes(200, seed=0)
    (metric := ClassificationScores(["x", "y", "z"])).update(scores, labels)
    expected = zip(*sklearn.precision_recall_fscore_support(labels, scores.argmax(-1)), strict=True)
    for ours, name, (*shares, support) in zip(metric.per_class(), "xyz", expected, strict=True):
        assert (ours.label, ours.support) == (name, support)
        assert [ours.scores[k] / 100 for k in ("precision", "recall", "f1")] == pytest.approx(
            shares
        )


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(-9, 9, width=32))))
def test_spearman_equals_scipys_with_ties(pairs):
    first, second = torch.tensor([(0, 0), (1, 1), *pairs]).T
    expected = 100 * spearmanr(first, second).statistic
    assert score(Spearman(), first, second)["spearman"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("labels", [[1.0, 1.0], [1.0, float("nan")]])
def test_an_undefined_correlation_is_an_error(labels):
    with pytest.raises(InputError, match="undefined"):
        score(Spearman(), torch.tensor([1.0, 2.0]), torch.tensor(labels))


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_regression_equals_scipy_and_scikit_learn(outputs):
    predicted, expected = simulated.amounts(50, seed=0, outputs=outputs)
    predicted /= 100  # which no correlation shows
    columns = list(zip(predicted.T, expected.T, strict=True))
    metric = TensorScores(["x", "y", "z"])
    assert score(metric, predicted, expected.squeeze(1)) == pytest.approx(
        {
            "spearman": sum(100 * spearmanr(*pair).statistic for pair in columns) / outputs,
            "pearson": sum(100 * pearsonr(*pair).statistic for pair in columns) / outputs,
            "mae": sklearn.mean_absolute_error(expected, predicted),
            "rmse": sklearn.root_mean_squared_error(expected, predicted),
        }
    )
    assert [one.label for one in metric.per_class()] == ["x", "y", "z"] * (outputs > 1)


LOGITS, LABELS = torch.tensor([3.0, 0.2, -0.1, -2.0, -4.0]), torch.tensor([1, 1, 0, 1, 0])


@pytest.mark.parametrize(
    ("numbers", "given", "reading"),
    [
        ("logits", LOGITS, "logits"),
        ("unknown", LOGITS[:, None], "logits"),
        ("unknown", LOGITS / 100, "logits"),
        ("probabilities", LOGITS.sigmoid(), "probabilities"),
        ("unknown", LOGITS.sigmoid(), "probabilities"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
def test_one_number_against_0_and_1_is_a_classifier(numbers, given, reading, dtype):
    scores = score(metric := TensorScores(numbers=numbers), given, LABELS.to(dtype))
    assert scores["accuracy"] == 80
    assert scores["f1"] == pytest.approx(
        100 * sklearn.f1_score(LABELS, LOGITS > 0, average="macro")
    )
    assert ("mae" in scores) == (reading == "probabilities")
    assert f"read as {reading}" in metric.notes()[0]


@pytest.mark.parametrize("numbers", ["values", "logits", "unknown"])
def test_a_regression_on_labels_that_happen_to_be_0_and_1_gets_no_accuracy(numbers):
    near = LABELS + torch.tensor([0.1, -0.2, 0.2, -0.1, 0.1])  # every one is above 0
    scores = score(metric := NumberScores(numbers), near, LABELS)
    assert list(scores) == ["spearman", "pearson", "mae", "rmse"]
    assert "no accuracy" in metric.notes()[0]


def test_every_label_decides_which_scores_there_are():
    assert "accuracy" not in score(NumberScores("logits"), LOGITS, torch.tensor([1, 1, 0, 1, 2]))
    ignoring = score(NumberScores("logits"), LOGITS, torch.tensor([1, 1, 0, -100, 0]))
    assert ignoring["accuracy"] == 100
    assert score(metric := NumberScores("values"), torch.ones(3), torch.full((3,), 3)) == {
        "mae": 2,
        "rmse": 2,
    }
    assert "no correlation" in metric.notes()[0]


@pytest.mark.parametrize(
    ("metric", "output", "targets", "message"),
    [
        (TensorScores(), torch.ones(3, 3), torch.eye(3), "no default metric"),
        (NumberScores("values"), torch.ones(3, 2), torch.ones(3), "do not both hold"),
        (NumberScores("logits"), torch.ones(3) / 0, torch.ones(3), "NaN or infinite"),
    ],
)
def test_numbers_that_cannot_be_scored_are_refused(metric, output, targets, message):
    with pytest.raises(InputError, match=message):
        score(metric, output, targets)


def test_rankings_equal_trec_evals():
    rng, run, judged = random.Random(0), {}, {}
    for query in map(str, range(200)):
        found = rng.sample(range(160), rng.choice([1, 8, 30, 150]))
        # Many scores tie, some of them only in single precision.
        run[query] = {str(n): rng.randint(1, 9) + rng.choice([0, 1e-10, 1e-4]) for n in found}
        graded = rng.sample(range(160), rng.choice([0, 2, 40]))
        judged[query] = {str(n): rng.choice([-1, 0, 0, 1, 2, 4]) for n in graded}
    evaluator = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10", "recip_rank", "recall.100"})
    theirs = evaluator.evaluate(run)
    rankings = {query: [int(n) for n, _ in trec_order(own.items())] for query, own in run.items()}
    scores = score(metric := RankingScores(), list(rankings.values()), list(judged.values()))
    assert [value / 100 for value in scores.values()] == pytest.approx(
        [
            fmean(own["ndcg_cut_10"] for own in theirs.values()),
            fmean(own["recip_rank"] * (own["recip_rank"] >= 0.1) for own in theirs.values()),
            fmean(own["recall_100"] for own in theirs.values()),
        ]
    )
    for query, own in theirs.items():
        assert ndcg_at_10(rankings[query], judged[query]) == pytest.approx(100 * own["ndcg_cut_10"])
    assert f"left out: {200 - len(theirs)}." in metric.notes()[0] and "score 0" in metric.notes()[1]


def test_a_ranking_with_a_repeat_or_a_nan_is_refused():
    with pytest.raises(InputError, match="'7' twice"):
        ndcg_at_10([1, 7, "7"], {7: 1})
    with pytest.raises(InputError, match="NaN"):
        trec_order([("a", 1.0), ("b", float("nan"))])

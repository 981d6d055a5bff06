import pytest
import torch
from metrics import simulated
from seqeval.metrics import classification_report
from sklearn.metrics import precision_recall_fscore_support

from fastnn_client._runs.metric_set import MetricSet
from fastnn_client.metrics.classification import ClassificationScores
from fastnn_client.metrics.entities import EntityScores
from fastnn_client.metrics.tensors import TensorScores


class Constant:
    def __init__(self, value):
        self.value = value

    def update(self, predictions, targets):
        pass

    def compute(self):
        return self.value


def test_default_metrics_start_afresh():
    defaults = {"scores": TensorScores()}
    for labels, accuracy in ([0, 1], 100), ([1, 0], 0):
        metrics = MetricSet(None, defaults)
        metrics.update(torch.eye(2), torch.tensor(labels))
        assert metrics.compute()["accuracy"] == accuracy


def test_two_metrics_that_give_one_name_keep_both_scores():
    metrics = MetricSet(None, {"words": ClassificationScores(), "own": Constant({"f1": 7})})
    metrics.update(torch.eye(2), torch.tensor([0, 1]))
    assert metrics.compute() == {"accuracy": 100, "words_f1": 100, "own_f1": 7}
    assert metrics.names is None
    chosen = MetricSet({"a": Constant({"f1": 1}), "a_f1": Constant(2)}, {})
    assert sorted(chosen.compute().values()) == [1, 2]


def test_a_users_metric_has_a_difference_but_no_interval():
    ours, theirs = (MetricSet({"own": Constant(n), "many": Constant([n])}, {}) for n in (1, 3))
    against = ours.against(theirs)
    assert (against.differences, against.intervals, against.worse) == ({"own": -2}, {}, ())
    assert ours.intervals() == {}


def test_each_classs_scores_equal_scikit_learns():
    scores, labels = simulated.classes(200, seed=0)
    (metric := ClassificationScores(["x", "y", "z"])).update(scores, labels)
    expected = zip(*precision_recall_fscore_support(labels, scores.argmax(-1)), strict=True)
    for ours, name, (*shares, support) in zip(metric.per_class(), "xyz", expected, strict=True):
        assert (ours.label, ours.support) == (name, support)
        assert [ours.scores[k] / 100 for k in ("precision", "recall", "f1")] == pytest.approx(
            shares
        )


def test_each_kind_of_entitys_scores_equal_seqevals():
    predicted, expected = simulated.tags(50, seed=0)
    (metric := EntityScores()).update(predicted, expected)
    theirs = classification_report(expected, predicted, output_dict=True)
    assert [(one.label, one.support, one.scores["f1"] / 100) for one in metric.per_class()] == [
        (kind, theirs[kind]["support"], pytest.approx(theirs[kind]["f1-score"])) for kind in "XY"
    ]

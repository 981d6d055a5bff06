"""The intervals, in seeded simulations and against independent references."""

from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
import torch
from metrics import simulated
from metrics.simulated import scored
from scipy import stats

from fastnn_client._runs.metric_set import MetricSet
from fastnn_client.metrics import (
    ClassificationScores,
    EntityScores,
    ErrorRates,
    GeneratedTextScores,
    MeanAveragePrecision,
    MultiLabelScores,
    NumberScores,
    Perplexity,
    RankingScores,
    Spearman,
    SquadScores,
    TensorScores,
)
from fastnn_client.metrics.box_matches import match_boxes, precision_without_each_group

Regression = partial(NumberScores, "values")

# A metric, what it is given, and how many examples stand for endlessly many.
CASES = {
    "classes": (ClassificationScores, simulated.classes, 400_000),
    "97% right": (ClassificationScores, partial(simulated.classes, accuracy=0.97), 400_000),
    "99.5% right": (ClassificationScores, partial(simulated.classes, accuracy=0.995), 2_000_000),
    "20 classes": (ClassificationScores, partial(simulated.classes, count=20), 200_000),
    "label sets": (MultiLabelScores, simulated.label_sets, 200_000),
    "entities": (EntityScores, simulated.tags, 30_000),
    "answers": (SquadScores, simulated.answers, 20_000),
    "similarities": (Spearman, simulated.similarities, 400_000),
    "amounts": (Regression, simulated.amounts, 400_000),
    "3 amounts": (Regression, partial(simulated.amounts, outputs=3), 200_000),
    "likelihoods": (Perplexity, simulated.likelihoods, 200_000),
    "transcripts": (ErrorRates, simulated.sentences, 10_000),
    "translations": (GeneratedTextScores, simulated.translations, 5_000),
    "rankings": (RankingScores, simulated.rankings, 30_000),
    "boxes": (MeanAveragePrecision, simulated.boxes, 8_000),
}


@cache
def truth(case):
    metric, draw, endless = CASES[case]
    return scored(metric, *draw(endless, seed=10**6)).compute()


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("case", "examples"),
    [
        ("classes", 30),
        ("97% right", 100),
        ("similarities", 30),
        ("likelihoods", 30),
        full("amounts", 40),
        full("3 amounts", 40),
        full("classes", 3000),
        full("99.5% right", 800),
        full("20 classes", 200),
        full("label sets", 40),
        full("entities", 30),
        full("answers", 30),
        full("similarities", 1000),
        full("likelihoods", 300),
        full("transcripts", 40),
        full("translations", 24),
        full("rankings", 100),
        full("boxes", 30),
    ],
)
def test_intervals_cover_the_truth_93_to_97_times_in_100(case, examples):
    (metric, draw, _), trials, covered = CASES[case], 1000, Counter()
    for seed in range(trials):
        # A count moves in whole steps, so at one size any method's coverage is a little off.
        sample = draw(examples + seed % (examples // 2), seed)
        for name, (low, high) in scored(metric, *sample).intervals().items():
            covered[name] += low <= truth(case)[name] <= high
    assert covered.keys() == truth(case).keys()
    assert all(0.93 <= count / trials <= 0.97 for count in covered.values()), covered


@pytest.mark.parametrize(
    ("case", "examples"),
    [
        ("classes", 60),
        ("entities", 30),
        full("similarities", 100),
        full("97% right", 100),
        full("amounts", 60),
        full("answers", 60),
        full("likelihoods", 30),
        full("transcripts", 20),
        full("translations", 10),
        full("rankings", 30),
        full("boxes", 15),
    ],
)
def test_at_most_5_in_100_equally_good_models_are_called_worse(case, examples):
    (metric, draw, _), pairs, alarms, covered = CASES[case], 400, 0, Counter()
    for seed in range(pairs):
        first, second = (scored(metric, *draw(examples, seed, model)) for model in (0, 1))
        against = first.against(second)
        alarms += bool(against.worse) + bool(against.better)  # the latter, with the two swapped
        covered.update(name for name, (low, high) in against.intervals.items() if low <= 0 <= high)
    assert alarms / (2 * pairs) <= 0.05
    assert (
        min(covered[name] for name in against.metrics) / pairs >= 0.92
    )  # 400 pairs: give or take 2


def answered(right):
    """The scores of a model that gets these examples right, of two classes in turn."""
    labels = torch.arange(len(right)) % 2
    return scored(ClassificationScores, torch.eye(2)[labels ^ ~torch.tensor(right)], labels)


def changed(fixed, broken, both=175, neither=11):
    ours = [True] * (fixed + both) + [False] * (broken + neither)
    theirs = [False] * fixed + [True] * (both + broken) + [False] * neither
    return answered(ours).against(answered(theirs))


def test_8_fixed_and_6_broken_is_noise_but_a_real_loss_is_found():
    noise = changed(8, 6)
    assert (noise.metrics["accuracy"], noise.differences["accuracy"]) == (90.5, 1.0)
    assert noise.intervals["accuracy"] == pytest.approx((-3.0, 5.2), abs=0.05)
    assert noise.better == noise.worse == changed(0, 0).worse == changed(0, 4).worse == ()
    assert changed(2, 12).worse == changed(12, 2).better == ("accuracy", "f1")


def test_a_higher_error_rate_is_worse():
    good, bad = (scored(ErrorRates, *simulated.sentences(60, 0, errors=e)) for e in (0.1, 0.3))
    assert bad.against(good).worse == good.against(bad).better == ("wer", "cer")
    assert bad.lower_is_better == {"wer", "cer"}


@pytest.mark.parametrize(
    ("right", "examples"), [(183, 200), (500, 500), (0, 300), (48_000, 50_000)]
)
def test_accuracys_interval_is_wilsons_also_in_a_sorted_file(right, examples):
    low, high = answered([True] * right + [False] * (examples - right)).intervals()["accuracy"]
    wilson = stats.binomtest(right, examples).proportion_ci(method="wilson")
    reference = 100 * wilson.low, 100 * wilson.high
    assert (low, high) == pytest.approx(reference, abs=0.03 * (high - low))


@pytest.mark.parametrize("case", [case for case in CASES if case[0].isalpha()])
def test_nothing_depends_on_the_updates_or_on_an_earlier_run(case):
    kind, draw, _ = CASES[case]
    examples, metric = 60 if case in ("boxes", "translations") else 1500, kind()
    predictions, targets = draw(examples, seed=0)
    metric.update(*draw(20, seed=1))
    metric.compute()
    whole, cut = scored(kind, predictions, targets), MetricSet(None, {"scores": metric})
    for start in range(0, examples, 37):
        cut.update(predictions[start : start + 37], targets[start : start + 37])
    assert (cut.compute(), cut.per_class()) == (whole.compute(), whole.per_class())
    assert cut.intervals() == whole.intervals()
    assert tuple(cut.intervals()) == tuple(cut.compute())


def test_there_is_no_interval_where_none_can_be_had():
    assert answered([True]).intervals() == {}
    assert scored(ErrorRates, ["a b", "c"], ["a b", "c"]).intervals() == {}
    assert scored(Spearman, torch.arange(20.0), torch.arange(20.0)).intervals() == {}
    rare = scored(ClassificationScores, *simulated.classes(100, seed=0, count=100))
    assert list(rare.intervals()) == ["accuracy"]


def test_the_tokens_of_an_example_are_not_taken_for_examples():
    scores, labels = simulated.classes(200, seed=0)
    repeated = scores[:, None].expand(-1, 30, -1), labels[:, None].expand(-1, 30)
    once, often = (scored(ClassificationScores, *own) for own in ((scores, labels), repeated))
    assert often.intervals()["accuracy"] == pytest.approx(once.intervals()["accuracy"])
    joined = scores.repeat_interleave(30, 0), labels.repeat_interleave(30)
    assert scored(TensorScores, *joined, [30] * 200).intervals() == often.intervals()


def test_the_boxes_behind_maps_interval_are_matched_as_cocos_evaluator_does():
    predictions, targets = simulated.boxes(300, seed=0)
    matches = list(map(match_boxes, predictions, targets))
    ours = precision_without_each_group(matches)[-1]
    theirs = scored(MeanAveragePrecision, predictions, targets).compute()
    # COCO reads the curve at 101 points, and we take its area.
    assert [ours.mean(), ours[0], ours[5]] == pytest.approx(list(theirs.values()), abs=0.5)
    alone = precision_without_each_group(matches[1:40])[-1]
    assert np.allclose(precision_without_each_group(matches[:40])[0], alone)


def test_perplexity_gets_no_verdict_across_tokenizers():
    likelihoods, sizes = simulated.likelihoods(100, seed=0)
    ours = scored(Perplexity, likelihoods, sizes)
    same, finer = (
        scored(Perplexity, [(1.2 * logprob, pieces * n) for logprob, n in likelihoods], sizes)
        for pieces in (1, 2)
    )
    assert ours.against(same).better == ours.names and not ours.notes(same)
    against = ours.against(finer)
    assert against.better == tuple(against.intervals) == ("word_perplexity", "bits_per_byte")
    assert not against.worse and "perplexity gets no verdict" in ours.notes(finer)[0]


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

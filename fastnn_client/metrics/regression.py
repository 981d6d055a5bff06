"""The scores of a model that gives one number for each example, or a few."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar, Literal, get_args

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import BuiltInMetric, ClassScores, Score
from fastnn_client.metrics.classification import IGNORED, ClassificationScores
from fastnn_client.metrics.intervals import Estimate, Floats
from fastnn_client.metrics.spearman import FEWEST_PAIRS, rank_correlation

if TYPE_CHECKING:
    import torch

Numbers = Literal["logits", "probabilities", "values", "unknown"]

_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5}
_WILD_MISS = 2.5  # the labels' standard deviations by which a wholly wrong prediction is off
_ERROR = Score("positive", lower_is_better=True)


class NumberScores(BuiltInMetric):
    """`spearman`, `pearson`, `mae` and `rmse`; and `accuracy` and `f1` where labels are 0 and 1.

    Several outputs are scored one by one, and their scores averaged. It keeps every number.

    Args:
        numbers: What the model gives. `values` are a regression's, and get no accuracy.
            `probabilities` mean 1 above 0.5. `logits` mean 1 above 0, unless they fit the labels
            better as they are than after a sigmoid: then they are values. `unknown` numbers are
            probabilities if all lie between 0 and 1, and otherwise logits.
        outputs: The names of several outputs, for the scores of each.
    """

    scores: ClassVar[Mapping[str, Score]] = {
        **ClassificationScores.scores,
        "spearman": Score("correlation"),
        "pearson": Score("correlation"),
        "mae": _ERROR,
        "rmse": _ERROR,
    }

    def __init__(self, numbers: Numbers, outputs: Sequence[str] | None = None) -> None:
        if numbers not in get_args(Numbers):
            raise InputError(f"numbers is one of {', '.join(get_args(Numbers))}, not {numbers!r}")
        super().__init__()
        self._numbers, self._names = numbers, dict(enumerate(outputs or ()))

    def reset(self) -> None:
        self._predictions, self._targets, self._width = array("d"), array("d"), 0

    def update(self, predictions: torch.Tensor, targets: torch.Tensor) -> None:
        """Take the numbers predicted and expected, with a row for each example."""
        if not len(targets):
            return
        self._width = self._width or targets.numel() // len(targets)
        if {(len(t), t.numel()) for t in (predictions, targets)} != {
            (len(targets), len(targets) * self._width)
        }:
            raise InputError(
                f"predictions of shape {list(predictions.shape)} and targets of "
                f"{list(targets.shape)} do not both hold {self._width} for each example"
            )
        for name, numbers in ("prediction", predictions), ("label", targets):
            if not numbers.isfinite().all():
                raise InputError(f"the scores are undefined: a {name} is NaN or infinite")
        self._predictions.extend(predictions.flatten().tolist())
        self._targets.extend(targets.flatten().tolist())

    def compute(self) -> dict[str, float]:
        classes = self._classes()
        values = {name: estimate.value for name, estimate in self._averaged().items()}
        return (classes.compute() if classes else {}) | values

    def estimates(self) -> dict[str, Estimate]:
        classes = self._classes()
        return (classes.estimates() if classes else {}) | self._averaged()

    def per_class(self) -> list[ClassScores]:
        if self._width == 1:
            return classes.per_class() if (classes := self._classes()) else []
        return [
            ClassScores(
                label=self._names.get(place, str(place)),
                support=own["mae"].examples,
                scores={name: estimate.value for name, estimate in own.items()},
            )
            for place, own in enumerate(self._by_output())
        ]

    def notes(self) -> list[str]:
        notes, reading = [], self._reading()
        if reading in _THRESHOLDS:
            notes.append(
                f"The labels are 0 and 1, so the model's numbers were read as {reading}: "
                f"those above {_THRESHOLDS[reading]:g} mean 1."
            )
        elif self._has_two_classes():
            notes.append(
                "The labels are 0 and 1, but the model's numbers are a regression's, so there is "
                "no accuracy."
            )
        if self._width > 1:
            notes.append(f"Each score is the mean over the model's {self._width} outputs.")
        if "pearson" not in self._averaged():
            notes.append("There is no correlation, as the labels or the predictions never vary.")
        return notes

    def _has_two_classes(self) -> bool:
        return self._width == 1 and bool(np.isin(self._targets, (0, 1, IGNORED)).all())

    def _columns(self) -> tuple[Floats, Floats]:
        """The predictions and the targets, with a row for each output."""
        predicted, expected = np.array(self._predictions), np.array(self._targets)
        if self._has_two_classes():
            predicted, expected = predicted[expected != IGNORED], expected[expected != IGNORED]
        if not len(expected):
            raise InputError("there are no examples to score")
        return predicted.reshape(-1, self._width).T, expected.reshape(-1, self._width).T

    def _reading(self) -> Numbers:
        """What the numbers are taken for, given all of them and the labels."""
        if self._numbers == "values" or not self._has_two_classes():
            return "values"
        numbers, labels = self._columns()
        in_range = numbers.min() >= 0 and numbers.max() <= 1
        if self._numbers == "probabilities" or (self._numbers == "unknown" and in_range):
            return "probabilities"
        sigmoids = (1 + np.tanh(numbers / 2)) / 2
        fit_as_they_are = np.linalg.norm(numbers - labels) < np.linalg.norm(sigmoids - labels)
        return "values" if fit_as_they_are else "logits"

    def _classes(self) -> ClassificationScores | None:
        if (threshold := _THRESHOLDS.get(self._reading())) is None:
            return None
        (numbers,), (labels,) = self._columns()
        classes = ClassificationScores()
        classes.count((numbers > threshold).astype(np.int64), labels.astype(np.int64), 2)
        return classes

    def _by_output(self) -> list[dict[str, Estimate]]:
        """The scores that every output has. A logit's distance from its label means nothing."""
        predicted, expected = self._columns()
        vary = np.ptp(predicted, axis=1).all() and np.ptp(expected, axis=1).all()
        has_errors = self._reading() != "logits"
        with np.errstate(all="ignore"):  # without one example, the rest may have no score
            return [
                (_correlations(*pair) if vary else {}) | (_errors(*pair) if has_errors else {})
                for pair in zip(predicted, expected, strict=True)
            ]

    def _averaged(self) -> dict[str, Estimate]:
        outputs = self._by_output()
        return {
            name: Estimate.by_example(
                fmean(own[name].value for own in outputs),
                first.scale,
                np.mean([own[name].shifts for own in outputs], axis=0),
                fmean(own[name].span for own in outputs),
            )
            for name, first in outputs[0].items()
        }


def _correlations(predicted: Floats, expected: Floats) -> dict[str, Estimate]:
    examples = len(expected)
    x, y = predicted - predicted.mean(), expected - expected.mean()
    products = np.array([x * y, x * x, y * y])
    xy, xx, yy = sums = products.sum(1)
    pearson = 100 * float(np.clip(xy / np.sqrt(xx * yy), -1, 1))
    xy, xx, yy = sums[:, None] - products * examples / (examples - 1)  # without each example
    shifts = 100 * xy / np.sqrt(xx * yy) - pearson if examples >= FEWEST_PAIRS else x * np.nan
    return {
        "spearman": rank_correlation(predicted, expected),
        "pearson": Estimate.by_example(pearson, "correlation", shifts),
    }


def _errors(predicted: Floats, expected: Floats) -> dict[str, Estimate]:
    estimates, examples = {}, len(expected)
    wild = _WILD_MISS * expected.std()
    for name, power in ("mae", 1), ("rmse", 2):
        errors = np.abs(predicted - expected) ** power
        value = float(errors.mean() ** (1 / power))
        without = ((errors.sum() - errors) / (examples - 1)) ** (1 / power)
        span = examples * float(((errors.sum() + wild**power) / examples) ** (1 / power) - value)
        estimates[name] = Estimate.by_example(value, "positive", without - value, span)
    return estimates

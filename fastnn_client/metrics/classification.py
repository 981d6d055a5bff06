"""Accuracy and macro F1."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import (
    ClassScores,
    Integers,
    Score,
    SummedMetric,
    classes_are_too_rare,
)
from fastnn_client.metrics.intervals import Estimate, Floats

IGNORED = -100  # torch's and transformers' label for a position that does not count

_MOST_LISTED_CLASSES = 1000


def match_scores(right: float, predicted: float, expected: float) -> dict[str, float]:
    """F1, precision and recall, given how many items were right, predicted and expected."""
    return {
        "f1": 100 * (2 * right / max(predicted + expected, 1)),
        "precision": 100 * right / max(predicted, 1),
        "recall": 100 * right / max(expected, 1),
    }


def class_scores(label: str, right: float, predicted: float, expected: float) -> ClassScores:
    return ClassScores(
        label=label, support=int(expected), scores=match_scores(right, predicted, expected)
    )


class _CountsByClass(SummedMetric):
    """Sums the right answers and all answers, then each class's right, predicted and expected."""

    scores: ClassVar[Mapping[str, Score]] = {"accuracy": Score(), "f1": Score()}

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        super().__init__()
        self._labels = labels or ()

    def scores_from(self, totals: Floats) -> dict[str, float]:
        if not totals[1]:
            raise InputError(f"every label is {IGNORED}, so there is nothing to score")
        seen = totals[3::3] + totals[4::3]
        halves = (totals[2::3] / np.maximum(seen, 1)).sum()
        return {
            "accuracy": 100 * totals[0] / totals[1],
            "f1": 200 * halves / max(np.count_nonzero(seen), 1),
        }

    def estimates(self) -> dict[str, Estimate]:
        estimates, counts = super().estimates(), self._totals()[2:].reshape(-1, 3)
        if not counts.any() or classes_are_too_rare(counts[counts.any(1), 2]):
            estimates.pop("f1", None)
        return estimates

    def per_class(self) -> list[ClassScores]:
        counts, names = self._totals()[2:].reshape(-1, 3), dict(enumerate(self._labels))
        seen = np.flatnonzero(counts.any(1)).tolist()
        if len(seen) > _MOST_LISTED_CLASSES:
            return []
        return [class_scores(str(names.get(i, i)), *counts[i].tolist()) for i in seen]

    def _count(self, examples: int, classes: int, *cells: tuple[Integers, Integers]) -> None:
        """Add 1 at each of these rows and columns."""
        rows, columns = map(np.concatenate, zip(*cells, strict=True))
        self._add(examples, 2 + 3 * classes, rows, columns)


class ClassificationScores(_CountsByClass):
    """`accuracy`, and `f1` averaged over the labels that were expected or predicted.

    Args:
        labels: The classes' names, for the scores of each class. Left out, their ids.
    """

    def update(self, scores: torch.Tensor, targets: torch.Tensor) -> None:
        """Take scores with the examples first and the classes last, and the ids expected."""
        if scores.shape[:-1] != targets.shape:
            raise InputError(
                f"scores of shape {list(scores.shape)} do not fit targets of {list(targets.shape)}"
            )
        if scores.isnan().any():
            raise InputError("the model gave NaN")
        classes = scores.shape[-1]
        given = np.atleast_1d(targets.long().numpy(force=True))
        counted = np.nonzero(given != IGNORED)
        predicted = np.atleast_1d(scores.argmax(-1).numpy(force=True))[counted]
        examples, rows, expected = len(given), counted[0], given[counted]
        if sizes := getattr(targets, "tokens_by_example", None):  # they lie end to end
            examples, rows = len(sizes), np.repeat(np.arange(len(sizes)), sizes)[counted[-1]]
        unknown = expected[(expected < 0) | (expected >= classes)]
        if len(unknown):
            raise InputError(f"unknown label {unknown[0]}; the model's ids are 0 to {classes - 1}")
        right = predicted == expected
        self._count(
            examples,
            classes,
            (rows[right], np.zeros_like(rows[right])),
            (rows, np.ones_like(rows)),
            (rows[right], 2 + 3 * expected[right]),
            (rows, 3 + 3 * predicted),
            (rows, 4 + 3 * expected),
        )


class MultiLabelScores(_CountsByClass):
    """`accuracy` as the share of examples with every label right, and macro `f1`."""

    def __init__(self, threshold: float = 0.5, labels: Sequence[str] | None = None) -> None:
        super().__init__(labels)
        self._threshold = threshold

    def update(self, scores: torch.Tensor, targets: torch.Tensor) -> None:
        """Take probabilities, and targets of 0 and 1 in the same shape."""
        if scores.isnan().any():
            raise InputError("the model gave NaN")
        predicted = (scores > self._threshold).numpy(force=True)
        expected = targets.bool().numpy(force=True)
        right, rows = np.flatnonzero((predicted == expected).all(-1)), np.arange(len(scores))
        marked = map(np.nonzero, (predicted & expected, predicted, expected))
        self._count(
            len(scores),
            scores.shape[1],
            (right, np.zeros_like(right)),
            (rows, np.ones_like(rows)),
            *((own, first + 3 * labels) for first, (own, labels) in enumerate(marked, 2)),
        )

"""Accuracy and macro F1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import (
    ClassScores,
    Integers,
    Score,
    SummedMetric,
    classes_are_too_rare,
)
from fastnn_client.metrics.intervals import Estimate, Floats

if TYPE_CHECKING:
    import torch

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
        elif "f1" in estimates:  # an example of a rare class weighs more
            support = counts[counts[:, 2] > 0, 2]
            trials = len(support) ** 2 / float((1 / support).sum())
            estimates["f1"] = replace(estimates["f1"], trials=trials)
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

    def update(
        self,
        scores: torch.Tensor,
        targets: torch.Tensor,
        tokens_by_example: Sequence[int] | None = None,
    ) -> None:
        """Take scores with the examples first and the classes last, and the ids expected.

        Where the examples' tokens lie end to end, `tokens_by_example` says how many each has. An
        example's tokens are not independent, so the intervals must know.
        """
        if scores.shape[:-1] != targets.shape:
            raise InputError(
                f"scores of shape {list(scores.shape)} do not fit targets of {list(targets.shape)}"
            )
        if scores.isnan().any():
            raise InputError("the model gave NaN")
        predicted, given = (
            np.atleast_1d(ids.numpy(force=True)) for ids in (scores.argmax(-1), targets.long())
        )
        self.count(predicted, given, scores.shape[-1], tokens_by_example)

    def count(
        self, predicted: Integers, given: Integers, classes: int, sizes: Sequence[int] | None = None
    ) -> None:
        """As `update`, from the ids that were predicted."""
        counted = np.nonzero(given != IGNORED)
        examples, rows = len(given), counted[0]
        predicted, expected = predicted[counted], given[counted]
        if sizes:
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

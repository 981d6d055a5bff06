"""What the built-in metrics share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnn_client._errors import InputError
from fastnn_client.metrics.intervals import Estimate, Floats, Scale, jackknife_bias

Integers = NDArray[np.int64]

_MOST_GROUPS, _FEWEST_GROUPS = 1024, 32
_MOST_SUMS = 2**20  # wide statistics get fewer groups, to stay near this many numbers


class Metric(Protocol):
    """Anything with torchmetrics' `update` and `compute`."""

    def update(self, predictions: Any, targets: Any, /) -> None:
        """Take in some predictions and their targets."""

    def compute(self) -> Any:
        """The score so far, or a mapping of several by name."""


@dataclass(frozen=True)
class Score:
    """What kind of number a score is.

    Attributes:
        scale: `share` runs from 0 to 100, and `correlation` from -100 to 100. `rate` is errors
            in 100, and may pass 100. `positive` runs from 0 up, in any unit.
        lower_is_better: As for an error rate.
    """

    scale: Scale = "share"
    lower_is_better: bool = False


@dataclass(frozen=True, kw_only=True)
class ClassScores:
    """The scores of one class.

    Attributes:
        label: The class's name.
        support: How often it was expected.
        scores: By name, from 0 to 100.
    """

    label: str
    support: int
    scores: dict[str, float]


class BuiltInMetric(ABC):
    """A metric that declares its scores, and can say how uncertain they are."""

    scores: ClassVar[Mapping[str, Score]]

    def __init__(self) -> None:
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Forget every update."""

    @abstractmethod
    def update(self, predictions: Any, targets: Any, /) -> None:
        """Take in some predictions and their targets."""

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """The scores so far."""

    @abstractmethod
    def estimates(self) -> dict[str, Estimate]:
        """What the scores' intervals are made from. A score that is left out has none."""

    def per_class(self) -> list[ClassScores]:
        """The scores of each class, where there are classes."""
        return []

    def notes(self) -> list[str]:
        """Sentences for the report, on choices that the examples led to."""
        return []


class SummedMetric(BuiltInMetric):
    """A metric whose scores follow from sums over the examples.

    A subclass sets `scores`, and writes `statistics` and `scores_from`. Its scores then get
    intervals, verdicts and gates. The sums are kept for a bounded number of groups, chosen by
    position, so nothing depends on the size of the updates.

    Examples:
        >>> from fastnn_client.metrics import Score, SummedMetric
        >>> class SameLength(SummedMetric):
        ...     scores = {"same_length": Score()}
        ...
        ...     def statistics(self, predictions, targets):
        ...         return [(len(a) == len(b), 1) for a, b in zip(predictions, targets)]
        ...
        ...     def scores_from(self, totals):
        ...         return {"same_length": 100 * totals[0] / totals[1]}
        >>> metric = SameLength()
        >>> metric.update(["cat", "horse"], ["dog", "pig"])
        >>> metric.compute()
        {'same_length': 50.0}
    """

    def reset(self) -> None:
        self._examples = 0
        self._sums: Floats = np.zeros((0, 0))

    def statistics(self, predictions: Any, targets: Any, /) -> ArrayLike:
        """A row of numbers for each example, such as its errors and its words."""
        raise NotImplementedError

    @abstractmethod
    def scores_from(self, totals: Floats, /) -> dict[str, float]:
        """The scores, from the sum of some examples' rows. It must be quick, and keep no state."""

    def update(self, predictions: Any, targets: Any, /) -> None:
        rows = np.asarray(self.statistics(predictions, targets), dtype=np.float64)
        if len(rows):
            examples, width = rows.shape
            self._add(examples, width, np.arange(examples)[:, None], np.arange(width), rows.ravel())

    def compute(self) -> dict[str, float]:
        totals = self._totals()
        if not self._examples:
            raise InputError("there are no examples to score")
        return {name: float(value) for name, value in self.scores_from(totals).items()}

    def estimates(self) -> dict[str, Estimate]:
        values, totals = self.compute(), self._totals()
        shifts = {name: np.zeros(len(self._sums)) for name in values}
        filled = np.flatnonzero(self._sums.any(1))
        with np.errstate(all="ignore"):
            for group in filled:
                try:
                    without = self.scores_from(totals - self._sums[group])
                except (InputError, ArithmeticError):  # the other groups alone have no score
                    return {}
                for name, value in values.items():
                    shifts[name][group] = without.get(name, math.nan) - value
        examples, groups = self._examples, len(filled)
        return {
            name: Estimate(
                values[name],
                self.scores[name].scale,
                examples,
                groups,
                own,
                jackknife_bias(own, groups),
            )
            for name, own in shifts.items()
        }

    def _totals(self) -> Floats:
        totals: Floats = self._sums.sum(0)
        return totals

    def _add(
        self, examples: int, width: int, rows: Integers, columns: Integers, values: Any = 1.0
    ) -> None:
        """Add `values` at `rows` and `columns` of the next examples' statistics."""
        if not self._examples:
            fitting = 2 ** int(math.log2(_MOST_SUMS / width))
            self._sums = np.zeros((min(max(fitting, _FEWEST_GROUPS), _MOST_GROUPS), width))
        elif width > self._sums.shape[1]:
            self._sums = np.pad(self._sums, [(0, 0), (0, width - self._sums.shape[1])])
        groups = groups_of(self._examples, examples, len(self._sums))
        places = groups[rows] * self._sums.shape[1] + columns
        np.add.at(self._sums.reshape(-1), places.ravel(), values)
        self._examples += examples


def classes_are_too_rare(support: ArrayLike) -> bool:
    """Whether a mean over classes with this many examples each is too biased for an interval."""
    return bool(np.mean(np.less(support, 2)) > 1 / 4)


def groups_of(first: int, examples: int, groups: int) -> Integers:
    """The group of each example from position `first` on.

    The first examples go round the groups. Later ones are scattered by a fixed hash: going round
    a file that is sorted by class would make the groups alike, and the intervals too narrow.
    """
    positions = np.arange(first, first + examples, dtype=np.uint64)
    mixed = positions * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)
    return np.where(positions < _MOST_GROUPS, positions, mixed).astype(np.int64) % groups

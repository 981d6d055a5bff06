"""95% intervals from the jackknife: how a score moves when some examples are left out."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]
Scale = Literal["share", "positive", "correlation"]

TAIL = 0.025  # the chance that the truth lies past one end of an interval


@dataclass(frozen=True)
class Estimate:
    """A score, and how it depends on the examples that happened to be drawn.

    Attributes:
        value: The score.
        scale: Its range.
        examples: How many examples it comes from.
        groups: How many groups of examples were left out in turn.
        shifts: What leaving out each group adds to the score. An empty group adds 0.
        bias: How far the score is expected to lie above that of endless examples.
        unit: Stands for what the score is counted in. Scores in other units do not compare.
    """

    value: float
    scale: Scale
    examples: int
    groups: int
    shifts: Floats
    bias: float = 0.0
    unit: bytes = b""

    @classmethod
    def by_example(cls, value: float, scale: Scale, shifts: Floats) -> "Estimate":
        """Where each example was left out alone."""
        return cls(value, scale, len(shifts), len(shifts), shifts)

    @property
    def usable(self) -> bool:
        return self.groups > 1 and math.isfinite(self.value + self.shifts.sum())


def interval(estimate: Estimate) -> Interval | None:
    """The score's 95% interval, made on a scale where its error is close to normal."""
    if not estimate.usable:
        return None
    value, groups = estimate.value, estimate.groups
    error = math.sqrt(_variance(estimate.shifts, groups))
    quantile = _student(TAIL, groups - 1)
    if estimate.scale == "share":
        share = min(max((value - estimate.bias) / 100, 0.0), 1.0)
        error = math.hypot(error, 0.75 * estimate.bias)  # the bias is only roughly known
        spread, trials = share * (1 - share), float(estimate.examples)
        if min(spread, error) > 1e-9:  # as many coin flips as would be this uncertain
            trials = spread / (error / 100) ** 2 * groups / (groups - 1)
        if math.isclose(trials, estimate.examples):  # right or wrong: the spread is known
            quantile = NormalDist().inv_cdf(1 - TAIL)
        low, high = (100 * end for end in _wilson(share, trials, quantile))
    elif error < 1e-12:
        return None  # the examples show no spread to go by
    elif estimate.scale == "positive":
        if value <= 0 or quantile * error > 20 * value:
            return None
        factor = math.exp(quantile * error / value)
        low, high = value / factor, value * factor
    else:
        if abs(value) > 100 - 1e-9:
            return None
        centre, reach = math.atanh(value / 100), quantile * error / (100 - value**2 / 100)
        low, high = 100 * math.tanh(centre - reach), 100 * math.tanh(centre + reach)
    return min(low, value), max(high, value)


def paired_interval(ours: Estimate, theirs: Estimate, tail: float = TAIL) -> Interval | None:
    """The interval of our score minus theirs, where both come from the same examples."""
    if not (ours.usable and theirs.usable) or ours.examples != theirs.examples:
        return None
    if ours.unit != theirs.unit:
        return None
    size, groups = min(len(ours.shifts), len(theirs.shifts)), min(ours.groups, theirs.groups)
    own, other = (one.shifts.reshape(-1, size).sum(0) for one in (ours, theirs))
    variance = _variance(own - other, groups)
    if ours.scale == "share":
        # Half an example fixed and half a one broken (Agresti and Min), so that a handful of
        # disagreements is not taken for certainty.
        variance += (100 / ours.examples) ** 2
    difference, reach = ours.value - theirs.value, _student(tail, groups - 1) * math.sqrt(variance)
    widest = {"share": 100.0, "correlation": 200.0, "positive": math.inf}[ours.scale]
    return max(difference - reach, -widest), min(difference + reach, widest)


def jackknife_bias(shifts: Floats, groups: int) -> float:
    return float(shifts.sum()) * (groups - 1) / max(groups, 1)


def _variance(shifts: Floats, groups: int) -> float:
    squares = float((shifts**2).sum() - shifts.sum() ** 2 / groups)
    return max(squares, 0.0) * (groups - 1) / groups


def _wilson(share: float, trials: float, quantile: float) -> Interval:
    added = quantile**2 / trials
    centre, reach = share + added / 2, math.sqrt(added * share * (1 - share) + added**2 / 4)
    return max((centre - reach) / (1 + added), 0.0), min((centre + reach) / (1 + added), 1.0)


@lru_cache
def _student(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with chance `tail`."""
    freedom = min(freedom, 1000)
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    edges = np.linspace(0, math.pi / 2, 2049)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - 2 * tail, mass / mass[-1], edges[1:]))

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
Scale = Literal["share", "rate", "positive", "correlation"]

TAIL = 0.025  # the chance that the truth lies past one end of an interval

_HALVINGS = 32
_SPANS = {"share": 100.0, "rate": 100.0, "correlation": 200.0, "positive": 1e-12}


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
        trials: How many items of equal weight it rests on, if fewer than the examples.
        span: As in `Spread`, for a score whose scale does not say.
    """

    value: float
    scale: Scale
    examples: int
    groups: int
    shifts: Floats
    bias: float = 0.0
    unit: bytes = b""
    trials: float = math.inf
    span: float = 0.0

    @classmethod
    def by_example(cls, value: float, scale: Scale, shifts: Floats, span: float = 0) -> "Estimate":
        """Where each example was left out alone."""
        return cls(value, scale, len(shifts), len(shifts), shifts, span=span)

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
    elif estimate.scale in ("rate", "positive"):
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


@dataclass(frozen=True)
class Spread:
    """How uncertain the difference of two scores is.

    Attributes:
        error: Its standard error, as the examples show it.
        span: What one wholly wrong example would cost, times the number of examples.
        trials: How many examples of equal weight the score rests on.
    """

    error: float
    span: float
    trials: float

    def times_the_examples(self, difference: float, truth: float, tail: float = TAIL) -> float:
        """How many times these examples it takes for `difference` to rule out `truth`.

        This is Tango's score test. A truth far from 0 means that many examples change, and so
        brings its own variance, even if none of those at hand did.
        """
        seen, supposed = difference / self.span, truth / self.span
        changed = self.trials * (self.error / self.span) ** 2 + seen**2
        changed = changed / 2 + math.sqrt(changed**2 / 4 + max(supposed * (supposed - seen), 0))
        variance = max((changed - supposed**2) * self.span**2 / self.trials, self.error**2)
        return NormalDist().inv_cdf(tail) ** 2 * variance / (truth - difference) ** 2


def paired_spread(ours: Estimate, theirs: Estimate) -> Spread | None:
    """The spread of our score minus theirs, where both come from the same examples."""
    comparable = (ours.examples, ours.unit) == (theirs.examples, theirs.unit)
    if not (ours.usable and theirs.usable and comparable):
        return None
    size, groups = min(len(ours.shifts), len(theirs.shifts)), min(ours.groups, theirs.groups)
    own, other = (one.shifts.reshape(-1, size).sum(0) for one in (ours, theirs))
    # An unbounded score has no worst case. Unless its metric knows better, it is taken to double.
    span = max(ours.value, theirs.value, ours.span, theirs.span, _SPANS[ours.scale])
    trials = float(min(ours.examples, ours.trials, theirs.trials))
    return Spread(math.sqrt(_variance(own - other, groups)), span, trials)


def paired_interval(ours: Estimate, theirs: Estimate, tail: float = TAIL) -> Interval | None:
    """The differences that Student's test and Tango's do not both rule out."""
    if not (spread := paired_spread(ours, theirs)):
        return None
    # Half an example fixed and half a one broken (Agresti and Min), so that a handful of
    # disagreements is not taken for certainty.
    error = math.hypot(spread.error, 100 / ours.examples if ours.scale == "share" else 0)
    least = _student(tail, min(ours.groups, theirs.groups) - 1) * error
    difference, ends = ours.value - theirs.value, []
    widest = {"share": 100.0, "correlation": 200.0}.get(ours.scale, math.inf)
    for side in -1, 1:
        near, far = least, least + 2 * spread.span
        for _ in range(_HALVINGS):
            reach = (near + far) / 2
            ruled_out = spread.times_the_examples(difference, difference + side * reach, tail) < 1
            near, far = (near, reach) if ruled_out else (reach, far)
        ends.append(min(max(difference + side * near, -widest), widest))
    return ends[0], ends[1]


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

"""The search for the highest rate that meets a latency target."""

import math
from collections.abc import Callable, Iterator

from fastnn_client._load.plan import HIGHEST_RATE
from fastnn_client._reports.load_report import Level

NEGLIGIBLE = 0.01  # of the requests, as cache hits or empty answers

_MOST_LEVELS = 14
_HALVINGS = 3
_PRECISION = 1.1


def meets(level: Level, p99: float) -> bool:
    if level.errors or level.overloaded or level.empty_answers > NEGLIGIBLE * level.requests:
        return False
    return level.p99_ms is not None and level.p99_ms <= p99


def search(measure: Callable[[float], Level], first: float, p99: float) -> Iterator[Level]:
    """Double or halve the rate until one meets the target and one misses it, then close in."""
    met, missed, rate = 0.0, math.inf, first
    for _ in range(_MOST_LEVELS):
        rate = float(f"{rate:.3g}")
        yield (level := measure(rate))
        met, missed = (rate, missed) if meets(level, p99) else (met, rate)
        rate = missed / 2 if not met else 2 * met if missed == math.inf else math.sqrt(met * missed)
        if missed <= _PRECISION * met or not 0.9 * first / 2**_HALVINGS < rate < HIGHEST_RATE:
            return

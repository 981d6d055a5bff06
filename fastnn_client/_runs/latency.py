"""Latency statistics in bounded memory."""

import math
from collections import Counter
from itertools import accumulate

from fastnn_client._reports.report import Latency

_STEP = math.log(1.01)  # bins 1% wide keep each percentile within 0.5%
_SHOWN_BINS = 30
_SHORTEST_MS = 1e-3


class Latencies:
    """Counts request times in logarithmic bins."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._low, self._high = math.inf, 0.0
        self._rows, self._seconds = 0, 0.0

    @property
    def mean_ms(self) -> float:
        return 1000 * self._seconds / max(self._counts.total(), 1)

    def add(self, seconds: float, rows: int = 1) -> None:
        self._rows += rows
        self._seconds += seconds
        milliseconds = max(seconds * 1000, _SHORTEST_MS)
        self._counts[round(math.log(milliseconds) / _STEP)] += 1
        self._low, self._high = min(self._low, milliseconds), max(self._high, milliseconds)

    def merge(self, other: "Latencies") -> None:
        self._counts += other._counts
        self._rows += other._rows
        self._seconds += other._seconds
        self._low, self._high = min(self._low, other._low), max(self._high, other._high)

    def summary(self) -> Latency | None:
        """Nearest-rank percentiles, and a histogram of even bins."""
        if not self._counts:
            return None
        bins = sorted(self._counts)
        times = [min(max(math.exp(b * _STEP), self._low), self._high) for b in bins]
        below = list(accumulate(self._counts[b] for b in bins))
        p50, p90, p99 = (
            next(time for time, n in zip(times, below, strict=True) if 100 * n >= p * below[-1])
            for p in (50, 90, 99)
        )
        shown = min(_SHOWN_BINS, len(bins))
        width = (self._high - self._low) / shown or self._low * _STEP
        counts = [0] * shown
        for time, own in zip(times, bins, strict=True):
            counts[min(int((time - self._low) / width), shown - 1)] += self._counts[own]
        return Latency(
            requests=below[-1],
            rows=self._rows,
            p50_ms=p50,
            p90_ms=p90,
            p99_ms=p99,
            max_ms=self._high,
            edges_ms=tuple(self._low + width * edge for edge in range(shown + 1)),
            counts=tuple(counts),
        )

"""The report's percentiles, on times that no real server could be made to take."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastnn_client._runs.latency import Latencies


@given(st.lists(st.floats(1e-5, 100), min_size=1))
def test_percentiles_are_within_half_a_percent(seconds):
    whole, half = Latencies(), Latencies()
    for position, value in enumerate(seconds):
        (half if position % 2 else whole).add(value)
    whole.merge(half)
    latency = whole.summary()
    exact = 1000 * np.percentile(seconds, [50, 90, 99, 100], method="inverted_cdf")
    got = latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.max_ms
    assert got == pytest.approx(tuple(exact), rel=0.005)
    assert sum(latency.counts) == latency.requests == len(seconds)
    assert len(latency.edges_ms) == len(latency.counts) + 1 <= 31

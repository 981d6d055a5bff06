"""What keeps time and memory in proportion."""

from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastnn_client._runs.batching import Batcher, Budget
from fastnn_client._runs.latency import Latencies
from fastnn_client.processors import Row


def group(examples, budget):
    remaining = iter(examples)
    batcher = Batcher(lambda n: list(chain.from_iterable(islice(remaining, n))), budget, lambda: 1)
    return (some.rows for some in batcher)


@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=3), max_size=120))
def test_every_row_is_sent_once_and_within_the_budget(lengths):
    examples = [[Row({}, length=length) for length in own] for own in lengths]
    batches = list(group(examples, Budget(rows=5, tokens=256)))
    assert sorted(id(row) for b in batches for row in b) == sorted(
        id(row) for rows in examples for row in rows
    )
    for batch in batches:
        assert len(batch) <= 5
        assert len(batch) == 1 or len(batch) * max(row.length for row in batch) <= 256


@pytest.mark.parametrize(("row_bytes", "most_held"), [(8, 2048), (2**20, 128)])
def test_reading_is_spread_between_batches_and_bounded(row_bytes, most_held):
    lengths, pixels = np.random.default_rng(0).integers(10, 400, 10_000), np.zeros(row_bytes, "u1")
    read = sent = read_before = padded = 0

    def examples():
        nonlocal read
        for length in lengths:
            read += 1
            yield [Row({"pixels": pixels}, length=length)]

    for batch in group(examples(), Budget(rows=64, tokens=1024)):
        assert read - read_before <= (64 if sent < 256 else 48)
        assert read - sent <= most_held
        read_before, sent = read, sent + len(batch)
        padded += len(batch) * batch[0].length
    assert sent == 10_000
    assert padded < lengths.sum() * (1.03 if row_bytes == 8 else 1.2)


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

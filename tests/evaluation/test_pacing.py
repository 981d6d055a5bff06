"""The pacer against simulated servers, on a simulated clock, and against a real one's limits."""

import heapq
import random
from collections import deque
from itertools import pairwise, product, repeat

import pytest

from fastnn_client import ModelSpec, ServerError, TensorSpec, evaluate, predict
from fastnn_client._clients.pacing import Load, Pacer
from fastnn_client.processors import TextClassificationProcessor, TokenizedProcessor
from fastnn_client.testing import fake_client

# Seconds for a call and for 1,024 tokens, the way there and back, and the model's instances.
SERVERS = {
    "a small CPU": (0.002, 0.45, 0, 1),
    "a GPU": (0.006, 0.001, 0.001, 1),
    "a large model on a GPU": (0.08, 0.02, 0.001, 1),
    "a slow call on a GPU": (0.3, 0.002, 0.001, 1),
    "a distant GPU": (0.006, 0.001, 0.04, 1),
    "a very distant GPU": (0.006, 0.001, 0.4, 1),
    "replicas behind a balancer": (0.01, 0.3, 0.002, 12),
}


def simulate(server, pacer, scale=None, seconds=120, settings=None, pause=0, seed=0):
    """The work done in a second, and the longest wait for a reply."""
    call, per_size, distance, instances = server
    chance, free, flying = random.Random(seed), [0.0] * instances, deque()
    now = work = slowest = 0.0
    while now < seconds:
        while len(flying) < pacer.concurrency:
            size = min(scale or pacer.scale, 16)  # the model's max_batch_size
            busy = (call + per_size * size) * chance.uniform(0.9, 1.1)
            done = max(heapq.heappop(free), now + distance / 2) + busy
            heapq.heappush(free, done)
            load = Load(size, done + distance / 2 - now, 1000, size < 16)
            flying.append((done + distance / 2, load, pacer.generation))
        if pause and chance.random() < 0.1:  # as for a garbage collection
            now += pause
        done, load, generation = flying.popleft()
        waited, now = max(done - now, 0), max(done, now)
        pacer.record(load, generation, now, waited)
        if settings is not None:
            settings.append((pacer.settled, (pacer.scale, pacer.concurrency)))
        work, slowest = work + load.work, max(slowest, load.seconds)
    return work / now, slowest


@pytest.mark.parametrize("name", SERVERS)
def test_it_comes_near_the_best_of_a_grid(name):
    grid = product((1, 4, 16), (2, 8, 32, 64))
    best = max(simulate(SERVERS[name], Pacer(c, c, 1e9), size, 60)[0] for size, c in grid)
    found, slowest = simulate(SERVERS[name], Pacer(2, 64, 60, sized=True))
    assert found > 0.9 * best
    assert slowest < 30


@pytest.mark.parametrize("name", SERVERS)
def test_it_raises_one_thing_at_a_time_and_by_double_at_most(name):
    settings = []
    simulate(SERVERS[name], Pacer(2, 64, 60, sized=True), settings=settings)
    changes = [*settings, *pairwise(kept for kept, _ in settings)]
    steps = [sorted((c / a, d / b)) for (a, b), (c, d) in changes]
    assert max(high for _, high in steps) == 2
    assert all(low <= 1 for low, _ in steps)


def test_a_saturated_server_gets_no_long_queue():
    pacer = Pacer(2, 64, 60, sized=True)
    simulate(SERVERS["a small CPU"], pacer, seconds=3600)
    assert pacer.settled[1] <= 4


def test_the_callers_pauses_do_not_hide_a_gain():
    for seed in range(20):
        pacer = Pacer(2, 64, 60, sized=True)
        simulate(SERVERS["a distant GPU"], pacer, seconds=4, pause=0.15, seed=seed)
        assert pacer.settled[0] == 16
        assert pacer.settled[1] >= 4


def test_a_short_run_on_a_busy_cpu_has_one_trial():
    pacer = Pacer(2, 64, 60, sized=True)
    simulate(SERVERS["a small CPU"], pacer, seconds=60)
    assert (pacer.generation, pacer.settled) == (2, (1, 2))


def test_given_values_are_kept():
    pacer = Pacer(3, 3, 60)
    simulate(SERVERS["a distant GPU"], pacer, seconds=10)
    assert (pacer.scale, pacer.concurrency, pacer.generation) == (1, 3, 0)


def test_it_stays_below_a_size_that_failed():
    pacer = Pacer(2, 64, 60, sized=True)
    pacer.too_large(8)
    simulate(SERVERS["a GPU"], pacer, seconds=10)
    assert pacer.scale == 4


ROWS = [[2 + n] * (3 + n % 9) for n in range(1500)]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_rows_that_ran_out_of_memory_are_sent_again_in_smaller_requests(served, protocol, caplog):
    def failed():
        return int(predict(client, [[2]], TokenizedProcessor(), progress=False)[0].seen[3])

    rows = [row * 3 for row in ROWS]
    with served.client("cramped", protocol) as client:
        before = failed()
        # How many requests are in flight when the first fails would else depend on the clock.
        results = predict(client, rows, TokenizedProcessor(), concurrency=2, progress=False)
        failures = failed() - before
    assert [int(result.seen[0]) for result in results] == [row[0] for row in rows]
    assert "goes on with smaller ones" in caplog.text
    assert 0 < failures < 15


def test_a_given_size_is_neither_raised_nor_lowered(served):
    with served.client("cramped") as client:
        results = predict(client, ROWS, TokenizedProcessor(), batch_tokens=600, progress=False)
        assert 550 < max(int(result.seen[1]) for result in results) <= 600
        with pytest.raises(ServerError, match="out of memory"):
            predict(client, ROWS, TokenizedProcessor(), batch_tokens=900, progress=False)


def test_a_model_that_dies_of_a_larger_request_is_blamed_on_that():
    sizes = []

    def mortal(input_ids):
        sizes.append(input_ids.numel())
        if max(sizes) > 1024:
            raise RuntimeError("the model's process is gone")
        return input_ids[:, :1]

    ports = {"inputs": ("input_ids", (-1, -1)), "outputs": ("first", (-1, 1))}
    tensors = {side: (TensorSpec(name, "INT64", shape),) for side, (name, shape) in ports.items()}
    client = fake_client(mortal, ModelSpec("mortal", max_batch_size=1024, **tensors), retries=1)
    with pytest.raises(ServerError, match="had enlarged that request.*--batch-tokens"):
        predict(client, repeat([2] * 32), TokenizedProcessor())


def test_a_row_that_always_fails_is_named_alone(served):
    with served.client("cramped") as client, pytest.raises(ServerError) as failure:
        predict(client, [*ROWS[:20], [1, 1], *ROWS[:20]], TokenizedProcessor(), progress=False)
    assert str(failure.value).startswith("the request for example 20 failed")


def test_the_report_says_where_the_time_went(served):
    rows = [{"text": "good " * (1 + n % 7), "label": n % 2} for n in range(300)]
    with served.client("sentiment") as client:
        processor = TextClassificationProcessor.from_client(client)
        report = evaluate(client, rows, processor, concurrency=3, batch_tokens=96, progress=False)
    timing = report.timing
    assert (timing.concurrency, timing.batch_tokens, report.latency.rows) == (3, 96, 300)
    assert min(timing.client, timing.queue, timing.model) > 0
    assert timing.client + timing.queue + timing.model <= 100.001
    assert report.run.server_version.startswith("triton ")

"""Measuring one level of load: warming up, waiting for stable figures, and summing up."""

import math
import threading
from collections.abc import Callable, Sequence
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import FastNNError, RequestTimeout
from fastnn_client._load.plan import NEGLIGIBLE
from fastnn_client._load.traffic import FixedConcurrency, FixedRate, Traffic, poisson_times
from fastnn_client._load.window import Window
from fastnn_client._load.workload import Workload
from fastnn_client._reports.load_report import Level
from fastnn_client._reports.server_times import ServerStatistics, ServerTimes
from fastnn_client._runs.latency import Latencies
from fastnn_client._transports.deadline import Cancellation

_TRIAL_REQUESTS, _TRIAL_SECONDS, _LONGEST_TRIAL = 8, 2.0, 300.0
_LONGEST_WARM_UP = 30.0
_SHORTEST_WINDOW, _LONGEST_WINDOW = 1.0, 10.0
_ARRIVALS_A_WINDOW, _ANSWERS_A_WINDOW = 100, 20
_STABLE_WINDOWS, _TOLERANCE = 3, 0.1
_LONGEST_LEVEL = 30.0
_LEAST_PATIENCE, _MOST_PATIENCE = 10.0, 120.0
_BUSY_CLIENT = 0.8  # of one core, which is all that Python's threads can share
_OFTEN_LATE = 0.1


class _Measured(NamedTuple):
    timed: Window
    whole: Window  # with the requests that outlasted the timed windows
    server: ServerTimes | None
    stable: bool | None


class Levels:
    """Runs levels one after another. It begins by sending a few requests alone.

    Attributes:
        alone_seconds: What a request takes with no other in flight.
    """

    def __init__(
        self, client: FastNNClient, version: str, workload: Workload, seconds: float | None
    ) -> None:
        self._version = version
        self._workload, self._seconds = workload, seconds
        self.alone_seconds = _time_alone(workload)
        usual = min(_SHORTEST_WINDOW, (seconds or math.inf) / 4)
        self._warm_up = min(max(usual, 2 * self.alone_seconds), _LONGEST_WARM_UP)
        # Triton does not time a model that answers from threads of its own.
        self._statistics = None if client.spec.decoupled else ServerStatistics(client)

    def at_concurrency(self, concurrency: int) -> Level:
        def throughput(window: Window) -> float:
            # Every thread is always busy, so this loses no request that straddles an edge.
            return window.answered * concurrency / (window.busy_seconds or math.inf)

        traffic = FixedConcurrency(self._workload, concurrency)
        answers = 0 if self._seconds else max(_ANSWERS_A_WINDOW, concurrency)
        length = self._seconds or _SHORTEST_WINDOW
        measured = self._measure(traffic, length, answers, throughput, lambda _: False)
        return self._level(measured, throughput(measured.whole), concurrency=concurrency)

    def at_rate(self, rate: float) -> Level:
        def throughput(window: Window) -> float:
            return window.answered / window.seconds

        def overloaded(window: Window) -> bool:
            offered = rate * window.seconds
            by_chance = 4 + 3 * math.sqrt(2 * rate * self.alone_seconds)  # in flight at the edges
            return offered - window.ended > 0.05 * offered + by_chance

        usual = min(max(_ARRIVALS_A_WINDOW / rate, _SHORTEST_WINDOW), _LONGEST_WINDOW)
        length = self._seconds or usual
        times = poisson_times(rate, self._warm_up, length)
        traffic = FixedRate(self._workload, times, self.alone_seconds)
        timed, whole, *_ = measured = self._measure(traffic, length, 0, throughput, overloaded)
        late = not traffic.held_back and whole.late > _OFTEN_LATE * whole.ended
        return self._level(
            measured, throughput(timed), late, rate=rate, overloaded=overloaded(timed)
        )

    def _measure(
        self,
        traffic: Traffic,
        length: float,
        answers: int,
        throughput: Callable[[Window], float],
        hopeless: Callable[[Window], bool],
    ) -> _Measured:
        windows: list[Window] = []
        try:
            traffic.start()
            traffic.wait(self._warm_up)
            traffic.next_window()
            began, counters = perf_counter(), [self._counters()]
            while True:
                opened = began + sum(window.seconds for window in windows)
                traffic.wait(opened + length - perf_counter())
                while traffic.window.ended < answers and perf_counter() < opened + _LONGEST_WINDOW:
                    traffic.wait(0.1)
                windows.append(traffic.next_window())
                stable = have_settled(windows, throughput)
                if self._seconds or stable or perf_counter() - began >= _LONGEST_LEVEL:
                    break
                if len(windows) > 1 and hopeless(Window.joined(windows[-2:])):
                    break
                counters.append(self._counters())
        except BaseException:
            traffic.finish(0)
            raise
        last = traffic.finish(min(max(_LEAST_PATIENCE, 20 * self.alone_seconds), _MOST_PATIENCE))
        first = len(windows) - _STABLE_WINDOWS if stable else 0
        timed, before = Window.joined(windows[first:]), counters[first]
        server = before.since(self._version) if before else None
        return _Measured(
            timed, Window.joined([timed, last]), server, None if self._seconds else stable
        )

    def _counters(self) -> ServerStatistics | None:
        return self._statistics and self._statistics.again()

    def _level(
        self, measured: _Measured, requests_a_second: float, late: bool = False, **facts: Any
    ) -> Level:
        timed, whole, server, stable = measured
        cached = server.cache_hits / server.requests if server else 0.0
        requests_a_second *= 1 - cached
        if server and cached < 1:
            facts["queue_ms"] = server.queue_ms / (1 - cached)
            facts["compute_ms"] = server.compute_ms / (1 - cached)
            facts["batch_size"] = server.batch_size
        if cached <= NEGLIGIBLE:  # an answer does not say whether it came from the cache
            facts |= _percentiles(whole.latencies, "", 50, 90, 99)
            facts |= _percentiles(whole.first_pieces, "first_piece_", 50, 99)
            facts |= _percentiles(whole.gaps, "gap_", 50, 99)
        if whole.tokens:
            facts["answer_tokens"] = whole.tokens / whole.answered
            facts["tokens_per_second"] = requests_a_second * facts["answer_tokens"]
        if whole.prompt_tokens:
            facts["prompt_tokens"] = whole.prompt_tokens / whole.answered
        if whole.audio_seconds:
            facts["real_time_factor"] = whole.answer_seconds / whole.audio_seconds
        return Level(
            throughput=requests_a_second * self._workload.batch_size,
            requests=whole.ended,
            errors=whole.errors,
            first_error=whole.first_error or None,
            empty_answers=whole.empty,
            cache_hits=math.ceil(cached * (whole.answered + whole.empty)),
            seconds=whole.seconds,
            stable=stable,
            client_limited=late or client_was_busy(timed, server),
            **facts,
        )


def _time_alone(workload: Workload) -> float:
    """The median of a few requests, which also warm the model. Raises if none is answered."""
    times: list[float] = []
    failure: FastNNError = RequestTimeout(f"no whole answer within {_LONGEST_TRIAL:g} s")
    cancellation, ends = Cancellation(), perf_counter() + _TRIAL_SECONDS
    limit = threading.Timer(max(_LONGEST_TRIAL, workload.timeout), cancellation.cancel)
    limit.daemon = True
    limit.start()
    try:
        for number in range(_TRIAL_REQUESTS):
            began = perf_counter()
            if number > 1 and began > ends:
                break
            try:
                workload.send_next(cancellation, lambda piece: None)
                times.append(perf_counter() - began)
            except FastNNError as error:
                failure = failure if cancellation.cancelled else error
                if isinstance(error, RequestTimeout):
                    break
    finally:
        limit.cancel()
    if not times:
        raise type(failure)(f"the first requests failed, so no load was sent: {failure}")
    return sorted(times)[(len(times) - 1) // 2]


def client_was_busy(window: Window, server: ServerTimes | None) -> bool:
    """Whether this process filled its core, or half of it while requests were mostly not served."""
    used = window.cpu_seconds / window.seconds
    at_the_server = (
        window.answered * (server.queue_ms + server.compute_ms) / 1000 if server else math.inf
    )
    return used > _BUSY_CLIENT or (used > 0.5 and at_the_server < window.answer_seconds / 2)


def have_settled(windows: Sequence[Window], throughput: Callable[[Window], float]) -> bool:
    """Whether the last windows agree in throughput and median latency."""
    windows = windows[-_STABLE_WINDOWS:]
    medians = [summary.p50_ms for window in windows if (summary := window.latencies.summary())]
    return len(medians) == _STABLE_WINDOWS and all(
        abs(value - fmean(values)) <= _TOLERANCE * fmean(values)
        for values in (medians, [throughput(window) for window in windows])
        for value in values
    )


def _percentiles(latencies: Latencies, prefix: str, *points: int) -> dict[str, Any]:
    summary = latencies.summary()
    return {f"{prefix}p{p}_ms": summary and getattr(summary, f"p{p}_ms") for p in points}

"""The threads that keep up a concurrency, or a rate."""

import math
import random
import threading
from collections.abc import Iterator
from contextvars import copy_context
from itertools import count
from time import perf_counter, process_time

from fastnn_client._errors import FastNNError
from fastnn_client._load.plan import MOST_IN_FLIGHT
from fastnn_client._load.window import Window
from fastnn_client._load.workload import Produced, Workload
from fastnn_client._transports.deadline import Cancellation

_SPARE_THREADS = 4
_FEW_THREADS = 32
_LONGEST_BACKLOG = 3.0  # seconds of work at the server, which the next level must wait out
_CANCELLING_SECONDS = 5.0


class Traffic:
    """Sends requests from its start until `finish`, and counts them in the current window."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self.window = workload, Window()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._cancellation = Cancellation()
        self._threads: list[threading.Thread] = []
        self._faults: list[Exception] = []
        self._ended = 0
        self.began = self._window_began = perf_counter()
        self._cpu_began = self._window_cpu_began = process_time()

    def start(self) -> None:
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        self._stopped.wait(seconds)
        if self._faults:
            raise self._faults[0]

    def next_window(self) -> Window:
        """End the current window, and give it."""
        with self._lock:
            window, self.window = self.window, Window()
        now, cpu = perf_counter(), process_time()
        window.seconds, window.cpu_seconds = now - self._window_began, cpu - self._window_cpu_began
        self._window_began, self._window_cpu_began = now, cpu
        return window

    def finish(self, patience: float) -> Window:
        """Stop sending, and give the requests in flight. Those that take too long are errors."""
        with self._lock:
            self._stopped.set()
        try:
            self._join(patience)
        finally:
            self._cancellation.cancel()
        self._join(_CANCELLING_SECONDS)
        return self.window

    def _join(self, seconds: float) -> None:
        ends = perf_counter() + seconds
        for thread in self._threads:
            thread.join(max(ends - perf_counter(), 0))

    def _add_thread(self) -> None:
        """The caller holds the lock."""
        if not self._stopped.is_set():
            thread = threading.Thread(
                target=copy_context().run, args=[self._run], name="fastnn-bench", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def _run(self) -> None:
        try:
            self._work()
        except Exception as fault:  # no request's failure, so it ends the test
            self._faults.append(fault)
            self._stopped.set()

    def _work(self) -> None:
        raise NotImplementedError

    def _send(self, due: float) -> float:
        """Send a request, count it, and give the time at which it ended."""
        pieces: list[float] = []
        outcome: Produced | str
        sent = perf_counter()
        try:
            outcome = self._workload.send_next(
                self._cancellation, lambda piece: pieces.append(perf_counter())
            )
        except FastNNError as error:
            given_up = self._cancellation.cancelled
            outcome = "still unanswered long after the level had ended" if given_up else str(error)
        ended, is_stream = perf_counter(), self._workload.sent_as in ("generate", "speak")
        with self._lock:
            self._ended += 1
            self.window.add(due, sent, pieces if is_stream else None, ended, outcome)
        return ended


class FixedConcurrency(Traffic):
    """Each thread sends its next request when its last one ends."""

    def __init__(self, workload: Workload, concurrency: int) -> None:
        super().__init__(workload)
        self._concurrency = concurrency

    def start(self) -> None:
        with self._lock:
            for _ in range(self._concurrency):
                self._add_thread()

    def _work(self) -> None:
        due = perf_counter()
        while not self._stopped.is_set():
            due = self._send(due)


class FixedRate(Traffic):
    """Each thread takes the next time at which a request is due, and sleeps until then.

    A request that finds no free thread goes late, and its clock runs meanwhile.

    Attributes:
        held_back: Whether requests went late because the server was far behind.
    """

    def __init__(self, workload: Workload, times: Iterator[float], alone_seconds: float) -> None:
        super().__init__(workload)
        self._times, self._alone_seconds = times, alone_seconds
        self._spare = 0
        self.held_back = False

    def start(self) -> None:
        with self._lock:
            self._add_spare()

    def _work(self) -> None:
        while True:
            with self._lock:
                due = self.began + next(self._times)
                if self._spare < _SPARE_THREADS and self._may_grow():
                    self._add_spare()
            if self._stopped.wait(due - perf_counter()):
                return
            with self._lock:
                self._spare -= 1
                if not self._spare and self._may_grow():
                    self._add_spare()
            self._send(due)
            with self._lock:
                self._spare += 1

    def _add_spare(self) -> None:
        self._spare += 1
        self._add_thread()

    def _may_grow(self) -> bool:
        threads, elapsed = len(self._threads), perf_counter() - self.began
        if threads < _FEW_THREADS or elapsed < 2 * self._alone_seconds:
            return threads < MOST_IN_FLIGHT
        if process_time() - self._cpu_began > 0.9 * elapsed:
            return False  # more threads would only slow each other
        # Triton works through requests whose client has given up, but it stops a stream.
        backlog = threads * elapsed / (self._ended + 1)
        too_long = backlog > max(_LONGEST_BACKLOG, 10 * self._alone_seconds)
        if too_long and self._workload.sent_as == "request":
            self.held_back = True
            return False
        return threads < MOST_IN_FLIGHT


def poisson_times(rate: float, warm_up: float, window: float) -> Iterator[float]:
    """Seeded arrivals of a Poisson process, given that each window gets its expected number.

    So a short test offers the rate that was asked for, and not one that is off by chance.
    """
    generator, now = random.Random(0), 0.0
    made = 0
    for end in (warm_up + window * number for number in count()):
        for left in range(math.floor(rate * end + 0.5) - made, 0, -1):
            now += (end - now) * (1 - generator.random() ** (1 / left))  # the first of `left`
            made += 1
            yield now
        now = end

"""The two ways in which a call is cut short."""

import threading
from collections.abc import Callable
from time import monotonic

from fastnn_client._values.errors import FastNNError, RequestTimeout

CONNECT_SECONDS = 4.0


class Cancellation:
    """Lets one thread interrupt the calls that block others."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self._aborts: set[Callable[[], object]] = set()
        self._lock = threading.RLock()  # a finalizer may cancel at any point

    def cancel(self) -> None:
        with self._lock:
            if not self.event.is_set():
                self.event.set()
                for abort in list(self._aborts):
                    abort()

    def check(self) -> None:
        if self.event.is_set():
            raise FastNNError("the request was cancelled")

    def watch(self, abort: Callable[[], object]) -> None:
        with self._lock:
            self._aborts.add(abort)
            if self.event.is_set():
                abort()

    def unwatch(self, abort: Callable[[], object]) -> None:
        """After this, `abort` is not running and will not be called."""
        with self._lock:
            self._aborts.discard(abort)


class Deadline:
    """The time that a call has left, over all its attempts."""

    __slots__ = ("cancellation", "ends", "seconds")

    def __init__(self, seconds: float, cancellation: Cancellation | None = None) -> None:
        self.seconds = seconds
        self.ends = monotonic() + seconds
        self.cancellation = cancellation

    def remaining(self) -> float:
        """The seconds left. Raises when there are none."""
        left = self.ends - monotonic()
        if left <= 0:
            raise self.missed()
        return left

    def is_near(self) -> bool:
        """Whether a server that knows the deadline may have given up on it just before we did."""
        return self.ends - monotonic() < 0.01

    def missed(self) -> RequestTimeout:
        return RequestTimeout(f"no answer within {self.seconds:g} s")

    def within(self, seconds: float) -> "Deadline":
        """A deadline for one step: `seconds` from now, unless this one comes first."""
        return self if self.ends - monotonic() <= seconds else Deadline(seconds, self.cancellation)

    def under(self, cancellation: Cancellation | None) -> "Deadline":
        """The same moment, for a call that `cancellation` interrupts."""
        deadline = Deadline(self.seconds, cancellation)
        deadline.ends = self.ends
        return deadline

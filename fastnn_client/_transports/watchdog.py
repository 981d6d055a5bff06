"""Noticing that a replica has stalled, while there is still time to use another."""

import math
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.replicas import Replicas
from fastnn_client._transports.waiting import IOMode
from fastnn_client._values.errors import ConnectError

_TICK_SECONDS = 0.1
# Both are at most a fifth of the request's timeout.
_SECONDS_BEFORE_PING = 1.0
_SECONDS_FOR_PING = 2.0


class Attempt:
    """A request that waits for a replica's answer. At most one of the callbacks is called, once.

    Args:
        on_frozen: The replica does not answer a ping either.
        on_overdue: It does, but half the timeout has passed, and another replica is ready.
    """

    __slots__ = ("began", "deadline", "on_frozen", "on_overdue", "replica")

    def __init__(
        self,
        replica: Replica,
        deadline: Deadline,
        on_frozen: Callable[[], None],
        on_overdue: Callable[[], None] | None = None,
    ) -> None:
        self.replica, self.deadline, self.began = replica, deadline, monotonic()
        self.on_frozen, self.on_overdue = on_frozen, on_overdue


class Watchdog:
    """Looks over the attempts ten times a second, for as long as there are any."""

    def __init__(self, replicas: Replicas, io: IOMode, closing: Cancellation) -> None:
        self._replicas, self._io, self._closing = replicas, io, closing
        self._attempts: set[Attempt] = set()
        self._pinging: set[Replica] = set()
        self._quickest_answer = math.inf
        self._ticking = False
        self._lock = threading.RLock()

    def watch(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts.add(attempt)
            if not self._ticking:
                self._io.call_later(_TICK_SECONDS, self._tick)
                self._ticking = True

    def unwatch(self, attempt: Attempt, *, answered: bool) -> None:
        """After this, the attempt's callbacks are not running and will not be called."""
        with self._lock:
            self._attempts.discard(attempt)
        if answered:
            attempt.replica.answered_at = now = monotonic()
            self._quickest_answer = min(self._quickest_answer, now - attempt.began)

    def _tick(self) -> None:
        with self._lock:
            now = monotonic()
            for attempt in list(self._attempts):
                replica, share = attempt.replica, attempt.deadline.seconds / 5
                silence = now - max(attempt.began, replica.answered_at)
                if silence > min(_SECONDS_BEFORE_PING, share) and replica not in self._pinging:
                    self._pinging.add(replica)
                    ping = partial(self._ping, replica, min(_SECONDS_FOR_PING, share))
                    self._io.spawn(ping, self._closing)
                if attempt.on_overdue is not None and self._is_overdue(attempt, now):
                    self._attempts.discard(attempt)
                    attempt.on_overdue()
            self._ticking = bool(self._attempts) and not self._closing.cancelled
            if self._ticking:
                self._io.call_later(_TICK_SECONDS, self._tick)

    def _is_overdue(self, attempt: Attempt, now: float) -> bool:
        """A model that always takes more than half the timeout is never overdue."""
        deadline = attempt.deadline
        half = min(deadline.seconds / 2, now - attempt.began)
        return (
            deadline.ends - now < half  # cheaper than left(), which is never less
            and self._quickest_answer < deadline.left() < half
            and bool(self._replicas.ready(avoid=[attempt.replica]))
        )

    async def _ping(
        self, replica: Replica, seconds: float, cancellation: Cancellation | None
    ) -> None:
        sent = monotonic()
        try:
            alive = await replica.answers_ping(Deadline(seconds, cancellation))
        finally:
            self._pinging.discard(replica)
        if alive or replica.answered_at > sent or self._closing.cancelled:
            return
        self._replicas.mark_failed(replica, ConnectError("it stopped answering, even pings"))
        with self._lock:
            for attempt in [a for a in self._attempts if a.replica is replica]:
                self._attempts.discard(attempt)
                attempt.on_frozen()

"""Noticing that a replica has stalled, while there is still time to use another."""

import math
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from time import monotonic

from fastnn_client._errors import ConnectError
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.replicas import Replicas
from fastnn_client._transports.waiting import IOMode

_SECONDS_BEFORE_PING = 1.0  # or a fifth of the request's timeout, if that is less
_SECONDS_FOR_PING = 2.0  # likewise


class Attempt:
    """A request that waits for a replica's answer. At most one of the callbacks is called, once.

    Args:
        on_frozen: The replica does not answer a ping either.
        on_overdue: It does, but half the timeout has passed.
    """

    __slots__ = ("began", "context", "deadline", "on_frozen", "on_overdue", "patience", "replica")

    def __init__(
        self,
        replica: Replica,
        deadline: Deadline,
        on_frozen: Callable[[], None],
        on_overdue: Callable[[], None] | None = None,
    ) -> None:
        self.replica, self.deadline, self.began = replica, deadline, monotonic()
        self.patience = min(_SECONDS_BEFORE_PING, deadline.seconds / 5)
        self.on_frozen, self.on_overdue = on_frozen, on_overdue
        self.context = copy_context()  # the caller's, for a `headers` function that reads it


class Watchdog:
    """Looks over the attempts on one timer, for as long as there are any."""

    def __init__(self, replicas: Replicas, io: IOMode, closing: Cancellation) -> None:
        self._replicas, self._io, self._closing = replicas, io, closing
        self._attempts: set[Attempt] = set()
        self._pinging: set[Replica] = set()
        self._quickest_answer = math.inf
        self._next_tick = math.inf
        self._lock = threading.RLock()

    def watch(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts.add(attempt)
            if attempt.began + attempt.patience < self._next_tick:
                self._tick_after(attempt.patience / 2)

    def unwatch(self, attempt: Attempt, *, answered: bool) -> None:
        """After this, the attempt's callbacks are not running and will not be called."""
        with self._lock:
            self._attempts.discard(attempt)
        if answered:
            attempt.replica.answered_at = now = monotonic()
            self._quickest_answer = min(self._quickest_answer, now - attempt.began)

    def _tick_after(self, seconds: float) -> None:
        due = monotonic() + seconds
        self._io.call_later(seconds, partial(self._tick, due))
        self._next_tick = due

    def _tick(self, due: float) -> None:
        with self._lock:
            if due != self._next_tick:
                return  # an earlier timer has taken its place
            now, self._next_tick = monotonic(), math.inf
            for attempt in list(self._attempts):
                replica = attempt.replica
                silence = now - max(attempt.began, replica.answered_at)
                if silence > attempt.patience and replica not in self._pinging:
                    self._pinging.add(replica)
                    ping = partial(
                        self._ping, replica, min(_SECONDS_FOR_PING, attempt.deadline.seconds / 5)
                    )
                    attempt.context.run(self._io.spawn, ping, self._closing)
                if attempt.on_overdue is not None and self._is_overdue(attempt, now):
                    self._attempts.discard(attempt)
                    attempt.context.run(attempt.on_overdue)
            if self._attempts and not self._closing.cancelled:
                self._tick_after(min(attempt.patience for attempt in self._attempts) / 2)

    def _is_overdue(self, attempt: Attempt, now: float) -> bool:
        """A model that always takes more than half the timeout is never overdue."""
        deadline = attempt.deadline
        half = min(deadline.seconds / 2, now - attempt.began)
        return (
            deadline.ends - now < half  # cheaper than left(), which is never less
            and self._quickest_answer < deadline.left() < half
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
                attempt.context.run(attempt.on_frozen)

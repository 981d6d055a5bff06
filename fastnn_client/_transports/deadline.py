"""Deadlines and cancellation."""

import threading
from collections.abc import Callable
from time import monotonic

from fastnn_client._errors import FastNNError, RequestTimeout
from fastnn_client._protocol.arguments import Headers
from fastnn_client._protocol.call_options import Call

CONNECT_SECONDS = 4.0

_SLOTS_A_SECOND = 10
_REMEMBERED_SLOTS = 4096


class Cancellation:
    """Lets one thread interrupt the calls that block others. It is cancelled with any parent."""

    __slots__ = ("_aborts", "_lock", "_parents", "cancelled")

    def __init__(self, *parents: "Cancellation | None") -> None:
        self.cancelled = False
        self._aborts: set[Callable[[], object]] = set()
        self._lock = threading.RLock()  # a finalizer may cancel at any point
        self._parents = parents
        for parent in parents:
            if parent is not None:
                parent.watch(self.cancel)

    def detach(self) -> None:
        """Let the parents forget it."""
        for parent in self._parents:
            if parent is not None:
                parent.unwatch(self.cancel)

    def cancel(self) -> None:
        with self._lock:
            if not self.cancelled:
                self.cancelled = True
                for abort in list(self._aborts):
                    abort()

    def check(self) -> None:
        if self.cancelled:
            raise FastNNError("the request was cancelled")

    def watch(self, abort: Callable[[], object]) -> None:
        with self._lock:
            self._aborts.add(abort)
            if self.cancelled:
                abort()

    def unwatch(self, abort: Callable[[], object]) -> None:
        """After this, `abort` is not running and will not be called."""
        with self._lock:
            self._aborts.discard(abort)


class AnswerLog:
    """When a client's requests were last answered, by the tenth of a second in which they began."""

    def __init__(self) -> None:
        self._answered: dict[int, float] = {}

    def record(self, began: float) -> None:
        self._answered[int(began * _SLOTS_A_SECOND)] = monotonic()
        if len(self._answered) > 2 * _REMEMBERED_SLOTS:
            by_time = sorted(self._answered.copy().items(), key=lambda entry: entry[1])
            self._answered = dict(by_time[-_REMEMBERED_SLOTS:])

    def last_ahead_of(self, began: float) -> float:
        """The last answer to a request that began no later, or so soon after as to overtake."""
        limit = int(began * _SLOTS_A_SECOND) + 1
        return max((at for slot, at in self._answered.copy().items() if slot <= limit), default=0.0)


class Deadline:
    """The time that a call has left, over all its attempts.

    With an `AnswerLog`, waiting behind the client's own requests does not count: the clock starts
    again whenever one that was ahead is answered. A server that is silent moves no deadline.

    Attributes:
        headers: The call's own, for what has to be asked of the server on the call's behalf.
    """

    __slots__ = ("_answers", "_began", "cancellation", "ends", "headers", "seconds")

    def __init__(
        self,
        seconds: float,
        cancellation: Cancellation | None = None,
        answers: AnswerLog | None = None,
    ) -> None:
        self.seconds, self.cancellation, self._answers = seconds, cancellation, answers
        self._began = monotonic()
        self.ends = self._began + seconds
        self.headers: Headers = None

    @classmethod
    def of(cls, call: Call, cancellation: Cancellation | None = None) -> "Deadline":
        return cls(call.timeout, cancellation).sending(call.headers)

    def sending(self, headers: Headers) -> "Deadline":
        self.headers = headers
        return self

    @property
    def movable(self) -> bool:
        """Whether a wait that lasted for `remaining()` has to ask again."""
        return self._answers is not None

    def remaining(self) -> float:
        """The seconds to wait before asking again. Raises when there are none."""
        left = self.ends - monotonic()
        if left <= 0 and (left := self.left()) <= 0:
            raise self.missed()
        return left

    def left(self) -> float:
        """The seconds left after the answers so far, below 0 once the deadline has passed."""
        if self._answers is not None:
            self.ends = max(self.ends, self._answers.last_ahead_of(self._began) + self.seconds)
        return self.ends - monotonic()

    def check_cancelled(self) -> None:
        if self.cancellation is not None:
            self.cancellation.check()

    def record_answer(self) -> None:
        """Move the deadlines of the requests behind this one."""
        if self._answers is not None:
            self._answers.record(self._began)

    def is_near(self) -> bool:
        """Whether a server that knows the deadline may have given up on it just before we did."""
        return self.left() < 0.01

    def missed(self) -> RequestTimeout:
        return RequestTimeout(f"no answer within {self.seconds:g} s")

    def within(self, seconds: float) -> "Deadline":
        """A deadline for one step: `seconds` from now, unless this one comes first."""
        is_first = self.ends - monotonic() <= seconds and self.left() <= seconds
        return self if is_first else Deadline(seconds, self.cancellation).sending(self.headers)

    def under(
        self, cancellation: Cancellation | None, answers: AnswerLog | None = None
    ) -> "Deadline":
        """The same deadline, for a call that `cancellation` interrupts and `answers` may move."""
        deadline = Deadline(self.seconds, cancellation, answers or self._answers)
        deadline._began, deadline.ends = self._began, self.ends
        return deadline.sending(self.headers)

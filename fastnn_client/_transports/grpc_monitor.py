"""What all the gRPC connections of a process share: one thread, and care at exit and at a fork."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Collection
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Protocol

from fastnn_client._transports.grpc_calls import Call
from fastnn_client._transports.worker_pools import stop_threads

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.002
_EXIT_SECONDS = 1.0
_FORK_SECONDS = 0.25


class Monitored(Protocol):
    calls: set[Call]

    def abandon(self, call: Call) -> None: ...

    def run_due_work(self, now: float) -> float | None:
        """Returns when more is due, if that is known."""


class Monitor:
    _started: bool

    def __init__(self) -> None:
        self._inherited: list[Monitored] = []
        self._reset()

    def watch(self, connection: Monitored) -> None:
        self.connections.add(connection)
        if not self._started:
            in_background(self._run)
            self._started = True
        self.wake()

    def wake(self) -> None:
        self._wakes.put(None)

    def wait_for_calls(self, connections: Collection[Monitored]) -> None:
        """Wait until their abandoned calls have ended, by themselves or by a cancel."""
        ends = monotonic() + _EXIT_SECONDS
        while monotonic() < ends and any(c.calls and c in self.connections for c in connections):
            sleep(_POLL_SECONDS)

    def wait_out_fork(self) -> None:
        while self._forking_until and monotonic() < self._forking_until:
            sleep(_POLL_SECONDS)

    def at_exit(self) -> None:
        """The end of the process cancels every call, so they get their grace first."""
        stop_threads()  # or they would take an abandoned call for a lost one, and send it again
        connections = self.connections.copy()
        for connection in connections:
            for call in connection.calls.copy():
                connection.abandon(call)
        self.wait_for_calls(connections)

    def before_fork(self) -> None:
        """grpcio prepares for a fork only while no thread is inside it, so hold ours outside."""
        ends = monotonic() + _FORK_SECONDS
        self._forking_until = ends + 1.0  # in case an interrupt skips `after_fork`
        while monotonic() < ends and any(
            call.is_inside_grpc for one in self.connections.copy() for call in one.calls.copy()
        ):
            sleep(_POLL_SECONDS)

    def after_fork(self) -> None:
        self._forking_until = 0.0

    def in_forked_child(self) -> None:
        self._inherited += self.connections  # even freeing them could disturb the parent
        self._reset()

    def _reset(self) -> None:
        self.connections: set[Monitored] = set()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._forking_until = 0.0
        self._started = False

    def _run(self) -> None:
        while True:
            with contextlib.suppress(Empty):
                self._wakes.get(timeout=self._run_due_work())
                while True:
                    self._wakes.get_nowait()

    def _run_due_work(self) -> float | None:
        """Returns the seconds to sleep."""
        self.wait_out_fork()
        now = monotonic()
        due = now + _TICK_SECONDS
        for connection in self.connections.copy():
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                due = min(due, connection.run_due_work(now) or due)
        return max(due - now, _POLL_SECONDS) if self.connections else None


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="fastnn-grpc", daemon=True).start()


monitor = Monitor()
atexit.register(monitor.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=monitor.before_fork,
        after_in_parent=monitor.after_fork,
        after_in_child=monitor.in_forked_child,
    )

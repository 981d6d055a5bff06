"""The HTTP connections to one server, each used by one request at a time."""

import contextlib
import os
import threading
from collections import deque
from functools import partial
from time import monotonic

from fastnn_client._errors import ConnectError, RequestTimeout, TransportError
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.sockets import AsyncSocket, BlockingSocket, Socket, ssl_context
from fastnn_client._transports.waiting import Mailbox

_IDLE_CONNECTIONS = 64
_IDLE_SECONDS = 5.0  # a proxy may forget an idle connection, and tell nobody
_ASSURED_CONNECTIONS = 8  # for each pool, however many the others use
_MOST_CONNECTIONS = 2048


class Lease:
    """One request's right to a connection. An urgent one, such as a health check, never waits."""

    __slots__ = ("is_urgent", "socket")

    def __init__(self, is_urgent: bool) -> None:
        self.is_urgent = is_urgent
        self.socket: Socket | None = None


_process_leases: set[Lease] = set()


def _process_limit() -> int:
    """Half of the descriptors, as the rest of the program needs some too."""
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(descriptors // 2, _MOST_CONNECTIONS) if descriptors > 0 else _MOST_CONNECTIONS


class ConnectionPool:
    """Past the limit on connections, requests wait their turn in order."""

    def __init__(self, endpoint: Endpoint, blocks: bool) -> None:
        self.keeps_idle_connections = False
        self.connections_made = 0
        self._endpoint, self._blocks = endpoint, blocks
        self._context = ssl_context(endpoint.tls) if endpoint.tls else None
        self._idle: deque[tuple[Socket, float]] = deque()
        self._leases: set[Lease] = set()
        self._waiting: dict[Lease, Mailbox[None]] = {}
        self._lock = threading.RLock()  # a stream's finalizer may release at any point
        self._closed = False

    async def acquire(self, lease: Lease, deadline: Deadline) -> Socket:
        """The caller releases `lease`, even if this fails."""
        turn: Mailbox[None] | None = None
        with self._lock:
            if not lease.is_urgent and (self._waiting or not self._has_room()):
                turn = self._waiting[lease] = Mailbox()
            else:
                self._grant(lease)
        if turn is not None:
            await self._wait(turn, deadline)
        if not self._closed:
            lease.socket = lease.socket or self._take_idle() or await self._open(deadline)
        if self._closed or lease.socket is None:
            raise TransportError("the connections are closed")
        return lease.socket

    def release(self, lease: Lease, reusable: bool) -> None:
        socket, lease.socket = lease.socket, None
        reusable = reusable and not self._closed
        with self._lock:
            self._leases.discard(lease)
            _process_leases.discard(lease)
            self._waiting.pop(lease, None)
            while self._waiting and self._has_room():
                successor = next(iter(self._waiting))
                turn = self._waiting.pop(successor)
                if reusable and socket is not None:
                    successor.socket, socket = socket, None
                self._grant(successor)
                turn.put(None)
        if socket is None:
            return
        if reusable and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append((socket, monotonic()))
        else:
            _discard(socket)

    def discard_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _discard(self._idle.pop()[0])

    def close(self) -> None:
        self._closed = True
        for turn in list(self._waiting.values()):
            turn.put(None)
        for lease in list(self._leases):
            _process_leases.discard(lease)
            if socket := lease.socket:
                socket.abort()
        self.discard_idle()

    def _has_room(self) -> bool:
        return len(self._leases) < _ASSURED_CONNECTIONS or len(_process_leases) < _process_limit()

    def _grant(self, lease: Lease) -> None:
        self._leases.add(lease)
        _process_leases.add(lease)

    async def _wait(self, turn: Mailbox[None], deadline: Deadline) -> None:
        cancellation, wake = deadline.cancellation, partial(turn.put, None)
        if cancellation:
            cancellation.watch(wake)
        try:
            await turn.get(deadline, self._blocks)
        except RequestTimeout as error:
            raise RequestTimeout(
                f"{error}: all {len(self._leases)} connections to {self._endpoint} were in use, "
                "and `ulimit -n` or the client's own limit allows no more"
            ) from None
        finally:
            if cancellation:
                cancellation.unwatch(wake)
        if cancellation:
            cancellation.check()

    def _take_idle(self) -> Socket | None:
        while True:
            try:
                socket, since = self._idle.pop()
            except IndexError:
                return None
            is_recent = self.keeps_idle_connections or monotonic() - since < _IDLE_SECONDS
            if is_recent and socket.is_idle():
                return socket
            _discard(socket)

    async def _open(self, deadline: Deadline) -> Socket:
        kind = BlockingSocket if self._blocks else AsyncSocket
        step = deadline.within(CONNECT_SECONDS)
        try:
            socket = await kind.connect(self._endpoint, self._context, step)
        except OSError as error:
            if isinstance(error, RequestTimeout) and step is deadline:
                deadline.remaining()  # raises, unless the deadline has moved meanwhile
            raise ConnectError(f"cannot connect to {self._endpoint}: {error}") from None
        self.connections_made += 1
        return socket


def _discard(socket: Socket) -> None:
    socket.abort()  # closing alone would not do while a forked child holds a copy
    socket.close()

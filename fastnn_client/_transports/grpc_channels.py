"""A gRPC channel that blocks, and one that suspends. Both move bytes and raise `CallFailed`.

Both stand on grpcio's threaded API. `grpc.aio` cancels a call the moment that its task is
cancelled or its loop ends, which Triton may not survive: see `grpc_calls`.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import grpc

from fastnn_client._errors import TransportError
from fastnn_client._protocol import limits
from fastnn_client._protocol.arguments import HeaderList
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._transports.deadline import CONNECT_SECONDS, Cancellation, Deadline
from fastnn_client._transports.grpc_calls import GRACE_SECONDS, Call, CallFailed
from fastnn_client._transports.grpc_connections import Body, Connection, Count
from fastnn_client._transports.grpc_monitor import monitor
from fastnn_client._transports.tls import pem_files

_LARGE_BYTES = 2**20
_SHORT_TIMEOUT_SECONDS = 10 * GRACE_SECONDS
_IDLE_SECONDS = 30.0  # load balancers forget a connection after a minute or more, in silence
_CLOSED = "the channel is closed"
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_metadata_size", limits.HTTP_HEAD_BYTES),  # a model's traceback travels there
    ("grpc.enable_retries", 0),
    # Filters that we do not use cost a twentieth of a small request. Deadlines must stay.
    ("grpc.minimal_stack", 1),
    ("grpc.enable_deadline_checking", 1),
    ("grpc.enable_channelz", 0),
    ("grpc.enable_http_proxy", 0),
    # A fixed window, or gRPC would grow it and buffer ever more of a stream for a slow reader.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 * 2**20),
    ("grpc.http2.max_frame_size", 4 * 2**20),
    # Find a restarted server quickly, and never inherit another client's backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", int(CONNECT_SECONDS * 1000)),  # in fact the time to connect
    # The reading thread then takes each message itself, with no hand-over from a second one.
    ("SingleThreadedUnaryStream", 1),
]


class Messages:
    """The caller's hold on a call. Closing it, dropping it or a cancellation abandons the call."""

    def __init__(
        self, connection: Connection, call: Call, blocks: bool, deadline: Deadline
    ) -> None:
        self._abandon = partial(connection.abandon, call)
        self._cancellation = deadline.cancellation
        self.read = partial(call.take, blocks=blocks)
        if self._cancellation:
            self._cancellation.watch(self._abandon)

    def close(self, grace: float = GRACE_SECONDS) -> None:
        self._abandon(grace)
        if self._cancellation:
            self._cancellation.unwatch(self._abandon)

    async def only(self, deadline: Deadline) -> bytes:
        try:
            return await self.read(deadline) or b""
        finally:
            self.close()

    def __del__(self) -> None:
        self._abandon()


class Channel(ABC):
    """Connects when it is needed, and again after a connection was given up."""

    _blocks: bool

    def __init__(self, endpoint: Endpoint) -> None:
        self._connections: dict[str, Connection] = {}
        self.keeps_idle_connection = False
        self._connects = Count()
        self.service = f"{endpoint.base_path}/inference.GRPCInferenceService/"
        self._connect = _connector(endpoint)
        self._replacing = threading.Lock()
        self._closed = False

    @property
    def connections_made(self) -> int:
        return self._connects.value

    @abstractmethod
    async def call(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> bytes:
        """Send one message, and return the one that answers it."""

    def open(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> Messages:
        """Send one message and half-close, so that the call ends when the answers do."""
        connection = self._connection()
        call = connection.start_reading(path, body, headers)
        return Messages(connection, call, self._blocks, deadline)

    async def close(self) -> None:
        self._close_connections()

    def _close_connections(self) -> None:
        self._closed = True
        for connection in list(self._connections.values()):
            connection.close(_CLOSED)

    __del__ = _close_connections

    def _start_unary(
        self, path: str, body: Body, headers: HeaderList, deadline: Deadline
    ) -> Messages:
        connection = self._connection()
        try:
            call = connection.start_unary(path, body, headers)
        except TransportError:
            raise
        except BaseException:
            _drop_interrupted(connection)
            raise
        return Messages(connection, call, self._blocks, deadline)

    def _connection(self, user: str = "any thread") -> Connection:
        connection = self._connections.get(user)
        if connection is None or connection.ending or self._is_stale(connection):
            with self._replacing:
                if self._connections.get(user) is connection and not self._closed:
                    self._connections[user] = self._replace(connection)
            if self._closed:
                self._close_connections()
                raise TransportError(_CLOSED)
            connection = self._connections[user]
        return connection

    def _is_stale(self, connection: Connection) -> bool:
        is_old = monotonic() - connection.used_at > _IDLE_SECONDS
        return is_old and not connection.calls and not self.keeps_idle_connection

    def _replace(self, old: Connection | None) -> Connection:
        if old:
            old.close("it was idle for too long")
        return Connection(self._connect, self.service + "ServerLive", self._connects, old)


class BlockingChannel(Channel):
    """Ctrl-C inside grpcio can leave a channel's lock held for good.

    So the main thread, which alone gets signals, enters grpcio only on a connection of its own.
    """

    _blocks = True

    async def call(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> bytes:
        seconds = deadline.remaining()
        on_main = threading.current_thread() is threading.main_thread()
        is_small = sum(map(len, body)) < _LARGE_BYTES
        # Waiting inside grpcio is cheapest, but times out one grace late, and only closing the
        # connection interrupts it.
        if is_small and not deadline.movable and seconds > _SHORT_TIMEOUT_SECONDS:
            if on_main:
                return self._call_on_main(path, body, headers, seconds, deadline.cancellation)
            if deadline.cancellation is None:
                return self._connection().call_here(path, body, headers, seconds)
        # On the wire a stream of one message is the same call. It frees a large request's memory
        # in time for the reply to reuse it.
        start = self._start_unary if is_small and not on_main else self._open_unary
        return await start(path, body, headers, deadline).only(deadline)

    async def close(self) -> None:
        await super().close()
        # A worker process may end next, and runs no exit handlers.
        monitor.wait_for_calls(list(self._connections.values()))

    def _call_on_main(
        self,
        path: str,
        body: Body,
        headers: HeaderList,
        seconds: float,
        cancellation: Cancellation | None,
    ) -> bytes:
        connection = self._connection("main thread")
        abort = partial(connection.close, "the request was cancelled")
        try:
            if cancellation:
                cancellation.watch(abort)
            return connection.call_here(path, body, headers, seconds)
        except (CallFailed, TransportError):
            raise
        except BaseException:
            _drop_interrupted(connection)
            raise
        finally:
            if cancellation:
                cancellation.unwatch(abort)

    def _open_unary(
        self, path: str, body: Body, headers: HeaderList, deadline: Deadline
    ) -> Messages:
        connection = self._connection()
        call = connection.start_reading(path, body, headers, unary=True)
        return Messages(connection, call, self._blocks, deadline)


class AsyncChannel(Channel):
    _blocks = False

    async def call(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> bytes:
        deadline.remaining()  # raises, so that nothing is sent too late
        return await self._start_unary(path, body, headers, deadline).only(deadline)


def _drop_interrupted(connection: Connection) -> None:
    connection.close("an interrupt left it unusable", may_be_locked=True)


def _connector(endpoint: Endpoint) -> Callable[[], Any]:
    target, options = f"dns:///{endpoint.address}", _OPTIONS
    if endpoint.tls is None:
        return partial(grpc.insecure_channel, target, options)
    if endpoint.tls.server_name:
        options = [*options, ("grpc.ssl_target_name_override", endpoint.tls.server_name)]
    credentials = grpc.ssl_channel_credentials(*pem_files(endpoint.tls))
    return partial(grpc.secure_channel, target, credentials, options)

"""A gRPC channel for either client. It moves bytes, and raises `CallFailed`.

It stands on grpcio's threaded API. `grpc.aio` cancels a call the moment that its task is
cancelled or its loop ends, which Triton may not survive: see `grpc_calls`.
"""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import grpc

from fastnn_client._errors import TransportError
from fastnn_client._protocol import limits
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.grpc_calls import GRACE_SECONDS, Call, CallFailed
from fastnn_client._transports.grpc_connections import Body, Connection, Count, HeaderList
from fastnn_client._transports.grpc_monitor import monitor
from fastnn_client._transports.sockets import ssl_context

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
    # Find a restarted server quickly.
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


class Channel:
    """Connects when it is needed, and again after a connection was given up.

    Ctrl-C inside grpcio can leave a connection's lock held for good. So where calls block, the
    main thread, which alone gets signals, enters grpcio only on a connection of its own.
    """

    def __init__(self, endpoint: Endpoint, blocks: bool) -> None:
        self._connections: dict[bool, Connection] = {}
        self.keeps_idle_connection = False
        self.connects = Count()
        self.service = f"{endpoint.base_path}/inference.GRPCInferenceService/"
        self._connect, self._blocks = _connector(endpoint), blocks
        self._replacing = threading.Lock()
        self._closed = False

    async def call(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> bytes:
        """Send one message, and return the one that answers it."""
        seconds, blocks = deadline.remaining(), self._blocks
        if blocks and sum(map(len, body)) >= _LARGE_BYTES:
            # On the wire a stream of one message is the same call. It frees the request's memory
            # in time for the reply to reuse it, which saves a third of the client's work.
            return await self.open(path, body, headers, deadline, unary=True).only(deadline)
        is_plain = deadline.cancellation is None and not deadline.movable
        connection = self._connection(
            blocks and threading.current_thread() is threading.main_thread()
        )
        try:
            # Waiting inside grpcio saves a quarter, but cannot be interrupted or extended.
            if blocks and is_plain and seconds > _SHORT_TIMEOUT_SECONDS:
                return connection.call_here(path, body, headers, seconds)
            call = connection.start_unary(path, body, headers)
        except (CallFailed, TransportError):
            raise
        except BaseException:
            connection.close("an interrupt left it unusable", may_be_locked=True)
            raise
        return await Messages(connection, call, blocks, deadline).only(deadline)

    def open(
        self, path: str, body: Body, headers: HeaderList, deadline: Deadline, *, unary: bool = False
    ) -> Messages:
        """Send one message and half-close, so that the call ends when the answers do."""
        connection = self._connection(False)
        call = connection.start_reading(path, body, headers, unary)
        return Messages(connection, call, self._blocks, deadline)

    def close(self) -> None:
        self._close_connections()
        if self._blocks:  # a worker process may end next, and runs no exit handlers
            monitor.wait_for_calls(list(self._connections.values()))

    def _close_connections(self) -> None:
        self._closed = True
        for connection in list(self._connections.values()):
            connection.close(_CLOSED)

    __del__ = _close_connections

    def _connection(self, on_main: bool) -> Connection:
        connection = self._connections.get(on_main)
        if connection is None or connection.ending or self._is_stale(connection):
            with self._replacing:
                if self._connections.get(on_main) is connection and not self._closed:
                    self._connections[on_main] = self._replace(connection)
            if self._closed:
                self._close_connections()
                raise TransportError(_CLOSED)
            connection = self._connections[on_main]
        return connection

    def _is_stale(self, connection: Connection) -> bool:
        is_old = monotonic() - connection.used_at > _IDLE_SECONDS
        return is_old and not connection.calls and not self.keeps_idle_connection

    def _replace(self, old: Connection | None) -> Connection:
        if old:
            old.close("it was idle for too long")
        return Connection(self._connect, self.service + "ServerLive", self.connects, old)


def _connector(endpoint: Endpoint) -> Callable[[str], Any]:
    """What makes a channel. Only channels of one name share a socket, and its backoff."""
    target, options, tls = f"dns:///{endpoint.address}", _OPTIONS, endpoint.tls
    if tls is None:
        return lambda name: grpc.insecure_channel(target, [*options, ("fastnn.name", name)])
    if tls.server_name:
        options = [*options, ("grpc.ssl_target_name_override", tls.server_name)]
    ssl_context(tls)  # gRPC would only log a bad file
    paths = (tls.ca, tls.key or tls.cert, tls.cert)
    files = [None if path is None else Path(path).read_bytes() for path in paths]
    credentials = grpc.ssl_channel_credentials(*files)
    return lambda name: grpc.secure_channel(target, credentials, [*options, ("fastnn.name", name)])

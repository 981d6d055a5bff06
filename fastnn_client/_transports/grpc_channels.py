"""A gRPC channel that blocks, and one that suspends. Both move bytes and raise `grpc.RpcError`."""

import asyncio
import threading
from time import monotonic
from typing import Any, Protocol

import grpc

from fastnn_client._codecs.tensors import Buffer
from fastnn_client._rules.arguments import HeaderList
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.tls import pem_files
from fastnn_client._values import limits
from fastnn_client._values.endpoint import Endpoint
from fastnn_client._values.errors import TransportError

Body = list[Buffer]  # a message's parts

_LARGE_BYTES = 2**20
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
]


class Messages(Protocol):
    async def read(self, deadline: Deadline) -> bytes | None: ...

    def close(self) -> None: ...


class Channel(Protocol):
    async def call(
        self, path: str, body: Body, headers: HeaderList, deadline: Deadline
    ) -> bytes: ...

    def open(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> Messages:
        """Send one message and half-close, so that the call ends when the answers do."""

    async def close(self) -> None: ...


def _connect(library: Any, endpoint: Endpoint, options: list[tuple[str, int | str]]) -> Any:
    target = f"dns:///{endpoint.address}"
    if endpoint.tls is None:
        return library.insecure_channel(target, options)
    if endpoint.tls.server_name:
        options = [*options, ("grpc.ssl_target_name_override", endpoint.tls.server_name)]
    credentials = grpc.ssl_channel_credentials(*pem_files(endpoint.tls))
    return library.secure_channel(target, credentials, options)


class BlockingChannel:
    def __init__(self, endpoint: Endpoint) -> None:
        # The reader's own thread then takes each message, with no hand-over from a second one.
        self._channel = _connect(grpc, endpoint, [*_OPTIONS, ("SingleThreadedUnaryStream", 1)])
        self._methods: dict[str, Any] = {}

    async def call(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> bytes:
        cancellation, seconds = deadline.cancellation, deadline.remaining()
        try:
            if path not in self._methods:
                self._methods[path] = self._channel.unary_unary(path)
            if cancellation is None and sum(map(len, body)) < _LARGE_BYTES:
                answer: bytes = self._methods[path](b"".join(body), seconds, headers or None)
                return answer
            # On the wire a stream of one message is the same call. It can be cancelled, and it
            # frees the request's memory in time for the reply to reuse it.
            call = self._channel.unary_stream(path)(b"".join(body), seconds, headers or None)
        except ValueError as error:
            raise TransportError(str(error)) from None  # closed meanwhile
        if cancellation:
            cancellation.watch(call.cancel)
        try:
            return b"".join(call)
        finally:
            if cancellation:
                cancellation.unwatch(call.cancel)
            call.cancel()

    def open(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> Messages:
        try:
            call = self._channel.unary_stream(path)(b"".join(body), None, headers or None)
        except ValueError as error:
            raise TransportError(str(error)) from None
        return _BlockingMessages(call, deadline)

    async def close(self) -> None:
        self._channel.close()


class _BlockingMessages:
    """gRPC has no timeout for one read, so a thread cancels a call that stays silent."""

    def __init__(self, call: Any, deadline: Deadline) -> None:
        self._call = call
        self._cancellation = deadline.cancellation
        self._read_ends: float | None = None
        self._timed_out = False
        self._closed = threading.Event()
        if self._cancellation:
            self._cancellation.watch(call.cancel)
        nap = min(deadline.seconds, 0.5)
        threading.Thread(target=self._guard, args=(nap,), name="fastnn-stream", daemon=True).start()

    async def read(self, deadline: Deadline) -> bytes | None:
        self._read_ends = deadline.ends
        try:
            return next(self._call, None)
        except grpc.RpcError:
            if self._timed_out:
                raise deadline.missed() from None
            raise
        finally:
            self._read_ends = None

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()
        if self._cancellation:
            self._cancellation.unwatch(self._call.cancel)

    def _guard(self, nap: float) -> None:
        while True:
            ends = self._read_ends
            left = nap if ends is None else ends - monotonic()
            if left <= 0:
                self._timed_out = True
                self._call.cancel()
                return
            if self._closed.wait(min(left, nap)):
                return


class AsyncChannel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = _connect(grpc.aio, endpoint, _OPTIONS)
        self._closed = False

    async def call(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> bytes:
        self._check_open()
        method = self._channel.unary_unary(path)
        try:
            answer: bytes = await method(
                b"".join(body), timeout=deadline.remaining(), metadata=headers
            )
        except asyncio.CancelledError:
            self._check_open()  # closing the channel cancels its calls, not the caller's task
            raise
        return answer

    def open(self, path: str, body: Body, headers: HeaderList, deadline: Deadline) -> Messages:
        self._check_open()
        return _AsyncMessages(
            self._channel.unary_stream(path)(b"".join(body), metadata=headers), deadline
        )

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    def _check_open(self) -> None:
        if self._closed:
            raise TransportError("the channel is closed")


class _AsyncMessages:
    def __init__(self, call: Any, deadline: Deadline) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._cancellation = deadline.cancellation
        self._timed_out = self._closed = False
        if self._cancellation:
            self._cancellation.watch(self.close)

    async def read(self, deadline: Deadline) -> bytes | None:
        timer = self._loop.call_later(deadline.remaining(), self._time_out)
        try:
            message = await self._call.read()
        except asyncio.CancelledError:
            if self._timed_out:
                raise deadline.missed() from None
            if self._closed:
                raise TransportError("the stream was closed") from None
            raise
        finally:
            timer.cancel()
        return None if message is grpc.aio.EOF else message

    def close(self) -> None:
        if not self._closed and not self._loop.is_closed():
            self._closed = True
            self._loop.call_soon_threadsafe(self._call.cancel)
        if self._cancellation:
            self._cancellation.unwatch(self.close)

    def _time_out(self) -> None:
        self._timed_out = True
        self._call.cancel()

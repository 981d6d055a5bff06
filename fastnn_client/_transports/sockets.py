"""A TCP connection that blocks, and one that suspends. Both raise only `OSError` and timeouts."""

import asyncio
import contextlib
import platform
import re
import select
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from fastnn_client._codecs.tensors import Buffer
from fastnn_client._errors import InputError
from fastnn_client._protocol.endpoint import TLS, Endpoint
from fastnn_client._transports.deadline import Deadline

_Result = TypeVar("_Result")
_READ_BYTES = 2**16
_WRITE_BYTES = 2**20
_GATHERED_BYTES = 2**19
# Only from Linux 4.18 does SO_RCVLOWAT grow the socket's buffer. Before, a read could stall.
_KERNEL_GATHERS = sys.platform == "linux" and (
    [int(number) for number in re.findall(r"\d+", platform.release())[:2]] >= [4, 18]
)
# A NAT then remembers a quiet connection, and one whose packets vanish fails in about 20 s.
_KEEPALIVE = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,  # macOS's name for the same
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 2,
    "TCP_USER_TIMEOUT": 20_000,
}


class Socket(Protocol):
    async def send(self, data: Buffer, deadline: Deadline) -> None: ...

    async def receive(self, deadline: Deadline) -> bytes: ...

    async def receive_into(self, memory: memoryview, deadline: Deadline) -> int:
        """Receive part of what fills `memory`, all of which the peer has announced."""

    def is_idle(self) -> bool:
        """Whether the peer has neither closed it nor sent anything unasked."""

    def abort(self) -> None:
        """End it, waking whoever waits on it."""

    def close(self) -> None: ...


def ssl_context(tls: TLS) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert is not None:
            # An empty password turns OpenSSL's prompt for an encrypted key into an error.
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise InputError(f"cannot load the PEM files of {tls}: {error}") from None
    return context


def _server_name(endpoint: Endpoint) -> str:
    return (endpoint.tls and endpoint.tls.server_name) or endpoint.host


def _detect_dead_peer(connection: Any) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _is_readable(descriptor: int) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([descriptor], [], [], 0)[0])
    poller = select.poll()  # select() fails on descriptors past 1023
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


class BlockingSocket:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._can_gather = _KERNEL_GATHERS and not isinstance(connected, ssl.SSLSocket)

    @classmethod
    async def connect(
        cls, endpoint: Endpoint, context: ssl.SSLContext | None, deadline: Deadline
    ) -> Socket:
        try:
            plain = socket.create_connection((endpoint.host, endpoint.port), deadline.remaining())
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _detect_dead_peer(plain)
            if context is None:
                return cls(plain)
            return cls(context.wrap_socket(plain, server_hostname=_server_name(endpoint)))
        except TimeoutError:
            raise deadline.missed() from None

    async def send(self, data: Buffer, deadline: Deadline) -> None:
        while (sent := self._limited(self._socket.send, data, deadline)) < len(data):
            data = memoryview(data)[sent:]

    async def receive(self, deadline: Deadline) -> bytes:
        return self._limited(self._socket.recv, _READ_BYTES, deadline)

    async def receive_into(self, memory: memoryview, deadline: Deadline) -> int:
        # Triton writes 16 KB at a time, and waking for each costs more than the copy.
        gathers = self._can_gather and len(memory) > _GATHERED_BYTES
        if gathers:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GATHERED_BYTES)
        try:
            return self._limited(self._socket.recv_into, memory, deadline)
        finally:
            if gathers:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    def is_idle(self) -> bool:
        return not _is_readable(self._socket.fileno())

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            # Not SSLSocket's own shutdown, after which a send would go out unencrypted.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def _limited(
        self, step: Callable[[Any], _Result], argument: object, deadline: Deadline
    ) -> _Result:
        while True:
            self._socket.settimeout(deadline.remaining())
            try:
                return step(argument)
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up
                    raise


class AsyncSocket:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._loop = asyncio.get_running_loop()
        self._timed_out = False

    @classmethod
    async def connect(
        cls, endpoint: Endpoint, context: ssl.SSLContext | None, deadline: Deadline
    ) -> Socket:
        seconds, name = deadline.remaining(), _server_name(endpoint) if context else None
        opening = asyncio.ensure_future(
            asyncio.open_connection(
                endpoint.host, endpoint.port, ssl=context, server_hostname=name, limit=_WRITE_BYTES
            )
        )
        try:
            # Not wait_for, which before Python 3.12 can swallow a cancellation.
            if not (await asyncio.wait([opening], timeout=seconds))[0]:
                raise deadline.missed()
        except BaseException:
            opening.cancel()
            opening.add_done_callback(_drop_unwanted)
            raise
        reader, writer = opening.result()
        with contextlib.suppress(OSError, AttributeError):  # closed already, which a read will say
            _detect_dead_peer(writer.get_extra_info("socket"))
        return cls(reader, writer)

    async def send(self, data: Buffer, deadline: Deadline) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BYTES):  # asyncio copies what it cannot send yet
            seconds = deadline.remaining()
            self._writer.write(view[start : start + _WRITE_BYTES])
            await self._limited(self._writer.drain(), seconds, deadline)

    async def receive(self, deadline: Deadline) -> bytes:
        seconds = deadline.remaining()
        return await self._limited(self._reader.read(_READ_BYTES), seconds, deadline)

    async def receive_into(self, memory: memoryview, deadline: Deadline) -> int:
        seconds = deadline.remaining()
        data = await self._limited(self._reader.read(len(memory)), seconds, deadline)
        memory[: len(data)] = data
        return len(data)

    def is_idle(self) -> bool:
        if self._loop is not asyncio.get_running_loop():  # as when a client is closed from another
            return False
        if self._writer.is_closing() or self._reader.at_eof():
            return False
        return not _is_readable(self._writer.get_extra_info("socket").fileno())

    def abort(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            # It holds the writer, whose finalizer would close the transport from this thread.
            self._loop.call_soon_threadsafe(lambda writer: writer.transport.abort(), self._writer)

    close = abort

    async def _limited(
        self, step: Awaitable[_Result], seconds: float, deadline: Deadline
    ) -> _Result:
        # A timer, as wait_for costs a task for each read and can swallow a cancellation.
        self._timer = self._loop.call_later(seconds, self._time_out, deadline)
        try:
            result = await step
        except OSError:
            if not self._timed_out:
                raise
        finally:
            self._timer.cancel()
        if self._timed_out:
            raise deadline.missed()
        return result

    def _time_out(self, deadline: Deadline) -> None:
        if (seconds := deadline.left()) > 0:
            self._timer = self._loop.call_later(seconds, self._time_out, deadline)
        else:
            self._timed_out = True
            self._writer.transport.abort()


def _drop_unwanted(opening: "asyncio.Future[Any]") -> None:
    if not opening.cancelled() and opening.exception() is None:
        opening.result()[1].transport.abort()

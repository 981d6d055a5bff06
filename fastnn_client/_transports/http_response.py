"""Reading one HTTP response from a socket. httptools does the parsing."""

import sys

import httptools
import numpy as np

from fastnn_client._codecs.documents import excerpt
from fastnn_client._errors import ProtocolError, TransportError
from fastnn_client._protocol import limits
from fastnn_client._protocol.datatypes import Array
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.sockets import Socket

# Memory grows with the bytes that arrive, never with what a reply only announces.
_FIRST_ALLOCATION = 32 * 2**20


class Response:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.reusable = False
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._start = b""
        self._unread: int | None = None  # of a body whose length is stated
        self._complete = self._is_second = False

    def on_message_begin(self) -> None:
        self._is_second = self.status > 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.reusable = status, self._parser.should_keep_alive()
            length = self.headers.get(b"content-length")
            self._unread = None if length is None else int(length.strip().lstrip(b"0") or 0)

    def on_body(self, piece: bytes) -> None:
        self._body += piece
        self._start = self._start or piece[:300]
        if self._unread is not None:
            self._unread -= len(piece)

    def on_message_complete(self) -> None:
        self._complete = self.status > 0

    @property
    def is_framed(self) -> bool:
        """Whether the body's end can be told from a broken connection."""
        return self._unread is not None or b"transfer-encoding" in self.headers

    def release(self) -> None:
        """Drop the parser, whose hold on these callbacks is a cycle."""
        self._parser = None
        self.reusable = self.reusable and self._complete and not self._body

    def fault(self, what: str) -> str:
        return f"{what} (HTTP {self.status} with {excerpt(self._start)})"

    async def read_head(self, deadline: Deadline) -> None:
        received = 0
        while not self.status:
            received += await self._fill(deadline)
            if received > limits.HTTP_HEAD_BYTES and not self.status:
                raise ProtocolError(f"the reply's headers are over {limits.HTTP_HEAD_BYTES} bytes")

    async def read_some(self, deadline: Deadline) -> bytes:
        """The next piece of the body, or nothing at its end."""
        while not self._body and not self._complete:
            await self._fill(deadline)
        return bytes(self._take(len(self._body)))

    async def read_rest(self, limit: int, deadline: Deadline) -> bytes:
        while not self._complete:
            if len(self._body) + (self._unread or 0) > limit:
                raise ProtocolError(self.fault(f"the reply is over the limit of {limit} bytes"))
            await self._fill(deadline)
        return bytes(self._take(len(self._body)))

    async def read_exactly(self, size: int, deadline: Deadline) -> bytearray | Array:
        """The next `size` bytes, in writable memory of their own."""
        if self._unread is not None and len(self._body) < size <= len(self._body) + self._unread:
            return await self._read_direct(size, deadline)
        while len(self._body) < size:
            if self._complete or self._unread is not None:
                raise ProtocolError(
                    self.fault("the reply is shorter than the sizes that it states")
                )
            await self._fill(deadline)
        return self._take(size)

    async def expect_end(self, deadline: Deadline) -> None:
        if (self._body or not self._complete) and await self.read_some(deadline):
            raise ProtocolError(self.fault("the reply is longer than the sizes that it states"))

    async def _read_direct(self, size: int, deadline: Deadline) -> Array:
        """From the socket straight into the memory that a tensor will use."""
        assert self._unread is not None
        filled = len(self._body)
        memory = np.empty(min(size, filled + _FIRST_ALLOCATION), np.uint8)
        memory.data[:filled] = self._take(filled)
        while filled < size:
            if filled == len(memory):
                memory.resize(min(size, 2 * filled), refcheck=False)
            count = await self.socket.receive_into(memory.data[filled:], deadline)
            if not count:
                raise self._cut()
            filled += count
            self._unread -= count
        self._complete = self._unread == 0
        return memory

    async def _fill(self, deadline: Deadline) -> int:
        data = await self.socket.receive(deadline)
        if data:
            self._parse(data)
        elif self.status and not self.is_framed:
            self._complete = True
        else:
            raise self._cut()
        return len(data)

    def _parse(self, data: bytes) -> None:
        assert self._parser is not None
        handled = sys.exc_info()[1]
        try:
            self._parser.feed_data(data)
            is_valid = not self._is_second
        except httptools.HttpParserCallbackError as error:
            # No callback fails by itself: a signal's handler raised in one. Inside an `except`
            # block, Python has replaced that exception with the one being handled.
            cause = error.__context__
            raise (KeyboardInterrupt() if cause is None or cause is handled else cause) from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_valid = False
        if not is_valid:
            self.reusable = False
            raise ProtocolError(f"the reply is not valid HTTP/1.1: {excerpt(data)}")

    def _take(self, size: int) -> bytearray:
        taken = self._body[:size]
        del self._body[:size]
        return taken

    def _cut(self) -> TransportError:
        if not self.status:
            return TransportError("the server closed the connection without answering")
        return TransportError(self.fault("the connection closed in the middle of the reply"))

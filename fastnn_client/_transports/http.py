"""The HTTP transport: a pool of connections, each used by one request at a time."""

import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from types import TracebackType

from fastnn_client._codecs import events, http, http_queries
from fastnn_client._codecs.documents import tensor_from_json
from fastnn_client._codecs.statuses import http_error
from fastnn_client._codecs.tensors import Buffer, decode_placed, decode_tensor
from fastnn_client._rules.arguments import HeaderList, Headers, current_headers, without_secrets
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.http_response import Response
from fastnn_client._transports.sockets import Socket
from fastnn_client._transports.tls import ssl_context
from fastnn_client._values import limits
from fastnn_client._values.endpoint import Endpoint
from fastnn_client._values.errors import (
    ConnectError,
    FastNNError,
    ProtocolError,
    RequestTimeout,
    TransportError,
)
from fastnn_client._values.messages import Answer, Query, Reply, Request

Connect = Callable[[Endpoint, ssl.SSLContext | None, Deadline], Awaitable[Socket]]

_JOINED_BYTES = 2**17  # below this, a copy is cheaper than another packet
_IDLE_CONNECTIONS = 64


class HttpTransport:
    def __init__(self, endpoint: Endpoint, headers: Headers, connect: Connect) -> None:
        self.endpoint = endpoint
        self._headers = headers
        self._connect = connect
        self._context = ssl_context(endpoint.tls) if endpoint.tls else None
        self._idle: deque[Socket] = deque()
        self._busy: set[Socket] = set()
        self._closed = False

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        body = http.encode_request(request)
        path = http.model_path(request.spec.name, request.call.version) + "/infer"
        lines = f"Inference-Header-Content-Length: {len(body[0])}\r\n"
        with await self._send("POST", path, lines, body, deadline) as response:
            await response.read_head(deadline)
            await _raise_for_status(response, deadline)
            return await _read_reply(response, request, deadline)

    async def stream(self, request: Request, deadline: Deadline) -> "_Events":
        body = events.encode_request(request)
        path = http.model_path(request.spec.name, request.call.version) + "/generate_stream"
        exchange = await self._send("POST", path, "", [body], deadline)
        return _Events(exchange, events.EventDecoder(request))

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        verb, path, body = http_queries.encode_query(query)
        with await self._send(verb, path, "", [body], deadline) as response:
            await response.read_head(deadline)
            answer = await response.read_rest(limits.DOCUMENT_BYTES, deadline)
            if not http_queries.is_answer(query, response.status):
                raise _error_of(response, answer)
            return http_queries.decode_answer(query, response.status, answer)

    async def close(self) -> None:
        self._closed = True
        for socket in list(self._busy):
            socket.abort()
        while idle := self._take_idle():
            idle.close()

    def give_back(self, socket: Socket, reusable: bool) -> None:
        self._busy.discard(socket)
        if reusable and not self._closed and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(socket)
        else:
            socket.abort()  # closing alone would not do while a forked child holds a copy
            socket.close()

    async def _send(
        self, verb: str, path: str, lines: str, body: list[Buffer], deadline: Deadline
    ) -> "_Exchange":
        headers = current_headers(self._headers)
        size = sum(map(len, body))
        if not headers or "host" not in dict(headers):
            lines += f"Host: {self.endpoint.address}\r\n"
        for name, value in headers:
            lines += f"{name}: {value}\r\n"
        kind = "application/octet-stream" if len(body) > 1 else "application/json"
        head = (
            f"{verb} {self.endpoint.base_path}{path} HTTP/1.1\r\n{lines}"
            f"Content-Type: {kind}\r\nContent-Length: {size}\r\n\r\n"
        ).encode()
        parts = [b"".join([head, *body])] if size < _JOINED_BYTES else [head + body[0], *body[1:]]

        socket = self._take_idle() or await self._open(deadline)
        self._busy.add(socket)
        exchange = _Exchange(self, socket, headers, deadline)
        try:
            for part in parts:
                await socket.send(part, deadline)
        except (ConnectionError, ssl.SSLError):
            pass  # a server that refuses early may have said why: go on and read that
        except BaseException as error:
            exchange.release(error)
            raise
        return exchange

    def _take_idle(self) -> Socket | None:
        while True:
            try:
                socket = self._idle.pop()
            except IndexError:
                return None
            if socket.is_idle():
                return socket
            socket.close()

    async def _open(self, deadline: Deadline) -> Socket:
        step = deadline.within(CONNECT_SECONDS)
        try:
            return await self._connect(self.endpoint, self._context, step)
        except OSError as error:
            if isinstance(error, RequestTimeout) and step is deadline:
                raise
            raise ConnectError(f"cannot connect to {self.endpoint}: {error}") from None


class _Exchange:
    """One request's hold on a connection. Leaving it frees that, and translates any failure."""

    def __init__(
        self, transport: HttpTransport, socket: Socket, headers: HeaderList, deadline: Deadline
    ) -> None:
        self.response = Response(socket)
        self._transport, self._headers = transport, headers
        self._cancellation = deadline.cancellation
        if self._cancellation:
            self._cancellation.watch(socket.abort)

    def __enter__(self) -> Response:
        return self.response

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.release(error)

    def release(self, error: BaseException | None) -> None:
        response = self.response
        response.release()
        if self._cancellation:
            self._cancellation.unwatch(response.socket.abort)
            response.reusable &= not self._cancellation.cancelled
        self._transport.give_back(response.socket, response.reusable)
        if isinstance(error, FastNNError):
            error.args = (without_secrets(str(error), self._headers),)
        elif isinstance(error, OSError):
            where = self._transport.endpoint
            raise TransportError(f"the connection to {where} was lost: {error}") from None


class _Events:
    """The replies of one `generate_stream` call."""

    def __init__(self, exchange: _Exchange, decoder: events.EventDecoder) -> None:
        self._exchange = exchange
        self._decoder = decoder
        self._ready: deque[bytes] = deque()
        self._open = True

    async def read(self, deadline: Deadline) -> Reply | None:
        response = self._exchange.response
        try:
            if not response.status:
                await response.read_head(deadline)
                await self._check_head(response, deadline)
            while not self._ready and (piece := await response.read_some(deadline)):
                self._ready += self._decoder.feed(piece)
            if self._ready:
                return self._decoder.decode(self._ready.popleft())
            self._decoder.finish()
            if not response.is_framed:
                raise TransportError(
                    "the connection closed, and over HTTP/1.0 a whole stream looks like a cut one"
                )
        except BaseException as error:
            self.close(error)
            raise
        return None

    def close(self, error: BaseException | None = None) -> None:
        if self._open:
            self._open = False
            self._exchange.release(error)  # an unfinished body means a disconnect, which cancels

    async def _check_head(self, response: Response, deadline: Deadline) -> None:
        if b"text/event-stream" not in response.headers.get(b"content-type", b""):
            await _raise_for_status(response, deadline)
            await response.read_some(deadline)
            raise ProtocolError(response.fault("the reply is no stream of events"))
        if response.status != 200:
            body = await response.read_rest(limits.DOCUMENT_BYTES, deadline)
            raise _error_of(response, next(iter(self._decoder.feed(body)), body))


async def _raise_for_status(response: Response, deadline: Deadline) -> None:
    if response.status != 200:
        raise _error_of(response, await response.read_rest(limits.DOCUMENT_BYTES, deadline))


def _error_of(response: Response, body: bytes) -> FastNNError:
    return http_error(response.status, body, response.headers.get(b"retry-after"))


async def _read_reply(response: Response, request: Request, deadline: Deadline) -> Reply:
    stated = response.headers.get(b"inference-header-content-length", b"0").strip()
    if not stated.isdigit() or len(stated) > 10 or int(stated) > limits.MESSAGE_BYTES:
        raise ProtocolError(response.fault(f"the reply's header cannot be {stated[:40]!r} bytes"))
    if size := int(stated):
        raw = bytes(await response.read_exactly(size, deadline))
    else:
        raw = await response.read_rest(limits.MESSAGE_BYTES, deadline)
    try:
        model, version, entries, parameters = http.decode_header(raw)
    except ProtocolError as error:
        raise ProtocolError(f"HTTP {response.status}: {error}") from None

    outputs = []
    for layout, binary_size, data in entries:
        if layout.name in request.placed_outputs:
            outputs.append(decode_placed(layout, request.placed_outputs[layout.name].memory))
        elif binary_size is not None:
            memory = await response.read_exactly(binary_size, deadline)
            outputs.append(decode_tensor(layout, memory, owned=True))
        else:
            outputs.append(tensor_from_json(layout, [] if data is None else data))
    await response.expect_end(deadline)
    return Reply(model, version, tuple(outputs), parameters, request.call.binary)

"""The HTTP transport."""

import ssl
from collections import deque
from collections.abc import Mapping
from types import TracebackType

from fastnn_client._codecs import events, http
from fastnn_client._codecs.documents import tensor_from_json
from fastnn_client._codecs.statuses import http_error
from fastnn_client._codecs.tensors import Buffer, decode_placed, decode_tensor
from fastnn_client._errors import (
    FastNNError,
    ProtocolError,
    ServerError,
    TransportError,
    Unavailable,
)
from fastnn_client._protocol import limits
from fastnn_client._protocol.arguments import without_secrets
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.messages import Answer, Query, Reply, Request
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.http_pool import ConnectionPool, Lease
from fastnn_client._transports.http_response import Response
from fastnn_client._transports.sockets import Socket

_JOINED_BYTES = 2**17  # below this, a copy is cheaper than another packet


class HttpTransport:
    def __init__(self, endpoint: Endpoint, blocks: bool) -> None:
        self.endpoint = endpoint
        self.pool = ConnectionPool(endpoint, blocks)
        self._takes_binary: bool | None = None

    @property
    def connections_made(self) -> int:
        return self.pool.connections_made

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        if "sequence_id" in request.call.parameters:  # a new connection may lead to another server
            self.pool.keeps_idle_connections = True
        if not request.trusts_idle_connections:
            self.pool.discard_idle()
        # Only Triton has configs, and it always takes binary tensors.
        if request.spec.config_known or await self._has_binary_extension(request, deadline):
            body = http.encode_request(request)
            lines = f"Inference-Header-Content-Length: {len(body[0])}\r\n"
        else:
            request = request._replace(call=request.call._replace(binary=False))
            body, lines = [http.encode_plain_json(request)], ""
        path = http.model_path(request.spec.name, request.call.version) + "/infer"
        with await self._send("POST", path, request.headers, lines, body, deadline) as response:
            await response.read_head(deadline)
            await _raise_for_status(response, deadline)
            return await _read_reply(response, request, deadline)

    async def stream(self, request: Request, deadline: Deadline) -> "_Events":
        if not request.trusts_idle_connections:
            self.pool.discard_idle()
        body = events.encode_request(request)
        path = http.model_path(request.spec.name, request.call.version) + "/generate_stream"
        exchange = await self._send("POST", path, request.headers, "", [body], deadline)
        return _Events(exchange, events.EventDecoder(request))

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        return await self._ask(query, deadline, is_urgent=True)

    async def close(self) -> None:
        self.pool.close()

    async def _ask(self, query: Query, deadline: Deadline, *, is_urgent: bool) -> Answer:
        verb, path, body = http.encode_query(query)
        sending = self._send(verb, path, query.headers, "", [body], deadline, is_urgent=is_urgent)
        with await sending as response:
            await response.read_head(deadline)
            answer = await response.read_rest(limits.DOCUMENT_BYTES, deadline)
            if not http.is_answer(query, response.status):
                raise _error_of(response, answer)
            return http.decode_answer(query, response.status, answer)

    async def _has_binary_extension(self, request: Request, deadline: Deadline) -> bool:
        if self._takes_binary is None:
            try:
                query = Query("ServerMetadata", headers=request.headers)
                server = await self._ask(query, deadline, is_urgent=False)
                self._takes_binary = http.takes_binary(server.plain)
            except Unavailable:
                raise
            except (ServerError, ProtocolError):  # a Triton that restricts this too
                self._takes_binary = True
        return self._takes_binary

    async def _send(
        self,
        verb: str,
        path: str,
        headers: Mapping[str, str],
        lines: str,
        body: list[Buffer],
        deadline: Deadline,
        *,
        is_urgent: bool = False,
    ) -> "_Exchange":
        size = sum(map(len, body))
        if "host" not in headers:
            lines += f"Host: {self.endpoint.address}\r\n"
        for name, value in headers.items():
            lines += f"{name}: {value}\r\n"
        kind = "application/octet-stream" if len(body) > 1 else "application/json"
        head = (
            f"{verb} {self.endpoint.base_path}{path} HTTP/1.1\r\n{lines}"
            f"Content-Type: {kind}\r\nContent-Length: {size}\r\n\r\n"
        ).encode()
        parts = [b"".join([head, *body])] if size < _JOINED_BYTES else [head + body[0], *body[1:]]

        lease, exchange = Lease(is_urgent), None
        try:
            socket = await self.pool.acquire(lease, deadline)
            exchange = _Exchange(self, lease, socket, headers, deadline)
            for part in parts:
                await socket.send(part, deadline)
        except BaseException as error:
            if exchange is None:
                self.pool.release(lease, reusable=False)
                raise
            # A server that refuses early may have said why: go on and read that.
            if not isinstance(error, ConnectionError | ssl.SSLError):
                exchange.release(error)
                raise
        return exchange


class _Exchange:
    """One request's hold on a connection. Leaving it frees that, and translates any failure."""

    def __init__(
        self,
        transport: HttpTransport,
        lease: Lease,
        socket: Socket,
        headers: Mapping[str, str],
        deadline: Deadline,
    ) -> None:
        self.response = Response(socket)
        self._transport, self._lease, self._headers = transport, lease, headers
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
        self._transport.pool.release(self._lease, response.reusable)
        if isinstance(error, TransportError | OSError) and not response.status:
            self._transport.pool.discard_idle()  # what silenced this one may have taken them all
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

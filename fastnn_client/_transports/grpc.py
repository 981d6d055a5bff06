"""The gRPC transport."""

from collections.abc import Mapping

from fastnn_client._codecs import grpc as codec
from fastnn_client._codecs.statuses import grpc_error
from fastnn_client._errors import FastNNError, RequestTimeout, ServerError, TransportError
from fastnn_client._protocol.arguments import without_secrets
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.messages import Answer, Query, Reply, Request
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.grpc_calls import GRACE_SECONDS, CallFailed
from fastnn_client._transports.grpc_channels import Channel, Messages
from fastnn_client._transports.grpc_connections import Body

# The grace of a stream whose end is likely to be near.
_GRACE_AFTER_ERROR = 0.3
_GRACE_AFTER_FINAL = 2.0


class GrpcTransport:
    def __init__(self, endpoint: Endpoint, blocks: bool) -> None:
        self._server = str(endpoint)
        self._channel = Channel(endpoint, blocks)
        self._service = self._channel.service

    @property
    def connections_made(self) -> int:
        return self._channel.connects.value

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        message = await self._call("ModelInfer", self._encode(request), request.headers, deadline)
        return codec.decode_reply(message, request.placed_outputs)

    async def stream(self, request: Request, deadline: Deadline) -> "_Responses":
        body = self._encode(request.with_parameters({"triton_enable_empty_final_response": True}))
        path, headers = self._service + "ModelStreamInfer", request.headers
        messages = self._channel.open(path, body, tuple(headers.items()), deadline)
        return _Responses(messages, self._server, headers)

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        message = await self._call(
            query.method, [codec.encode_query(query)], query.headers, deadline
        )
        return codec.decode_answer(query, message)

    async def close(self) -> None:
        self._channel.close()

    def _encode(self, request: Request) -> Body:
        if "sequence_id" in request.call.parameters:  # a new connection may lead to another server
            self._channel.keeps_idle_connection = True
        return codec.encode_request(request)

    async def _call(
        self, method: str, body: Body, headers: Mapping[str, str], deadline: Deadline
    ) -> bytes:
        try:
            return await self._channel.call(
                self._service + method, body, tuple(headers.items()), deadline
            )
        except (CallFailed, TransportError) as error:
            raise _translated(error, self._server, headers, deadline) from None


class _Responses:
    """The replies of one call. The final flag or the call's own end finishes them."""

    def __init__(self, messages: Messages, server: str, headers: Mapping[str, str]) -> None:
        self._messages, self._server, self._headers = messages, server, headers
        self._saw_final = False
        self._grace = GRACE_SECONDS

    async def read(self, deadline: Deadline) -> Reply | None:
        if self._saw_final:
            return None
        try:
            message = await self._messages.read(deadline)
        except (CallFailed, TransportError) as error:
            raise _translated(error, self._server, self._headers, deadline) from None
        if message is None:
            return None
        try:
            reply = codec.decode_stream_reply(message)
        except ServerError as error:
            error.args = (without_secrets(str(error), self._headers),)
            self._grace = _GRACE_AFTER_ERROR
            raise
        self._saw_final = bool(reply.parameters.get("triton_final_response"))
        return reply

    def close(self) -> None:
        self._messages.close(_GRACE_AFTER_FINAL if self._saw_final else self._grace)


def _translated(
    error: CallFailed | TransportError, server: str, headers: Mapping[str, str], deadline: Deadline
) -> FastNNError:
    if isinstance(error, RequestTimeout):
        return error
    if isinstance(error, TransportError):
        return TransportError(f"the connection to {server} was lost: {error}")
    code, details = error.code, without_secrets(error.details, headers)
    if code == "DEADLINE_EXCEEDED" or (code == "CANCELLED" and deadline.is_near()):
        return deadline.missed()
    return grpc_error(code, details, server, error.metadata)

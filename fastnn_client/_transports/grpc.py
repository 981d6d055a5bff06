"""The gRPC transport."""

import contextlib

import grpc

from fastnn_client._codecs import grpc as codec
from fastnn_client._codecs import grpc_queries
from fastnn_client._codecs.statuses import grpc_error
from fastnn_client._rules.arguments import HeaderList, Headers, current_headers, without_secrets
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.grpc_channels import Body, Channel, Messages
from fastnn_client._values.endpoint import Endpoint
from fastnn_client._values.errors import FastNNError
from fastnn_client._values.messages import Answer, Query, Reply, Request

_SECONDS_FROM_FINAL_TO_END = 0.5


class GrpcTransport:
    def __init__(self, endpoint: Endpoint, headers: Headers, channel: Channel) -> None:
        self._server = str(endpoint)
        self._service = f"{endpoint.base_path}/inference.GRPCInferenceService/"
        self._headers = headers
        self._channel = channel

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        message = await self._call("ModelInfer", codec.encode_request(request), deadline)
        return codec.decode_reply(message, request.placed_outputs)

    async def stream(self, request: Request, deadline: Deadline) -> "_Responses":
        parameters = {**request.parameters, "triton_enable_empty_final_response": True}
        body = codec.encode_request(request._replace(parameters=parameters))
        headers = current_headers(self._headers)
        messages = self._channel.open(self._service + "ModelStreamInfer", body, headers, deadline)
        return _Responses(messages, self._server, headers)

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        message = await self._call(query.method, [grpc_queries.encode_query(query)], deadline)
        return grpc_queries.decode_answer(query, message)

    async def close(self) -> None:
        await self._channel.close()

    async def _call(self, method: str, body: Body, deadline: Deadline) -> bytes:
        headers = current_headers(self._headers)
        try:
            return await self._channel.call(self._service + method, body, headers, deadline)
        except grpc.RpcError as error:
            raise _translated(error, self._server, headers, deadline) from None


class _Responses:
    """The replies of one call. The final flag or the call's own end finishes them."""

    def __init__(self, messages: Messages, server: str, headers: HeaderList) -> None:
        self._messages, self._server, self._headers = messages, server, headers
        self._saw_final = False

    async def read(self, deadline: Deadline) -> Reply | None:
        if self._saw_final:
            # Let the call end by itself, or the server would count it as cancelled.
            with contextlib.suppress(grpc.RpcError, FastNNError):
                await self._messages.read(deadline.within(_SECONDS_FROM_FINAL_TO_END))
            return None
        try:
            message = await self._messages.read(deadline)
        except grpc.RpcError as error:
            raise _translated(error, self._server, self._headers, deadline) from None
        if message is None:
            return None
        reply = codec.decode_stream_reply(message)
        self._saw_final = bool(reply.parameters.get("triton_final_response"))
        return reply

    def close(self) -> None:
        self._messages.close()


def _translated(
    error: grpc.RpcError, server: str, headers: HeaderList, deadline: Deadline
) -> FastNNError:
    code, details = error.code().name, without_secrets(error.details() or "", headers)
    if code == "DEADLINE_EXCEEDED" or (code == "CANCELLED" and deadline.is_near()):
        return deadline.missed()
    return grpc_error(code, details, server)

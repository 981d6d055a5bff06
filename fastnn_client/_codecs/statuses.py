"""Statuses of both protocols as the same errors."""

import re

from fastnn_client._codecs.documents import excerpt, read_json
from fastnn_client._values.errors import (
    AccessDenied,
    ConnectError,
    FastNNError,
    InvalidRequest,
    ModelNotFound,
    ProtocolError,
    RequestTimeout,
    ServerError,
    TransportError,
    Unavailable,
)

_HTTP: dict[int, type[FastNNError]] = {
    **dict.fromkeys((400, 405, 413, 422, 501), InvalidRequest),
    **dict.fromkeys((401, 403, 407), AccessDenied),
    404: ModelNotFound,
    # 502 and 504 are a proxy's words for a server that is away.
    **dict.fromkeys((429, 502, 503, 504), Unavailable),
}
_GRPC: dict[str, type[FastNNError]] = {
    **dict.fromkeys(("INVALID_ARGUMENT", "UNIMPLEMENTED", "ALREADY_EXISTS"), InvalidRequest),
    **dict.fromkeys(("UNAUTHENTICATED", "PERMISSION_DENIED"), AccessDenied),
    "NOT_FOUND": ModelNotFound,
    "UNAVAILABLE": Unavailable,
    "DEADLINE_EXCEEDED": RequestTimeout,
    "CANCELLED": TransportError,
}

# gRPC has one code for a busy server, a restricted API and a broken connection.
_NOT_CONNECTED = re.compile(
    r"failed to connect|DNS resolution|errors resolving|name resolution|empty address list"
    r"|no connection established|connections to all backends",
    re.IGNORECASE,
)
_CONNECTION_LOST = re.compile(
    r"socket closed|connection reset|broken pipe|goaway|recvmsg|sendmsg|stream removed|rst_stream"
    r"|end of tcp|transport closed|endpoint closing|cancelling all calls|ping timeout"
    r"|connection timed out|closed on fork|\bEOF\b",
    re.IGNORECASE,
)
_UNKNOWN_MODEL = re.compile(r"Request for unknown model: .*(is not found|no available versions)")


def http_error(status: int, body: bytes) -> FastNNError:
    try:
        message = read_json(body)["error"]
    except (ProtocolError, TypeError, KeyError):
        message = None
    if isinstance(message, str):
        return _refined(_HTTP.get(status, ServerError), printable(message))
    # Not Triton's words, so a 404 says nothing about the model.
    kind = ProtocolError if status < 400 or status == 404 else _HTTP.get(status, ServerError)
    hint = "; is this Triton's address and base path?" if kind is ProtocolError else ""
    return kind(f"HTTP {status} with {excerpt(body)}{hint}")


def grpc_error(code: str, details: str, server: str) -> FastNNError:
    kind = _GRPC.get(code, ServerError)
    if code == "UNAVAILABLE" and _NOT_CONNECTED.search(details):
        return ConnectError(f"cannot connect to {server}: {details.rpartition('last error: ')[2]}")
    if kind is TransportError or (
        (code == "UNAVAILABLE" and _CONNECTION_LOST.search(details))
        or (code in ("UNKNOWN", "INTERNAL") and re.match(r"Stream removed|Received RST", details))
    ):
        return TransportError(f"the connection to {server} was lost: {details or code}")
    if code == "RESOURCE_EXHAUSTED" and "Received message larger" in details:
        return ProtocolError(details)
    return _refined(kind, details or code)


def stream_error(message: str) -> FastNNError:
    """An error inside a stream, which has no code."""
    return ServerError(printable(message))


def printable(message: str) -> str:
    return message.encode("utf-8", "replace").decode()


def _refined(kind: type[FastNNError], message: str) -> FastNNError:
    if kind is Unavailable and "is restricted" in message:
        return AccessDenied(message)
    if kind in (InvalidRequest, Unavailable) and _UNKNOWN_MODEL.match(message):
        return ModelNotFound(message)
    return kind(message)

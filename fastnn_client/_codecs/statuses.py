"""Statuses of both protocols as the same errors."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from fastnn_client._codecs.documents import excerpt, read_json
from fastnn_client._errors import (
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
from fastnn_client._protocol.messages import NOTHING

_GATEWAY_FAILURES = (502, 504, 524)  # a proxy lost the server, or tired of waiting for it
_HTTP: dict[int, type[FastNNError]] = {
    **dict.fromkeys((400, 405, 413, 422, 501), InvalidRequest),
    **dict.fromkeys((401, 403, 407), AccessDenied),
    404: ModelNotFound,
    **dict.fromkeys((429, 503, *_GATEWAY_FAILURES), Unavailable),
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
# The same failures in gRPC's words, and in Envoy's, which also go with a 503.
_PROXY_GAVE_UP = re.compile(
    r"status:? 5(02|04|24)|bad gateway|gateway time-?out|(upstream request|stream) timeout"
    r"|reset reason: (?!(local |remote )?connection (failure|timeout)|overflow)",
    re.IGNORECASE,
)
_BUSY = re.compile(r"maximum queue size|Request timeout expired|status:? 429")
_UNKNOWN_MODEL = re.compile(
    r"Request for unknown model: .*(is not found|no available versions)"
    r"|Model .* not found|Model with name .* does not exist"  # MLServer's words, and KServe's
)


def http_error(status: int, body: bytes, retry_after: bytes | None = None) -> FastNNError:
    try:
        message = read_json(body)["error"]
    except (ProtocolError, TypeError, KeyError):
        message = None
    if isinstance(message, str):
        error = _refined(_HTTP.get(status, ServerError), printable(message))
    else:
        # Not Triton's words, so a 404 says nothing about the model.
        kind = ProtocolError if status < 400 or status == 404 else _HTTP.get(status, ServerError)
        hint = "; is this Triton's address and base path?" if kind is ProtocolError else ""
        error = kind(f"HTTP {status} with {excerpt(body)}{hint}")
    if isinstance(error, Unavailable):
        error.may_have_run = status in _GATEWAY_FAILURES or bool(_PROXY_GAVE_UP.search(str(error)))
        error._is_busy = status == 429 or bool(_BUSY.search(str(error)))
        error.retry_after = _seconds((retry_after or b"").decode("latin-1"))
    return error


def grpc_error(
    code: str, details: str, server: str, trailers: Mapping[str, str | bytes] = NOTHING
) -> FastNNError:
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
    pushback = _seconds(str(trailers.get("grpc-retry-pushback-ms", "")))
    wait = pushback / 1000 if pushback else _seconds(str(trailers.get("retry-after", "")))
    if code == "RESOURCE_EXHAUSTED" and wait is not None:
        kind = Unavailable  # a gateway's rate limit
    error = _refined(kind, details or code)
    if isinstance(error, Unavailable):
        error.may_have_run, error.retry_after = bool(_PROXY_GAVE_UP.search(details)), wait
        error._is_busy = code == "RESOURCE_EXHAUSTED" or bool(_BUSY.search(details))
    return error


def stream_error(message: str) -> FastNNError:
    """An error inside a stream, which has no code."""
    return _refined(ServerError, printable(message))


def printable(message: str) -> str:
    return message.encode("utf-8", "replace").decode()


def _refined(kind: type[FastNNError], message: str) -> FastNNError:
    if message.startswith("Unexpected <class 'mlserver.errors.ModelNotFound'>"):
        return ModelNotFound(message.partition(": ")[2])
    if kind is Unavailable and "is restricted" in message:
        return AccessDenied(message)
    if kind in (InvalidRequest, Unavailable) and _UNKNOWN_MODEL.match(message):
        return ModelNotFound(message)
    if "must specify a non-zero or non-empty correlation ID" in message:
        return kind(f"{message}; use client.sequence()")  # an ensemble with a stateful step
    if "'NoneType' object has no attribute 'lora_name'" in message:
        return kind(f"{message}. vLLM refused an option's name or value: its log says which")
    return kind(message)


def _seconds(retry_after: str) -> float | None:
    """The wait that a `Retry-After` asks for, as a number or a date. Anything else is ignored."""
    if re.fullmatch(r"\s*[0-9]{1,9}(\.[0-9]+)?\s*", retry_after):
        return float(retry_after)
    try:
        date = parsedate_tz(retry_after)
        return None if date is None else max(mktime_tz(date) - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None

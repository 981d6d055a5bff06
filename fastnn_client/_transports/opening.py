"""Making the transport for an endpoint, and finding out what a port speaks."""

import contextlib
import re
import ssl
from dataclasses import replace

from fastnn_client._errors import ConnectError, RequestTimeout
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.outputs import Renderer
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.interface import Transport
from fastnn_client._transports.sockets import AsyncSocket, BlockingSocket, ssl_context
from fastnn_client._transports.waiting import IOMode

_HTTP2_SETTINGS = b"\x04"  # the frame type, at offset 3, with which a gRPC port greets
_SECONDS_TO_DIAGNOSE = 1.0
_GREETING_BYTES = 8192
_USE_TLS = "the port asks for TLS: use https:// or grpcs://"
_PLAINLY_SERVED = re.compile(rb"HTTP/\S+ (2|401|404|429|50)|...\x04", re.DOTALL)
_ASKS_FOR_TLS = re.compile(
    rb"HTTP/\S+ (3\d\d.*\nlocation: *https:|4\d\d.*\b(https|tls|ssl)\b(?!:))",
    re.DOTALL | re.IGNORECASE,
)


def open_transport(endpoint: Endpoint, io: IOMode) -> Transport:
    """Each protocol's libraries load only when it is first used."""
    if endpoint.protocol == "grpc":
        from fastnn_client._transports.grpc import GrpcTransport

        return GrpcTransport(endpoint, io.blocks)
    from fastnn_client._transports.http import HttpTransport

    return HttpTransport(endpoint, io.blocks)


def response_renderer(endpoint: Endpoint) -> Renderer:
    """What shows a reply in the type that tritonclient has for the protocol."""
    if endpoint.protocol == "grpc":
        from fastnn_client._codecs import grpc

        return grpc.render_response
    from fastnn_client._codecs import http

    return http.render_response


async def find_protocol(endpoint: Endpoint, io: IOMode, deadline: Deadline) -> str:
    """What the port speaks. Raises if it asks for TLS, before any header has gone in clear."""
    step = deadline.within(CONNECT_SECONDS)
    try:
        greeting = await _greet(endpoint, io, step)
    except OSError as error:
        if isinstance(error, RequestTimeout) and step is deadline:
            raise
        raise ConnectError(f"cannot connect to {endpoint}: {error}") from None
    if endpoint.tls is None and await _needs_tls(endpoint, greeting, io, step):
        raise ConnectError(f"cannot connect to {endpoint}: {_USE_TLS}")
    if endpoint.protocol == "grpc" or (endpoint.protocol and greeting):
        return endpoint.protocol  # where that is wrong, the first call says so
    if greeting.startswith(b"HTTP/"):
        return "http"
    # Over TLS, a gRPC port hangs up on a client that did not announce HTTP/2.
    if greeting[3:4] == _HTTP2_SETTINGS or (endpoint.tls and not greeting):
        return "grpc"
    raise ConnectError(f"{endpoint} answers neither HTTP nor gRPC")


async def diagnose(endpoint: Endpoint, io: IOMode) -> str | None:
    """What to change, if the port speaks something other than `endpoint` says."""
    plain = replace(endpoint, tls=None)
    try:
        greeting = await _greet(plain, io, Deadline(_SECONDS_TO_DIAGNOSE))
    except ConnectionRefusedError:
        return "nothing listens there. Check the port, and that the server is running"
    except OSError:
        return None
    if await _needs_tls(plain, greeting, io, Deadline(_SECONDS_TO_DIAGNOSE)):
        return None if endpoint.tls else _USE_TLS
    is_http = greeting.startswith(b"HTTP/")
    speaks = "http" if is_http else "grpc" if greeting[3:4] == _HTTP2_SETTINGS else None
    if speaks is None or (endpoint.tls is None and speaks == endpoint.protocol):
        return None
    name = {"http": "HTTP", "grpc": "gRPC"}[speaks] + (" without TLS" if endpoint.tls else "")
    return (
        f"the port speaks {name}: use {replace(plain, protocol=speaks)} or client_type={speaks!r}"
    )


async def _needs_tls(endpoint: Endpoint, greeting: bytes, io: IOMode, deadline: Deadline) -> bool:
    """Whether the port said so, or turned plain HTTP away and takes a handshake."""
    if _PLAINLY_SERVED.match(greeting):
        return False
    if _ASKS_FOR_TLS.match(greeting):
        return True
    kind = BlockingSocket if io.blocks else AsyncSocket
    try:
        (await kind.connect(endpoint, ssl.create_default_context(), deadline)).close()
    except OSError as error:
        is_alert = isinstance(error, ssl.SSLError) and "ALERT" in str(error)
        return is_alert or isinstance(error, ssl.SSLCertVerificationError)
    return True


async def _greet(endpoint: Endpoint, io: IOMode, deadline: Deadline) -> bytes:
    """The first bytes that come back for an HTTP/1.1 request, sent without the user's headers."""
    context = ssl_context(endpoint.tls) if endpoint.tls else None
    kind = BlockingSocket if io.blocks else AsyncSocket
    socket = await kind.connect(endpoint, context, deadline)
    request = (
        f"GET {endpoint.base_path}/v2/health/live HTTP/1.1\r\nHost: {endpoint.address}\r\n"
        "Connection: close\r\n\r\n"
    )
    greeting = b""
    try:
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            await socket.send(request.encode(), deadline)
            greeting = await socket.receive(deadline)
        if greeting.startswith(b"HTTP/") and not _PLAINLY_SERVED.match(greeting):
            rest = deadline.within(_SECONDS_TO_DIAGNOSE)  # a refusal's reason may come later
            with contextlib.suppress(OSError):
                while len(greeting) < _GREETING_BYTES and (more := await socket.receive(rest)):
                    greeting += more
        return greeting
    finally:
        socket.close()

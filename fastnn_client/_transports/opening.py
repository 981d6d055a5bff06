"""Making the transport for an endpoint, and finding out what a port speaks."""

import ssl
from dataclasses import replace

from fastnn_client._errors import ConnectError, RequestTimeout
from fastnn_client._protocol.arguments import Headers
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.outputs import Renderer
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.interface import Transport
from fastnn_client._transports.sockets import AsyncSocket, BlockingSocket
from fastnn_client._transports.tls import ssl_context
from fastnn_client._transports.waiting import IOMode

_HTTP2_SETTINGS = b"\x04"  # the frame type, at offset 3, with which a gRPC port greets
_SECONDS_TO_DIAGNOSE = 1.0


def open_transport(endpoint: Endpoint, headers: Headers, io: IOMode) -> Transport:
    """Each protocol's libraries load only when it is first used."""
    if endpoint.protocol == "grpc":
        from fastnn_client._transports.grpc import GrpcTransport
        from fastnn_client._transports.grpc_channels import AsyncChannel, BlockingChannel

        channel = BlockingChannel if io.blocks else AsyncChannel
        return GrpcTransport(endpoint, headers, channel(endpoint))
    from fastnn_client._transports.http import HttpTransport

    return HttpTransport(endpoint, headers, io.blocks)


def response_renderer(endpoint: Endpoint) -> Renderer:
    """What shows a reply in the type that tritonclient has for the protocol."""
    if endpoint.protocol == "grpc":
        from fastnn_client._codecs import grpc

        return grpc.render_response
    from fastnn_client._codecs import http

    return http.render_response


async def find_protocol(endpoint: Endpoint, io: IOMode, deadline: Deadline) -> str:
    step = deadline.within(CONNECT_SECONDS)
    try:
        greeting = await _greet(endpoint, io, step)
    except OSError as error:
        if isinstance(error, RequestTimeout) and step is deadline:
            raise
        raise ConnectError(f"cannot connect to {endpoint}: {error}") from None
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
    # A proxy's TLS port explains itself in plain HTTP, with status 400.
    is_http = greeting.startswith(b"HTTP/") and greeting[9:12] != b"400"
    speaks = "http" if is_http else "grpc" if greeting[3:4] == _HTTP2_SETTINGS else None
    if speaks is None:
        return None if endpoint.tls else "the port may need TLS: try https:// or grpcs://"
    if endpoint.tls is None and speaks == endpoint.protocol:
        return None
    name = {"http": "HTTP", "grpc": "gRPC"}[speaks] + (" without TLS" if endpoint.tls else "")
    return (
        f"the port speaks {name}: use {replace(plain, protocol=speaks)} or client_type={speaks!r}"
    )


async def _greet(endpoint: Endpoint, io: IOMode, deadline: Deadline) -> bytes:
    """The first bytes that come back for an HTTP/1.1 request, sent without the user's headers."""
    context = ssl_context(endpoint.tls) if endpoint.tls else None
    kind = BlockingSocket if io.blocks else AsyncSocket
    socket = await kind.connect(endpoint, context, deadline)
    request = (
        f"GET {endpoint.base_path}/v2/health/live HTTP/1.1\r\nHost: {endpoint.address}\r\n\r\n"
    )
    try:
        await socket.send(request.encode(), deadline)
        return await socket.receive(deadline)
    except (ConnectionError, ssl.SSLError):
        return b""
    finally:
        socket.close()

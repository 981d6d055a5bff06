"""NVIDIA's own client for an endpoint, which FastNN exposes as `triton_client`."""

import ssl
from types import ModuleType
from typing import Any

from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.limits import MESSAGE_BYTES
from fastnn_client._transports.sockets import ssl_context


def make_triton_client(package: ModuleType, endpoint: Endpoint) -> Any:
    tls = endpoint.tls
    url = endpoint.address + (endpoint.base_path if endpoint.protocol == "http" else "")
    if tls is None:
        return package.InferenceServerClient(url)
    options: dict[str, Any]
    if endpoint.protocol == "grpc":
        options = {
            "root_certificates": tls.ca,
            "private_key": tls.key or tls.cert,
            "certificate_chain": tls.cert,
        }
        if tls.server_name:
            # These replace tritonclient's own options, which lift gRPC's limit of 4 MiB.
            options["channel_args"] = [
                ("grpc.ssl_target_name_override", tls.server_name),
                ("grpc.max_send_message_length", MESSAGE_BYTES),
                ("grpc.max_receive_message_length", MESSAGE_BYTES),
            ]
    elif package.__name__.endswith(".aio"):
        options = {"ssl_context": _expecting(ssl_context(tls), tls.server_name)}
    else:
        import gevent.ssl

        context = gevent.ssl.create_default_context(cafile=tls.ca)
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key)
        options = {"ssl_context_factory": lambda **_: context}
        if tls.server_name:
            options["ssl_options"] = {"server_hostname": tls.server_name}
    return package.InferenceServerClient(url, ssl=True, **options)


def _expecting(context: ssl.SSLContext, server_name: str | None) -> ssl.SSLContext:
    """tritonclient gives aiohttp a context but no name, so the context has to carry it."""
    wrap_bio = context.wrap_bio

    def wrap_for_name(*arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = server_name
        return wrap_bio(*arguments, **options)

    if server_name:
        context.wrap_bio = wrap_for_name  # type: ignore[method-assign]
    return context

"""NVIDIA's own client for an endpoint, which FastNN exposes as `triton_client`."""

from types import ModuleType
from typing import Any

from fastnn_client._transports.tls import ssl_context
from fastnn_client._values.endpoint import Endpoint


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
    elif package.__name__.endswith(".aio"):
        options = {"ssl_context": ssl_context(tls)}
    else:
        import gevent.ssl

        context = gevent.ssl.create_default_context(cafile=tls.ca)
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key)
        options = {"ssl_context_factory": lambda **_: context}
    return package.InferenceServerClient(url, ssl=True, **options)

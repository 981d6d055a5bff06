"""Where a server is, and how to talk to it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from fastnn_client._errors import InputError

_SCHEMES = {
    "http": ("http", False, 80),
    "https": ("http", True, 443),
    "grpc": ("grpc", False, 8001),
    "grpcs": ("grpc", True, 443),
}


@dataclass(frozen=True)
class TLS:
    """How to secure a connection. The server's certificate is always verified.

    Attributes:
        ca: A PEM file of the authorities to trust, in place of the usual ones.
        cert: A PEM file with the client's certificate, for a server that asks for one.
        key: A PEM file with that certificate's key, unless `cert` holds it too.
        server_name: The name to expect in the server's certificate, if not the URL's host.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if self.key is not None and self.cert is None:
            raise InputError("TLS has a key but no cert: give both")


@dataclass(frozen=True)
class Endpoint:
    """One server. `protocol` is `None` until the port has been asked."""

    host: str
    port: int
    protocol: str | None = None
    tls: TLS | None = None
    base_path: str = ""

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        scheme = f"{self.protocol}{'s' if self.tls else ''}://" if self.protocol else ""
        return f"{scheme}{self.address}{self.base_path}"


def parse_endpoint(url: str, client_type: str | None, tls: TLS | bool | None) -> Endpoint:
    """Read `host:port` or a URL, and check it against the other two arguments."""
    if client_type not in (None, "http", "grpc"):
        raise InputError(f"client_type must be 'http' or 'grpc', not {client_type!r}")
    if not isinstance(tls, TLS | bool | None):
        raise InputError(f"tls must be True or a fastnn_client.TLS, not {type(tls).__name__}")
    if not isinstance(url, str):
        raise InputError(f"a url must be a string, not {type(url).__name__}")
    if re.search(r"[@?#]", url):  # not echoed: this is where secrets sit in a URL
        raise InputError("a url cannot hold credentials or a query: pass those as headers")
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError as error:
        raise InputError(f"{url!r} is not host:port or a URL: {error}") from None
    if not host or port == 0 or re.search(r"[\x00-\x20\x7f]", url):
        raise InputError(f"{url!r} is not host:port or a URL")

    protocol, secure, usual_port = client_type, bool(tls), 8001 if client_type == "grpc" else 8000
    if parts.scheme:
        if parts.scheme not in _SCHEMES:
            raise InputError(f"the scheme of {url!r} must be one of {', '.join(_SCHEMES)}")
        protocol, secure, usual_port = _SCHEMES[parts.scheme]
        if client_type not in (None, protocol):
            raise InputError(f"client_type={client_type!r} contradicts {url!r}: leave it out")
        if tls is not None and bool(tls) != secure:
            fix = f"write {protocol}{'s' if tls else ''}:// or leave tls out"
            raise InputError(f"tls contradicts the scheme of {url!r}: {fix}")
    settings = tls if isinstance(tls, TLS) else TLS() if secure else None
    path = quote(parts.path.rstrip("/"), safe="/%:")
    return Endpoint(host, port or usual_port, protocol, settings, path)

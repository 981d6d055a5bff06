"""TLS settings as each protocol's library takes them."""

import ssl
from pathlib import Path

from fastnn_client._errors import InputError
from fastnn_client._protocol.endpoint import TLS


def ssl_context(tls: TLS) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert is not None:
            # An empty password turns OpenSSL's prompt for an encrypted key into an error.
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise InputError(f"cannot load the PEM files of {tls}: {error}") from None
    return context


def pem_files(tls: TLS) -> list[bytes | None]:
    """The authorities, the key and the certificate."""
    ssl_context(tls)  # gRPC would only log a bad file
    paths = (tls.ca, tls.key or tls.cert, tls.cert)
    return [None if path is None else Path(path).read_bytes() for path in paths]

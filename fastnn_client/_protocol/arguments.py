"""Checks on the arguments that end up in a message as text."""

import re
from collections.abc import Awaitable, Callable, Mapping
from numbers import Integral
from typing import Any

from fastnn_client._errors import InputError

Headers = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]] | None

_SHORTEST_SECRET = 8  # shorter values, such as a tenant's name, may be words of the message
_HEADER_NAME = re.compile(r"[0-9a-z_.-]+")
_HEADER_VALUE = re.compile(r"[ -~]*")
_OUR_HEADERS = re.compile(
    # triton_grpc_error changes how streams fail, and can crash the server.
    r"content-(length|type|encoding)|transfer-encoding|accept-encoding|connection|te|expect"
    r"|inference-header-content-length|triton_grpc_error|grpc-.*|.*-bin"
)


class HeaderValues(dict[str, str]):
    """Headers by their names in lower case. Printing them shows no value."""

    def __repr__(self) -> str:
        return repr(dict.fromkeys(self, "***"))


def check_model_name(name: Any) -> str:
    unsafe = r"[/\\\x00-\x1f\x7f\ud800-\udfff]|^\.*$"
    if not isinstance(name, str) or re.search(unsafe, name):
        raise InputError(f"{name!r} cannot be a model's name: that is its folder's name in Triton")
    return name


def check_model_version(version: str | int | None) -> str:
    text = "" if version is None else str(version)
    # Triton numbers its versions; other servers of the protocol also name them.
    if not re.fullmatch(
        r"[0-9]{0,18}|[A-Za-z][\w.+-]{0,127}|[0-9]+(\.[\w+-]+){2,8}", text, re.ASCII
    ):
        raise InputError(
            f"model_version must be a whole number, or a name such as v1.2.0, not {version!r}"
        )
    return text


def check_count(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}")
    return int(count)


def check_headers(mapping: Any) -> HeaderValues:
    """No error here shows a value, as it may be a secret."""
    if not isinstance(mapping, Mapping):
        raise InputError("headers must be a mapping, or a function that returns one")
    for name, value in mapping.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name.lower()):
            raise InputError("a header's name may hold only letters, digits, '-', '_' and '.'")
        if _OUR_HEADERS.fullmatch(name.lower()):
            raise InputError(f"the header {name!r} is the client's own, and cannot be set")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise InputError(f"the header {name!r} must be a str of printable ASCII on one line")
    return HeaderValues({name.lower(): value for name, value in mapping.items()})


def check_header_source(headers: Any) -> Headers:
    """A function is checked each time that it has been called."""
    return headers if headers is None or callable(headers) else check_headers(headers) or None


def without_secrets(message: str, headers: Mapping[str, str]) -> str:
    """`message` with no header value left in it: some proxies quote the request in an error."""
    for value in headers.values():
        for secret in (value, *re.split(r"[ ;,=]+", value)):
            # A long message is cut, perhaps in the middle of a secret.
            if len(secret) >= _SHORTEST_SECRET and secret[:_SHORTEST_SECRET] in message:
                for length in range(len(secret), _SHORTEST_SECRET - 1, -1):
                    message = message.replace(secret[:length], "***")
    return message

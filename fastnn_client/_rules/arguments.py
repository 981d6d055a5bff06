"""Checks on the arguments that end up in a message as text."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from fastnn_client._values.errors import InputError
from fastnn_client._values.messages import NOTHING, Parameters

Headers = Mapping[str, str] | Callable[[], Mapping[str, str]] | None
HeaderList = tuple[tuple[str, str], ...]

_HEADER_NAME = re.compile(r"[0-9a-z_.-]+")
_HEADER_VALUE = re.compile(r"[ -~]*")
_OUR_HEADERS = re.compile(
    # triton_grpc_error changes how streams fail, and can crash the server.
    r"content-(length|type|encoding)|transfer-encoding|accept-encoding|connection|te|expect"
    r"|inference-header-content-length|triton_grpc_error|grpc-.*|.*-bin"
)
_OUR_PARAMETERS = re.compile(r"sequence_(id|start|end)|binary_data_output|headers|triton_.*")
_LONGEST_TIMEOUT = 1e6  # what every platform's timers can still count


def check_model_name(name: Any) -> str:
    unsafe = r"[/\\\x00-\x1f\x7f\ud800-\udfff]|^\.*$"
    if not isinstance(name, str) or re.search(unsafe, name):
        raise InputError(f"{name!r} cannot be a model's name: that is its folder's name in Triton")
    return name


def check_model_version(version: str | int | None) -> str:
    text = "" if version is None else str(version)
    if not re.fullmatch(r"[0-9]{0,18}", text):
        raise InputError(f"model_version must be a whole number, not {version!r}")
    return text


def check_timeout(timeout: Any) -> float:
    if (
        isinstance(timeout, bool)
        or not isinstance(timeout, Real)
        or not 0 < float(timeout) < math.inf
    ):
        raise InputError(f"timeout must be a finite number of seconds above 0, not {timeout!r}")
    return min(float(timeout), _LONGEST_TIMEOUT)


def check_count(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}")
    return int(count)


def current_headers(headers: Headers) -> HeaderList:
    """The headers for one attempt. No error here shows a value, as it may be a secret."""
    if headers is None:
        return ()
    mapping = headers() if callable(headers) else headers
    if not isinstance(mapping, Mapping):
        raise InputError("headers must be a mapping, or a function that returns one")
    for name, value in mapping.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name.lower()):
            raise InputError("a header's name may hold only letters, digits, '-', '_' and '.'")
        if _OUR_HEADERS.fullmatch(name.lower()):
            raise InputError(f"the header {name!r} is the client's own, and cannot be set")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise InputError(f"the header {name!r} must be a str of printable ASCII on one line")
    return tuple((name.lower(), value) for name, value in mapping.items())


def without_secrets(message: str, headers: HeaderList) -> str:
    """`message` with no header value left in it: some proxies quote the request in an error."""
    for _, value in headers:
        for secret in (value, value.rpartition(" ")[2]):
            if len(secret) >= 8:
                message = message.replace(secret, "***")
    return message


def check_parameters(parameters: Parameters | None) -> Parameters:
    if parameters is None:
        return NOTHING
    if not isinstance(parameters, Mapping):
        raise InputError(f"parameters must be a mapping, not {type(parameters).__name__}")
    for name, value in parameters.items():
        if not isinstance(name, str) or _OUR_PARAMETERS.fullmatch(name):
            raise InputError(f"the parameter {name!r} is reserved; for sequences use sequence()")
        if not (
            (isinstance(value, str) and not re.search(r"[\ud800-\udfff]", value))
            or (isinstance(value, int) and -(2**63) <= value < 2**63)
            or (isinstance(value, float) and math.isfinite(value))
        ):
            raise InputError(
                f"the parameter {name!r} must be a str, a bool, an int64 or a finite float"
            )
    return dict(parameters)

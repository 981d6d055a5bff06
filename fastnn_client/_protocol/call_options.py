"""The options of one call. They are checked here, and reach the codecs whole as `Request.call`."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypedDict

from fastnn_client._errors import InputError
from fastnn_client._protocol.arguments import Headers, check_header_source
from fastnn_client._protocol.served_model import ServedModel

Parameter = bool | int | float | str
Parameters = Mapping[str, Parameter]

_RESERVED_PARAMETERS = re.compile(r"sequence_(id|start|end)|binary_data_output|headers|triton_.*")
_LONGEST_TIMEOUT = 1e6  # what every platform's timers can still count


class CallOptions(TypedDict, total=False):
    """The keywords that every request takes.

    Attributes:
        timeout: Seconds, in place of the client's.
        outputs: The outputs to return, in place of all.
        parameters: Triton's request parameters: strings, integers, floats and booleans.
        headers: Sent beside the client's, and in place of those with the same name.
        request_id: Triton's id for the request, which its logs and traces show. The pieces of a
            split batch and the items of a `map` get `ID-0`, `ID-1` and so on.
    """

    timeout: float | None
    outputs: Sequence[str] | str | None
    parameters: Parameters | None
    headers: Headers
    request_id: str | None


class Call(NamedTuple):
    """Checked options. No `outputs` asks for all, and no `version` leaves it to the server.

    `weights` is the digest in the version's record, where only that export may answer.
    `attempts` numbers them for the hooks, once the call has begun.
    """

    timeout: float = 60.0
    outputs: tuple[str, ...] = ()
    parameters: Parameters = {}  # noqa: RUF012
    version: str = ""
    binary: bool = True
    weights: str = ""
    headers: Headers = None
    request_id: str = ""
    attempts: Iterator[int] | None = None

    def for_item(self, number: int) -> "Call":
        """The call for one of many items or pieces, with a request id and attempts of its own."""
        if not self.request_id and self.attempts is None:
            return self
        request_id = self.request_id and f"{self.request_id}-{number}"
        return self._replace(request_id=request_id, attempts=self.attempts and itertools.count(1))

    def pinned_to(self, model: ServedModel) -> "Call":
        """This call, which only that version with those weights may answer."""
        return self._replace(version=model.model_version, weights=model.record.weights or "")

    def with_options(self, options: Mapping[str, Any]) -> "Call":
        """This call, with a caller's `CallOptions` in place of its own."""
        if not options:
            return self
        for name in options.keys() - _CHECKS.keys():
            raise TypeError(f"unexpected keyword {name!r}: expected one of {', '.join(_CHECKS)}")
        return self._replace(
            **{name: _CHECKS[name](value) for name, value in options.items() if value is not None}
        )


def check_timeout(timeout: Any) -> float:
    if (
        isinstance(timeout, bool)
        or not isinstance(timeout, Real)
        or not 0 < float(timeout) < math.inf
    ):
        raise InputError(f"timeout must be a finite number of seconds above 0, not {timeout!r}")
    return min(float(timeout), _LONGEST_TIMEOUT)


def _check_outputs(outputs: Sequence[str] | str) -> tuple[str, ...]:
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if not names:
        raise InputError("outputs is empty: name some, or leave it out to get all")
    return names


def _check_request_id(request_id: Any) -> str:
    if not isinstance(request_id, str) or not request_id.isprintable():
        raise InputError(f"request_id must be a str on one line, not {request_id!r:.80}")
    return request_id


def _check_parameters(parameters: Any) -> Parameters:
    if not isinstance(parameters, Mapping):
        raise InputError(f"parameters must be a mapping, not {type(parameters).__name__}")
    for name, value in parameters.items():
        if not isinstance(name, str) or _RESERVED_PARAMETERS.fullmatch(name):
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


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "timeout": check_timeout,
    "outputs": _check_outputs,
    "parameters": _check_parameters,
    "headers": check_header_source,
    "request_id": _check_request_id,
}

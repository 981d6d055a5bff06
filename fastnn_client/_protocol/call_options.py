"""The options of one call. They are checked here, and reach the codecs whole as `Request.call`."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypedDict

from fastnn_client._errors import InputError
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
    """

    timeout: float | None
    outputs: Sequence[str] | str | None
    parameters: Parameters | None


class Call(NamedTuple):
    """Checked options. No `outputs` asks for all, and no `version` leaves it to the server.

    `weights` is the digest in the version's record, where only that export may answer.
    """

    timeout: float = 60.0
    outputs: tuple[str, ...] = ()
    parameters: Parameters = {}  # noqa: RUF012
    version: str = ""
    binary: bool = True
    weights: str = ""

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
}

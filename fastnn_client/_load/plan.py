"""A load test's arguments, checked."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

from fastnn_client._errors import InputError

MOST_IN_FLIGHT = 1000
HIGHEST_RATE = 1_000_000

_USUAL_CONCURRENCIES = (1, 4, 16)
_MOST_LEVELS = 50
_LONGEST_SECONDS = 3600


class Plan(NamedTuple):
    """The levels to run. With neither concurrencies nor rates, it is a search for `p99`."""

    concurrencies: tuple[int, ...]
    rates: tuple[float, ...]
    p99: float | None
    seconds: float | None
    batch_size: int

    @classmethod
    def of(cls, concurrency: Any, rate: Any, p99: Any, seconds: Any, batch_size: Any) -> "Plan":
        if concurrency is not None and (rate is not None or p99 is not None):
            raise InputError("give a concurrency, or else a rate or a p99 to find a rate for")
        if concurrency is None and rate is None and p99 is None:
            concurrency = _USUAL_CONCURRENCIES
        return cls(
            tuple(_whole("concurrency", n, MOST_IN_FLIGHT) for n in _levels(concurrency)),
            tuple(_number("rate", n, 0.01, HIGHEST_RATE) for n in _levels(rate)),
            None if p99 is None else _number("p99", p99, 0.001, 1000 * _LONGEST_SECONDS),
            None if seconds is None else _number("seconds", seconds, 0.01, _LONGEST_SECONDS),
            _whole("the batch size", batch_size, 1_000_000),
        )


def _levels(given: Any) -> list[Any]:
    if given is None:
        return []
    levels = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not 0 < len(levels) <= _MOST_LEVELS:
        raise InputError(f"a load test has 1 to {_MOST_LEVELS} levels, not {len(levels)}")
    return levels


def _number(name: str, value: Any, least: float, most: int) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:,}, not {value!r}")
    return float(value)


def _whole(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return int(value)

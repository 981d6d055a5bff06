"""Which levels a load test runs: those that were asked for, or a search for the highest rate."""

import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

from fastnn_client._errors import InputError

if TYPE_CHECKING:
    from fastnn_client._reports.load_report import Level

MOST_IN_FLIGHT = 1000
NEGLIGIBLE = 0.01  # of the requests, as cache hits or empty answers

_USUAL_CONCURRENCIES = (1, 4, 16)
_MOST_LEVELS = 50
_HIGHEST_RATE = _MOST_TOKENS = 1_000_000
_LONGEST_SECONDS = 3600
_MOST_SEARCHED, _HALVINGS, _PRECISION = 14, 3, 1.1


class Plan(NamedTuple):
    """The levels to run. With neither concurrencies nor rates, it is a search for `p99`."""

    concurrencies: tuple[int, ...]
    rates: tuple[float, ...]
    p99: float | None
    seconds: float | None
    batch_size: int
    prompt_tokens: int | None
    answer_tokens: int | None

    @classmethod
    def of(
        cls,
        concurrency: Any,
        rate: Any,
        p99: Any,
        seconds: Any,
        batch_size: Any,
        prompt_tokens: Any,
        answer_tokens: Any,
    ) -> "Plan":
        if concurrency is not None and (rate is not None or p99 is not None):
            raise InputError("give a concurrency, or else a rate or a p99 to find a rate for")
        if concurrency is None and rate is None and p99 is None:
            concurrency = _USUAL_CONCURRENCIES
        return cls(
            tuple(_whole("concurrency", n, MOST_IN_FLIGHT) for n in _levels(concurrency)),
            tuple(_number("rate", n, 0.01, _HIGHEST_RATE) for n in _levels(rate)),
            None if p99 is None else _number("p99", p99, 0.001, 1000 * _LONGEST_SECONDS),
            None if seconds is None else _number("seconds", seconds, 0.01, _LONGEST_SECONDS),
            _whole("the batch size", batch_size, 1_000_000),
            None if prompt_tokens is None else _whole("prompt tokens", prompt_tokens, _MOST_TOKENS),
            None if answer_tokens is None else _whole("answer tokens", answer_tokens, _MOST_TOKENS),
        )


def meets(level: "Level", p99: float) -> bool:
    if level.errors or level.overloaded or level.empty_answers > NEGLIGIBLE * level.requests:
        return False
    return level.p99_ms is not None and level.p99_ms <= p99


def search(measure: Callable[[float], "Level"], first: float, p99: float) -> Iterator["Level"]:
    """Double or halve the rate until one meets the target and one misses it, then close in."""
    met, missed, rate = 0.0, math.inf, first
    for _ in range(_MOST_SEARCHED):
        rate = float(f"{rate:.3g}")
        yield (level := measure(rate))
        met, missed = (rate, missed) if meets(level, p99) else (met, rate)
        rate = missed / 2 if not met else 2 * met if missed == math.inf else math.sqrt(met * missed)
        if missed <= _PRECISION * met or not 0.9 * first / 2**_HALVINGS < rate < _HIGHEST_RATE:
            return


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

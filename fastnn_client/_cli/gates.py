"""The flags that make a run fail on its scores."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from fastnn_client._cli.data_flags import name_value_pairs
from fastnn_client._errors import FastNNError, InputError

if TYPE_CHECKING:
    from fastnn_client._reports.report import Report

_log = logging.getLogger("fastnn_client")


class _Limit(NamedTuple):
    side: str
    score: str
    value: float

    def __str__(self) -> str:
        return f"--fail-{self.side} {self.score}"


@dataclass(frozen=True)
class Gates:
    """An option group: see `with_option_groups`."""

    fail_under: Annotated[
        list[str] | None,
        Option(metavar="SCORE=N", help="Exit with 1 below this score, as in f1=80; repeatable."),
    ] = None
    fail_over: Annotated[
        list[str] | None,
        Option(metavar="SCORE=N", help="Exit with 1 above this score, as in wer=12; repeatable."),
    ] = None
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse", help="Exit with 1 if it scores worse than --against, beyond noise."
        ),
    ] = False

    def __post_init__(self) -> None:
        self._limits()

    def require_among(self, names: Collection[str] | None, lower: Collection[str]) -> None:
        """Find a mistyped gate before the run. A user's own metric leaves `names` unknown."""
        for limit in self._limits() if names is not None else ():
            _require_score(limit, names or ())
            if limit.score not in lower and abs(limit.value) > 100:
                raise InputError(f"{limit} takes a score from 0 to 100, not {limit.value:g}")
            if (limit.score in lower) == (limit.side == "under"):
                _log.warning("%s fails a model for being good: is that the flag you meant?", limit)

    def check(self, report: "Report") -> None:
        scores = {name.lower(): score for name, score in report.metrics.items()}
        if report.comparison:
            scores["equal_predictions"] = report.comparison.equal_predictions
        failures = []
        for limit in self._limits():
            _require_score(limit, scores)
            if not isinstance(score := scores[limit.score], int | float):
                raise InputError(f"{limit}: that score is {score!r:.60}, and no one number")
            # Written so that NaN fails.
            if not (score >= limit.value if limit.side == "under" else score <= limit.value):
                failures.append(f"{limit.score} is {score:.6g}, {limit.side} {limit.value:g}")
        if self.fail_if_worse and (against := report.against):
            if not against.intervals:
                failures.append("--fail-if-worse cannot decide, as no difference has an interval")
            for name in against.worse:
                low, high = against.intervals[name]
                failures.append(
                    f"{name} is worse than with {against.name}: "
                    f"{against.differences[name]:+.3g} ({low:+.3g} to {high:+.3g})"
                )
        if failures:
            raise FastNNError("; ".join(failures))

    def _limits(self) -> list[_Limit]:
        limits = []
        for side, given, example in (
            ("under", self.fail_under, "f1=80"),
            ("over", self.fail_over, "wer=12"),
        ):
            for name, text in name_value_pairs(given, f"--fail-{side}", example).items():
                try:
                    value = float(text.removesuffix("%"))
                except ValueError:
                    value = math.nan
                if not math.isfinite(value):
                    raise InputError(f"--fail-{side} {name} takes a number, not {text!r}")
                limits.append(_Limit(side, name.lower(), value))
        return limits


def _require_score(limit: _Limit, names: Collection[str]) -> None:
    if limit.score not in names:
        raise InputError(f"{limit}: no such score; this run gives {', '.join(names)}")

"""The flags that make a run fail on its scores."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option, echo

from fastnn_client._cli.data_flags import name_value_pairs
from fastnn_client._errors import FastNNError, InputError

if TYPE_CHECKING:
    from fastnn_client._reports.report import Against, Report

_log = logging.getLogger("fastnn_client")

_UNDER, _OVER, _DROP = "--fail-under", "--fail-over", "--max-drop"
_OF_BOTH = ("agreement", "max_difference")  # figures of a comparison, which need no labels
_LEAST_GROWTH = 1.1


class _Limit(NamedTuple):
    flag: str
    score: str
    value: float

    def __str__(self) -> str:
        return f"{self.flag} {self.score}"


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
    max_drop: Annotated[
        list[str] | None,
        Option(
            metavar="SCORE=N",
            help="Exit with 1 unless a loss of over N points against --against is ruled out, as "
            "in accuracy=1; repeatable.",
        ),
    ] = None
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse", help="Exit with 1 if it scores worse than --against, beyond noise."
        ),
    ] = False

    def __post_init__(self) -> None:
        self._limits()

    def require_against(self, given: bool) -> None:
        """Refuse the gates that need another model, if there is none."""
        flags = [str(one) for one in self._limits() if one.flag == _DROP or one.score in _OF_BOTH]
        flags += ["--fail-if-worse"] * self.fail_if_worse
        if flags and not given:
            raise InputError(f"{flags[0]} needs --against, the model to compare with")

    def require_among(self, names: Collection[str] | None, lower: Collection[str]) -> None:
        """Find a mistyped gate before the run. A user's own metric leaves `names` unknown."""
        for limit in self._limits() if names is not None else ():
            if limit.flag == _DROP or limit.score not in _OF_BOTH:
                _require_score(limit, [name.lower() for name in names or ()])
            is_lower = limit.score in (*map(str.lower, lower), "max_difference")
            if not is_lower and abs(limit.value) > 100:
                raise InputError(f"{limit} takes a score from 0 to 100, not {limit.value:g}")
            if limit.flag == (_UNDER if is_lower else _OVER):
                _log.warning("%s fails a model for being good: is that the flag you meant?", limit)

    def check(self, report: "Report") -> None:
        """Raise an error that names each gate that the report fails."""
        self.require_against(bool(against := report.against))
        failures = [
            _unproved(limit, report, against)
            if against and limit.flag == _DROP
            else _past(limit, report)
            for limit in self._limits()
        ]
        if self.fail_if_worse and against:
            if not against.intervals:
                failures.append("--fail-if-worse cannot decide, as no difference has an interval")
            failures += [
                f"{name} is worse than with {against.name}: {_difference(against, name)}"
                for name in against.worse
            ]
        if any(failures):
            raise FastNNError("; ".join(filter(None, failures)))
        for limit in self._limits():
            if limit.flag == _DROP:
                echo(f"passed: {limit.score} loses at most {limit.value:g}", err=True)
        if self.fail_if_worse:
            echo("passed: no score is clearly worse. To rule out a loss, use --max-drop", err=True)

    def _limits(self) -> list[_Limit]:
        limits = []
        for flag, given, example in (
            (_UNDER, self.fail_under, "f1=80"),
            (_OVER, self.fail_over, "wer=12"),
            (_DROP, self.max_drop, "accuracy=1"),
        ):
            for name, text in name_value_pairs(given, flag, example).items():
                try:  # a drop of 1% could be a point, or a hundredth of the score
                    value = float(text if flag == _DROP else text.removesuffix("%"))
                except ValueError:
                    value = math.nan
                if not math.isfinite(value) or (flag == _DROP and value < 0):
                    wanted = "a number of points, 0 or more" if flag == _DROP else "a number"
                    raise InputError(f"{flag} {name} takes {wanted}, not {text!r}")
                limits.append(_Limit(flag, name.lower(), value))
        return limits


def _past(limit: _Limit, report: "Report") -> str:
    """Why a score fails its floor or ceiling, if it does."""
    scores = {name.lower(): score for name, score in report.metrics.items()}
    if report.comparison:
        scores["equal_predictions"] = report.comparison.equal_predictions
    for name in _OF_BOTH:
        if (value := getattr(report.against, name, None)) is not None:
            scores[name] = value
    _require_score(limit, scores)
    if not isinstance(score := scores[limit.score], int | float):
        raise InputError(f"{limit}: that score is {score!r:.60}, and no one number")
    if score >= limit.value if limit.flag == _UNDER else score <= limit.value:  # NaN is neither
        return ""
    return f"{limit.score} is {score:.6g}, {limit.flag.removeprefix('--fail-')} {limit.value:g}"


def _unproved(limit: _Limit, report: "Report", against: "Against") -> str:
    """Why a larger loss than the limit is not ruled out, if it is not."""
    names = {name.lower(): name for name in report.metrics}
    _require_score(limit, names)
    if (name := names[limit.score]) not in against.intervals:
        return f"{limit} cannot decide, as that difference has no interval"
    sign = 1 if name in against.lower_is_better else -1
    if max(sign * end for end in against.intervals[name]) <= limit.value:
        return ""
    difference, shown = against.differences[name], _difference(against, name)
    if sign * difference >= limit.value:
        return (
            f"{name} is {shown} against {against.name}. The loss itself is {limit.value:g} or "
            "more, so no number of examples would rule that out"
        )
    times = against.spreads[name].times_the_examples(difference, sign * limit.value)
    needed = float(f"{report.examples * max(times, _LEAST_GROWTH) + 1:.2g}")
    return (
        f"{name} is {shown} against {against.name}, which does not rule out a loss of more than "
        f"{limit.value:g}. That would take about {needed:,.0f} examples, and this run had "
        f"{report.examples:,}"
    )


def _difference(against: "Against", name: str) -> str:
    low, high = against.intervals[name]
    return f"{against.differences[name]:+.3g} ({low:+.3g} to {high:+.3g})"


def _require_score(limit: _Limit, names: Collection[str]) -> None:
    if limit.score not in names:
        given = ", ".join(names) or "none, as the data has no labels"
        raise InputError(f"{limit}: no such score; this run gives {given}")

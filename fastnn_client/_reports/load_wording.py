"""What a load test's report says, as tables of text that each of its forms lays out."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from fastnn_client._reports import wording
from fastnn_client._reports.table import Table
from fastnn_client._reports.wording import counted, show_duration

if TYPE_CHECKING:
    from fastnn_client._reports.load_report import Level, LoadReport

_Columns = Mapping[str, tuple[str, Callable[[float], str]]]

_LONGEST_ERROR = 200
_FEW_FOR_A_P99 = 100
_RARE = ("empty_answers", "cache_hits")  # columns that are shown only if they are not all 0

_REQUESTS: _Columns = {
    "examples/s": ("throughput", "{:,.1f}".format),
    "p50": ("p50_ms", show_duration),
    "p90": ("p90_ms", show_duration),
    "p99": ("p99_ms", show_duration),
    "requests": ("requests", "{:,}".format),
    "errors": ("errors", "{:,}".format),
    "empty": ("empty_answers", "{:,}".format),
    "cache hits": ("cache_hits", "{:,}".format),
    "queue": ("queue_ms", show_duration),
    "compute": ("compute_ms", show_duration),
    "batch": ("batch_size", "{:.1f}".format),
}
_STREAMS: _Columns = {
    "first piece p50": ("first_piece_p50_ms", show_duration),
    "first piece p99": ("first_piece_p99_ms", show_duration),
    "gap p50": ("gap_p50_ms", show_duration),
    "gap p99": ("gap_p99_ms", show_duration),
    "tokens/s": ("tokens_per_second", "{:,.1f}".format),
    "prompt tokens": ("prompt_tokens", "{:,.0f}".format),
    "answer tokens": ("answer_tokens", "{:,.0f}".format),
    "real-time factor": ("real_time_factor", "{:.3g}".format),
}


def heading(report: "LoadReport") -> str:
    against = f", against {list(by_name(report))[1]}" if report.against else ""
    return f"Load test of {wording.heading(report)}{against}"


def by_name(report: "LoadReport") -> dict[str, "LoadReport"]:
    """The report of each model, by a name that tells it from the other. One alone needs none."""
    if not (other := report.against):
        return {"": report}
    ours, theirs = (f"{one.model_name}:{one.model_version}".rstrip(":") for one in (report, other))
    return {ours: report, theirs if theirs != ours else f"the other {theirs}": other}


def summary(report: "LoadReport") -> list[Table]:
    """The levels, with what a reader must know about them under the last table."""
    *first, last = tables(report)
    return [*first, last._replace(note="\n".join([*notes(report), *verdicts(report)]))]


def everything(report: "LoadReport") -> list[Table]:
    return [*summary(report), *records(report)]


def tables(report: "LoadReport") -> list[Table]:
    return list(filter(None, [_table("", report, _REQUESTS), _table("Streams", report, _STREAMS)]))


def records(report: "LoadReport") -> list[Table]:
    return [
        Table(
            f"What was run on {name}" if name else "What was run",
            (),
            [
                ("examples", f"{own.examples:,}"),
                ("examples in a request", f"{own.examples_per_request:,}"),
                *wording.record_facts(own.run),
            ],
        )
        for name, own in by_name(report).items()
    ]


def kind_of_level(report: "LoadReport") -> str:
    return "rate" if any(level.rate for level in report.levels) else "concurrency"


def name_level(level: "Level") -> str:
    return f"{level.rate:.7g}" if level.rate else str(level.concurrency)


def size_of(level: "Level") -> float:
    return level.rate or level.concurrency or 0


def _table(title: str, report: "LoadReport", columns: _Columns) -> Table:
    rows = [(name, level) for name, own in by_name(report).items() for level in own.levels]
    if report.against:
        rows.sort(key=lambda row: size_of(row[1]))
    cells = {}
    for header, (name, show) in columns.items():
        values = [getattr(level, name) for _, level in rows]
        if any(value is not None if name not in _RARE else value for value in values):
            cells[header] = ["-" if value is None else show(value) for value in values]
    if not cells:
        return Table(title, (), ())
    first = {kind_of_level(report): [name_level(level) for _, level in rows]}
    cells = first | ({"model": [name for name, _ in rows]} if report.against else {}) | cells
    return Table(title, list(cells), list(zip(*cells.values(), strict=True)))


def verdicts(report: "LoadReport") -> list[str]:
    return _of_each(report, _verdict)


def notes(report: "LoadReport") -> list[str]:
    return _of_each(report, _notes)


def _of_each(report: "LoadReport", say: Callable[["LoadReport"], list[str]]) -> list[str]:
    named = by_name(report).items()
    return [f"{name}: {line}" if name else line for name, own in named for line in say(own)]


def _verdict(report: "LoadReport") -> list[str]:
    if report.p99_target_ms is None:
        return []
    target = f"a p99 of {report.p99_target_ms:g} ms"
    if report.highest_rate is None:
        return [f"No rate that was tried met {target}."]
    return [f"The highest rate that met {target}: {report.highest_rate:,.7g} requests a second."]


def _notes(report: "LoadReport") -> list[str]:
    remarks: dict[str, Callable[[Level], object]] = {
        "the server's cache answered some requests. They are not in examples/s, and more than 1% "
        "of them leave no latency to show. Turn off response_cache, or give more examples than "
        "the test sends.": lambda one: one.cache_hits,
        "some answers were empty. They are in no speed or latency.": lambda one: one.empty_answers,
        "the client was the limit, so the server may take more.": lambda one: one.client_limited,
        "overloaded. Latency grows for as long as such a rate lasts.": lambda one: (
            one.overloaded and not one.client_limited
        ),
        "the figures did not settle.": lambda one: one.stable is False and not one.overloaded,
        f"under {_FEW_FOR_A_P99} answers, so the p99 is only the slowest one.": lambda one: (
            one.p99_ms and one.requests - one.errors - one.empty_answers < _FEW_FOR_A_P99
        ),
    }
    kind, lines = kind_of_level(report), []
    for remark, applies in remarks.items():
        if names := [name_level(level) for level in report.levels if applies(level)]:
            lines.append(f"At {kind} {', '.join(names)}: {remark}")
    if failed := next((level for level in report.levels if level.first_error), None):
        total = counted(sum(level.errors for level in report.levels), "request")
        reason = " ".join(str(failed.first_error).split())[:_LONGEST_ERROR]
        lines.append(f"{total} failed. The first: {reason}")
    if all(
        one.queue_ms is None and not (one.first_piece_p50_ms or one.cache_hits)
        for one in report.levels
    ):
        lines.append("The server gave no statistics of queues, compute times or cache hits.")
    return [*lines, *report.notes]

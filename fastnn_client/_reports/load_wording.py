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

_REQUESTS: _Columns = {
    "examples/s": ("throughput", "{:,.1f}".format),
    "p50": ("p50_ms", show_duration),
    "p90": ("p90_ms", show_duration),
    "p99": ("p99_ms", show_duration),
    "requests": ("requests", "{:,}".format),
    "errors": ("errors", "{:,}".format),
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
    "real-time factor": ("real_time_factor", "{:.3g}".format),
}


def heading(report: "LoadReport") -> str:
    return f"Load test of {wording.heading(report)}"


def summary(report: "LoadReport") -> list[Table]:
    """The levels, with what a reader must know about them under the last table."""
    *first, last = tables(report)
    return [*first, last._replace(note="\n".join(filter(None, [*notes(report), verdict(report)])))]


def everything(report: "LoadReport") -> list[Table]:
    return [*summary(report), Table("What was run", (), record_facts(report))]


def tables(report: "LoadReport") -> list[Table]:
    streams = _table("Streams", report, _STREAMS)
    return [_table("", report, _REQUESTS), *([streams] if len(streams.header) > 1 else [])]


def record_facts(report: "LoadReport") -> wording.Facts:
    return [
        ("examples", f"{report.examples:,}"),
        ("examples in a request", f"{report.examples_per_request:,}"),
        *wording.record_facts(report.run),
    ]


def kind_of_level(report: "LoadReport") -> str:
    return "rate" if any(level.rate for level in report.levels) else "concurrency"


def name_level(level: "Level") -> str:
    return f"{level.rate:.7g}" if level.rate else str(level.concurrency)


def _table(title: str, report: "LoadReport", columns: _Columns) -> Table:
    cells = {kind_of_level(report): [name_level(level) for level in report.levels]}
    for header, (name, show) in columns.items():
        values = [getattr(level, name) for level in report.levels]
        if any(value is not None for value in values):
            cells[header] = ["-" if value is None else show(value) for value in values]
    return Table(title, list(cells), list(zip(*cells.values(), strict=True)))


def verdict(report: "LoadReport") -> str:
    if report.p99_target_ms is None:
        return ""
    target = f"a p99 of {report.p99_target_ms:g} ms"
    if report.highest_rate is None:
        return f"No rate that was tried met {target}."
    return f"The highest rate that met {target}: {report.highest_rate:,.7g} requests a second."


def notes(report: "LoadReport") -> list[str]:
    remarks: dict[str, Callable[[Level], object]] = {
        "the client was the limit, so the server may take more.": lambda one: one.client_limited,
        "overloaded. Latency grows for as long as such a rate lasts.": lambda one: (
            one.overloaded and not one.client_limited
        ),
        "the figures did not settle.": lambda one: one.stable is False and not one.overloaded,
        f"under {_FEW_FOR_A_P99} answers, so the p99 is only the slowest one.": lambda one: (
            0 < one.requests - one.errors < _FEW_FOR_A_P99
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
    if all(level.queue_ms is None for level in report.levels):
        lines.append("The server gave no statistics, so queue and compute times are missing.")
    return lines

"""What an evaluation's report says, as tables of text that each of its forms lays out."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fastnn_client._reports.table import Table

if TYPE_CHECKING:
    from fastnn_client._reports.load_report import LoadReport
    from fastnn_client._reports.report import Against, Change, Report, Run

_LISTED_VALUES = 10
_LISTED_CLASSES = 50
_LONGEST_OPTION = 120
_TERMINAL_EXAMPLES, _TERMINAL_CELL = 5, 32
_ROUNDING_ERROR = 1e-12
_PROTOCOLS = {"grpc": "gRPC", "http": "HTTP"}

Facts = list[tuple[str, str]]


def show_score(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:#.4g}" if _ROUNDING_ERROR < abs(value) <= 1 else _fixed(value, value)
    if isinstance(value, list | tuple):
        more = ["..."] if len(value) > _LISTED_VALUES else []
        return f"[{', '.join([*map(show_score, value[:_LISTED_VALUES]), *more])}]"
    return str(value)


def show_duration(milliseconds: float) -> str:
    if milliseconds >= 9995:
        return f"{milliseconds / 1000:,.1f} s"
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.2f} s"
    return f"{milliseconds:.3g} ms"


def show_interval(ends: tuple[float, float] | None, sign: str = "") -> str:
    return " to ".join(_fixed(end, max(ends, key=abs), sign) for end in ends) if ends else ""


def _fixed(value: float, size: float, sign: str = "") -> str:
    """With as many decimals as a number of this size needs, and never as -0.00."""
    is_small = _ROUNDING_ERROR < abs(size) < 0.1
    decimals = max(4, 1 - math.floor(math.log10(abs(size)))) if is_small else 2
    return f"{round(value, decimals) + 0.0:{sign}.{decimals}f}"


def _show_agreement(share: float) -> str:
    """One example in a million that differs must not show as 100%."""
    return f"{share if share == 100 else min(share, 99.99):.2f}%"


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def model_facts(report: "Report | LoadReport") -> list[str]:
    facts = (
        report.model_version and f"version {report.model_version}",
        report.task,
        report.protocol and f"over {_PROTOCOLS.get(report.protocol, report.protocol)}",
        report.run and report.run.device and f"on {report.run.device}",
    )
    return [fact for fact in facts if fact]


def heading(report: "Report | LoadReport") -> str:
    return ", ".join(filter(None, [report.model_name, *model_facts(report)]))


def summary(report: "Report") -> list[Table]:
    """What fits a terminal."""
    facts = run_facts(report), timing_facts(report), comparison_facts(report)
    differing = _differing(report)
    first = [[_cut(c, _TERMINAL_CELL) for c in row] for row in differing.rows[:_TERMINAL_EXAMPLES]]
    return [
        scores(report),
        differences(report),
        differing._replace(rows=first, note=_some_of(len(first), _differing_count(report))),
        *(Table("", (), rows) for rows in facts),
        notes(report),
    ]


def everything(report: "Report") -> list[Table]:
    """What Markdown and a notebook show."""
    facts = run_facts(report) + timing_facts(report) + comparison_facts(report)
    return [
        scores(report),
        differences(report),
        notes(report),
        Table("The run", (), facts),
        per_class(report),
        *changes(report),
        Table("What was run", (), record_facts(report.run)),
    ]


def scores(report: "Report") -> Table:
    rows = [
        (name, show_score(value), show_interval(report.intervals.get(name)))
        for name, value in report.metrics.items()
    ]
    if report.intervals:
        return Table("", ("", "score", "95% interval"), rows)
    return Table("", (), [row[:2] for row in rows])


def notes(report: "Report") -> Table:
    return Table("Notes", (), (), "\n".join(report.notes))


def differences(report: "Report") -> Table:
    if not (against := report.against):
        return Table("", (), ())
    rows = [
        (
            name,
            show_score(report.metrics.get(name, "")),
            show_score(against.metrics.get(name, "")),
            _fixed(difference, difference, "+"),
            show_interval(against.intervals.get(name), "+"),
            _verdict(against, name),
        )
        for name, difference in against.differences.items()
    ]
    header = ("", "this", "other", "difference", "95% interval", "")
    lines = []
    if against.fixed is not None and against.broken is not None:
        lines.append(f"{counted(against.fixed, 'example')} fixed, {against.broken:,} broken.")
    if against.agreement is not None:
        lines.append(f"Agreement: {_show_agreement(against.agreement)} of the predictions.")
    if against.max_difference is not None:
        lines.append(f"Largest difference in a score or vector: {against.max_difference:.2g}.")
    return Table(f"Against {against.name or 'another model'}", header, rows, "\n".join(lines))


def _verdict(against: "Against", name: str) -> str:
    if name in against.better or name in against.worse:
        return "better" if name in against.better else "worse"
    if name not in against.intervals:
        return ""
    low, high = against.intervals[name]
    return "within noise" if low <= 0 <= high else "borderline"


def changes(report: "Report") -> list[Table]:
    if not (against := report.against):
        return []
    return [
        _changes("Broken examples", against.broken_examples, against.broken),
        _changes("Fixed examples", against.fixed_examples, against.fixed),
        _differing(report),
    ]


def _changes(title: str, listed: Sequence["Change"], total: int | None) -> Table:
    rows = [(one.source, one.input, one.expected, one.predicted, one.other) for one in listed]
    header = ("source", "input", "expected", "this", "other")
    return Table(title, header, rows, _some_of(len(rows), total or 0))


def _differing(report: "Report") -> Table:
    listed = report.against.differing_examples if report.against else ()
    rows = [(one.source, one.input, one.predicted, one.other) for one in listed]
    note = _some_of(len(rows), _differing_count(report))
    return Table("Examples that differ", ("source", "input", "this", "other"), rows, note)


def _differing_count(report: "Report") -> int:
    if not report.against or report.against.agreement is None:
        return 0
    return round(report.examples * (1 - report.against.agreement / 100))


def _some_of(listed: int, total: int) -> str:
    return f"{listed} of {total:,}." if 0 < listed < total else ""


def per_class(report: "Report") -> Table:
    classes, note = list(report.per_class), ""
    names = list(classes[0].scores) if classes else []
    if names and len(classes) > _LISTED_CLASSES:
        note = f"The lowest {_LISTED_CLASSES} of {len(classes):,}. The JSON report holds all."
        classes = sorted(classes, key=lambda one: one.scores[names[0]])[:_LISTED_CLASSES]
    rows = [
        (one.label, *(_fixed(score, score) for score in one.scores.values()), f"{one.support:,}")
        for one in classes
    ]
    return Table("Scores for each class", ("class", *names, "support"), rows, note)


def run_facts(report: "Report") -> Facts:
    facts = [("examples", f"{report.examples:,}")]
    if report.resumed:
        facts.append(("from an earlier run", f"{report.resumed:,}"))
    if report.truncated:
        facts.append(("cut to fit the model", f"{report.truncated:,}"))
    facts.append(("time", show_duration(report.seconds * 1000)))
    facts.append(("examples a second", f"{report.throughput:,.1f}"))
    for name, value in report.figures.items():
        shown = f"{value:,.0f}" if value % 1 == 0 else show_score(value)
        facts.append((name.replace("_", " "), shown))
    if latency := report.latency:
        points = {"p50": latency.p50_ms, "p90": latency.p90_ms, "p99": latency.p99_ms}
        facts += [(f"latency {name}", show_duration(value)) for name, value in points.items()]
        measured = counted(latency.requests, "request")
        if latency.rows and latency.requests:
            each = latency.rows / latency.requests
            rows = counted(int(each), "row") if each % 1 == 0 else f"about {each:,.1f} rows"
            measured += f" of {rows}"
        facts.append(("latency is from", measured))
    return facts


def time_shares(report: "Report") -> dict[str, float]:
    if not (timing := report.timing):
        return {}
    shares = {"client": timing.client, "queue": timing.queue, "model": timing.model}
    known = {name: share for name, share in shares.items() if share is not None}
    rest = 100 - sum(known.values())
    return known | {"network": rest} if known == shares and rest >= 0.5 else known


def timing_facts(report: "Report") -> Facts:
    shares = time_shares(report).items()
    facts = [(f"time in the {name}", f"{share:.0f}%") for name, share in shares]
    return facts + pacing_facts(report)


def pacing_facts(report: "Report") -> Facts:
    facts = []
    if timing := report.timing:
        sizes = (timing.batch_rows, "row"), (timing.batch_tokens, "token")
        if batch := ", ".join(counted(size, noun) for size, noun in sizes if size):
            facts.append(("batch size", f"up to {batch}"))
        if timing.concurrency:
            facts.append(("concurrency", str(timing.concurrency)))
    return facts


def comparison_facts(report: "Report") -> Facts:
    if not (comparison := report.comparison):
        return []
    share = _show_agreement(comparison.equal_predictions)
    return [
        ("equal to the local model", f"{share} of {comparison.examples:,} predictions"),
        ("largest difference", f"{comparison.max_difference:.2g}"),
    ]


def record_facts(run: "Run | None") -> Facts:
    if not run:
        return []
    given = ((name, value) for name, value in run.options.items() if value not in (None, [], {}))
    facts = {
        "data": run.data,
        "fingerprint": run.fingerprint,
        "options": ", ".join(f"{name}={_cut(str(one), _LONGEST_OPTION)}" for name, one in given),
        "checkpoint": run.checkpoint,
        "server": run.server,
        "server version": run.server_version,
        "started": run.started,
        "fastnn-client": run.client_version,
    }
    return [(name, value) for name, value in facts.items() if value]

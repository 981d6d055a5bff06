"""A report as a table for the terminal, and the wording that the page shares."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnn_client._reports.report import Report

_LISTED_VALUES = 10


def render_table(report: "Report") -> str:
    scores = [(name, show_score(value)) for name, value in report.metrics.items()]
    sections = [scores, run_facts(report), comparison_facts(report)]
    width = max(len(name) for section in sections for name, _ in section)
    blocks = [[f"{name:<{width}}  {value}" for name, value in rows] for rows in sections if rows]
    heading = [", ".join(filter(None, [report.model_name, *model_facts(report)]))]
    rule = "-" * min(max(len(line) for block in (heading, *blocks) for line in block), 72)
    lines = [line for block in (heading, *blocks) if any(block) for line in (rule, *block)]
    # A name from a server must not be able to send codes to the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines[1:])


def show_score(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) > 1 or value == 0 else f"{value:#.4g}"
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


def model_facts(report: "Report") -> list[str]:
    version = report.model_version and f"version {report.model_version}"
    protocol = {"grpc": "gRPC", "http": "HTTP"}.get(report.protocol, report.protocol)
    return [fact for fact in (version, report.task, protocol and f"over {protocol}") if fact]


def run_facts(report: "Report") -> list[tuple[str, str]]:
    facts = [("examples", f"{report.examples:,}")]
    if report.truncated:
        facts.append(("cut to fit the model", f"{report.truncated:,}"))
    facts.append(("time", show_duration(report.seconds * 1000)))
    facts.append(("examples a second", f"{report.throughput:,.1f}"))
    if latency := report.latency:
        points = {"p50": latency.p50_ms, "p90": latency.p90_ms, "p99": latency.p99_ms}
        facts += [(f"latency {name}", show_duration(value)) for name, value in points.items()]
    return facts


def comparison_facts(report: "Report") -> list[tuple[str, str]]:
    if not (comparison := report.comparison):
        return []
    share = comparison.equal_predictions
    # One example in a million that differs must not show as 100%.
    share = share if share == 100 else min(share, 99.99)
    return [
        ("equal to the local model", f"{share:.2f}% of {comparison.examples:,} predictions"),
        ("largest difference", f"{comparison.max_difference:.2g}"),
    ]

"""A report as one HTML page. The templates escape every value."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

from fastnn_client._reports import wording

if TYPE_CHECKING:
    from fastnn_client._reports.report import ConfusionMatrix, Latency, Report

_MATRIX_LABELS = 20  # more do not fit the page, which then lists the commonest confusions
_LISTED_CONFUSIONS = 15
_AXIS_LABELS = 5


def render_template(name: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("fastnn_client._reports", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"score": wording.show_score, "duration": wording.show_duration}
    return environment.get_template(name).render(values, wording=wording)


def render_page(report: "Report") -> str:
    confusion = report.confusion
    fits = confusion is not None and len(confusion.labels) <= _MATRIX_LABELS
    return render_template(
        "evaluation.html",
        report=report,
        bars=_bars(report.latency) if report.latency else [],
        matrix=confusion if fits else None,
        confusions=_commonest(confusion) if confusion and not fits else [],
    )


def _bars(latency: "Latency") -> list[dict[str, Any]]:
    tallest = max(latency.counts, default=0) or 1
    step = -(-len(latency.counts) // _AXIS_LABELS)
    bins = zip(pairwise(latency.edges_ms), latency.counts, strict=False)
    return [
        {"low": low, "high": high, "count": n, "share": n / tallest, "labelled": place % step == 0}
        for place, ((low, high), n) in enumerate(bins)
    ]


def _commonest(confusion: "ConfusionMatrix") -> list[tuple[int, str, str]]:
    cells = [
        (count, expected, predicted)
        for expected, row in zip(confusion.labels, confusion.counts, strict=False)
        for predicted, count in zip(confusion.labels, row, strict=False)
        if count and predicted != expected
    ]
    return sorted(cells, key=lambda cell: -cell[0])[:_LISTED_CONFUSIONS]

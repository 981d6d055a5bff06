"""Results as Markdown tables and as a chart."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.measuring import Results
from benchmarks.targets import TARGETS

_CHARTED = {
    "texts_free_bert": "Short texts, BERT's tokenizer",
    "texts_free_roberta": "Short texts, RoBERTa's tokenizer",
    "small": "One small request",
    "large": "19 MB, there and back",
    "strings": "4,096 strings, there and back",
    "questions": "XQuAD",
}


def costs_table(work: str, results: Results) -> str:
    notes = list(dict.fromkeys(note for rounds in results.values() for note in rounds[0].notes))
    rows = [
        [
            name,
            _spread([one.wall_ms for one in rounds]),
            _spread([one.cpu_ms for one in rounds]),
            _spread([one.added_mb for one in rounds]) if rounds[0].peak_mb else "",
            *(
                _spread([one.notes[note] for one in rounds]) if note in rounds[0].notes else ""
                for note in notes
            ),
        ]
        for name, rounds in results.items()
    ]
    return _table([work, "Wall, ms", "Client CPU, ms", "Peak memory added, MB", *notes], rows)


def targets_table(results: Mapping[str, Results]) -> str:
    rows = [
        [t.title, t.bounds, _spread(t.values(own)), "met" if t.is_met(own) else "**missed**"]
        for t in TARGETS
        if (own := results.get(t.work))
    ]
    return _table(["Work", "Target", "Reached", ""], rows)


def draw_chart(results: Mapping[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    works = [work for work in _CHARTED if work in results]
    heights = [len(results[work]) + 1 for work in works]
    figure = Figure(figsize=(8, 0.27 * sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(works), height_ratios=heights, squeeze=False)[:, 0]
    for work, panel in zip(works, panels, strict=True):
        scale, unit = (1e3, "s") if work.startswith(("questions", "texts")) else (1, "ms")
        times = {
            n: median(r.wall_ms for r in rounds) / scale for n, rounds in results[work].items()
        }
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = ["#00796b" if name.startswith("ours") else "#b0bec5" for name in names]
        bars = panel.barh(names, [times[name] for name in names], color=colours)
        panel.bar_label(bars, [f"{_number(times[name])} {unit}" for name in names], padding=3)
        panel.set_title(_CHARTED[work], loc="left", fontweight="bold")
        panel.margins(x=0.12)
        panel.xaxis.set_visible(False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Median wall time; shorter is better")
    figure.savefig(path, dpi=110)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def _spread(values: Sequence[float]) -> str:
    """The median, then the least and the most."""
    low, high = _number(min(values)), _number(max(values))
    return _number(median(values)) + (f" ({low} to {high})" if low != high else "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)

"""Where the marks of the latency plot go, in percent of its width and height."""

import math
from typing import TYPE_CHECKING, NamedTuple

from fastnn_client._reports.load_wording import name_level
from fastnn_client._reports.wording import show_duration

if TYPE_CHECKING:
    from fastnn_client._reports.load_report import LoadReport

_LOGARITHMIC_PAST = 20  # times the lowest latency


class Point(NamedTuple):
    x: float
    y: float
    level: str
    description: str


class Plot(NamedTuple):
    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    target: float | None
    logarithmic: bool

    @property
    def labelled(self) -> list[Point]:
        """The points of the top line whose labels do not run into each other."""
        kept: list[Point] = []
        for point in self.lines["p99"]:
            if all(abs(point.x - one.x) > 12 or abs(point.y - one.y) > 4 for one in kept):
                kept.append(point)
        return kept


def plot(report: "LoadReport") -> Plot | None:
    levels = [level for level in report.levels if level.p50_ms]
    if not levels:
        return None
    levels.sort(key=lambda level: level.rate or level.concurrency or 0)
    lines = {p: [getattr(level, f"{p}_ms") for level in levels] for p in ("p50", "p90", "p99")}
    target = report.p99_target_ms
    times = [*lines["p50"], *lines["p99"], *filter(None, [target])]
    xs = _even_ticks(max(level.throughput for level in levels) or 1)
    logarithmic = max(times) > _LOGARITHMIC_PAST * min(times)
    if logarithmic:
        low, high = math.floor(math.log10(min(times))), math.ceil(math.log10(max(times)))
        ys = [10.0**power for power in range(low, high + 1)]
    else:
        ys = _even_ticks(max(times))

    def x(throughput: float) -> float:
        return round(100 * throughput / xs[-1], 2)

    def y(time: float) -> float:
        share = math.log(time / ys[0], ys[-1] / ys[0]) if logarithmic else time / ys[-1]
        return round(100 - 100 * share, 2)

    return Plot(
        lines={
            name: [
                Point(
                    x(level.throughput),
                    y(time),
                    name_level(level),
                    f"{name} {show_duration(time)} at {level.throughput:,.1f} examples a second",
                )
                for level, time in zip(levels, own, strict=True)
            ]
            for name, own in lines.items()
        },
        x_ticks=[(x(tick), f"{tick:,.7g}") for tick in xs],
        y_ticks=[(y(t), f"{t:g} ms" if t < 1000 else f"{t / 1000:g} s") for t in ys],
        target=y(target) if target else None,
        logarithmic=logarithmic,
    )


def _even_ticks(highest: float) -> list[float]:
    """Up to six round numbers from 0, the last one above `highest`."""
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if 5 * unit * times > highest)
    return [step * number for number in range(int(highest / step) + 2)]

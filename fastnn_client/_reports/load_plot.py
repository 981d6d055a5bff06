"""Where the marks of the latency plot go, in percent of its width and height."""

import math
from typing import TYPE_CHECKING, NamedTuple

from fastnn_client._reports.load_wording import by_name, name_level, size_of
from fastnn_client._reports.wording import show_duration

if TYPE_CHECKING:
    from fastnn_client._reports.load_report import Level, LoadReport

_LOGARITHMIC_PAST = 20  # times the lowest latency


class Point(NamedTuple):
    x: float
    y: float
    level: str
    description: str


class Line(NamedTuple):
    model: str
    percentile: str
    is_other: bool
    points: list[Point]


class Plot(NamedTuple):
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    target: float | None
    logarithmic: bool

    @property
    def labelled(self) -> list[Point]:
        """The points of the top lines whose labels do not run into each other."""
        kept: list[Point] = []
        for point in (
            one for line in self.lines if line.percentile == "p99" for one in line.points
        ):
            if all(abs(point.x - one.x) > 12 or abs(point.y - one.y) > 4 for one in kept):
                kept.append(point)
        return kept


def plot(report: "LoadReport") -> Plot | None:
    models = {
        name: sorted((level for level in own.levels if level.p50_ms), key=size_of)
        for name, own in by_name(report).items()
    }
    if not (levels := [level for own in models.values() for level in own]):
        return None
    target = report.p99_target_ms
    times = [time for level in levels for time in (level.p50_ms, level.p99_ms, target) if time]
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

    def point(model: str, level: "Level", percentile: str) -> Point:
        time, speed = getattr(level, f"{percentile}_ms"), level.throughput
        said = f"{model} {percentile} {show_duration(time)} at {speed:,.1f} examples a second"
        return Point(x(speed), y(time), name_level(level), said.strip())

    return Plot(
        lines=[
            Line(model, shown, place > 0, [point(model, level, shown) for level in own])
            for place, (model, own) in enumerate(models.items())
            for shown in (("p50", "p99") if report.against else ("p50", "p90", "p99"))
        ],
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

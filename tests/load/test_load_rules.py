"""The parts of the load test that need no server."""

from dataclasses import replace
from itertools import takewhile

import numpy as np
import pytest
from reports.test_report import Page
from scipy import stats

from fastnn_client._load.levels import client_was_busy, have_settled
from fastnn_client._load.plan import meets, search
from fastnn_client._load.traffic import poisson_times
from fastnn_client._load.window import Window
from fastnn_client._load.workload import Produced
from fastnn_client._reports.load_report import Level, LoadReport
from fastnn_client._reports.server_times import ServerTimes


def test_arrivals_are_poissons_and_each_window_gets_its_number():
    times = np.array(list(takewhile(lambda time: time < 21, poisson_times(200, 1, 5))))
    assert np.histogram(times, [0, 1, 6, 11, 16, 21])[0].tolist() == [200, *[1000] * 4]
    assert stats.kstest(np.diff(times), "expon", (0, 1 / 200)).pvalue > 0.01


def queueing(rate, **facts):
    """A server of 100 requests a second, whose p99 is 50 ms at a rate of 80."""
    p99 = 1000 / (100 - rate) if rate < 100 else 9000
    times = {"p50_ms": p99 / 4, "p90_ms": p99 / 2, "p99_ms": p99}
    return Level(rate=rate, throughput=min(rate, 100), requests=500, seconds=5, **times, **facts)


@pytest.mark.parametrize("first", [0.5, 40, 300])
def test_the_search_ends_within_a_tenth_of_the_highest_rate(first):
    assert 80 / 1.1 <= max(one.rate for one in search(queueing, first, 50) if meets(one, 50)) <= 80


def test_the_search_is_bounded_and_counts_errors_and_overload_as_misses():
    assert [level.rate for level in search(queueing, 40, 1)] == [40, 20, 10, 5]
    assert len(list(search(queueing, 0.001, 1e9))) == 14
    assert not meets(queueing(5, errors=1), 50) and not meets(queueing(5, overloaded=True), 50)
    assert meets(queueing(5, empty_answers=5), 50) and not meets(queueing(5, empty_answers=6), 50)


@pytest.mark.parametrize(
    ("answers", "milliseconds", "settled"),
    [
        ((100, 100), (20, 20), False),
        ((10, 95, 100, 105), (90, 21, 20, 19), True),
        ((80, 100, 120), (20, 20, 20), False),
        ((100, 100, 100), (20, 24, 28), False),
        ((0, 0, 0), (20, 20, 20), False),
    ],
)
def test_figures_settle_when_three_windows_agree(answers, milliseconds, settled):
    windows = [Window(seconds=1, answered=count) for count in answers]
    for window, time in zip(windows, milliseconds, strict=True):
        for _ in range(window.answered):
            window.latencies.add(time / 1000)
    assert have_settled(windows, lambda window: window.answered) == settled


def test_a_requests_clock_starts_when_it_was_due():
    (window := Window()).add(due=1.0, sent=1.5, pieces=[1.6], ended=1.7, outcome=Produced())
    times = window.first_pieces.summary().p50_ms, window.latencies.summary().p50_ms
    assert (*times, window.late) == pytest.approx((600, 700, 1))


def test_the_report_says_what_limited_it_and_plots_each_level():
    levels = queueing(50), queueing(80, client_limited=True), queueing(200, overloaded=True)
    report = LoadReport(levels=levels, p99_target_ms=50, highest_rate=80, model_name="<b>")
    page = Page(report.to_html())
    for text in str(report), report.to_markdown(), report._repr_html_(), "\n".join(page.texts):
        assert "At rate 80: the client was the limit" in text and "At rate 200: overloaded" in text
        assert "met a p99 of 50 ms: 80 requests a second" in text
    marks = [(mark["cx"], mark["cy"]) for tag, mark in page.tags if tag == "circle"]
    assert (len(marks), marks[-3]) == (9, ("33.33%", "67.47%"))  # 50 of 150; 20 in 1 to 10,000
    assert "b" not in dict(page.tags)
    assert "concurrency" not in report.to_dict()["levels"][0]


def test_two_models_share_one_table_and_one_plot():
    other = LoadReport(levels=(queueing(20), queueing(90)), p99_target_ms=50, model_name="old")
    ours = replace(other, levels=(queueing(50),), highest_rate=50, model_name="new", against=other)
    rows = [line.split()[:3] for line in str(ours).splitlines()[2:6]]
    assert [" ".join(row) for row in rows[1:]] == ["20 old 20.0", "50 new 50.0", "90 old 90.0"]
    assert "new: The highest rate" in str(ours) and "old: No rate" in ours.to_markdown()
    page = Page(ours.to_html())
    assert [tag for tag, _ in page.tags if tag in ("svg", "table")] == ["svg", "table"]
    assert "old p99 100 ms at 90.0 examples a second" in page.texts
    assert ours.to_dict()["against"]["levels"][1]["rate"] == 90
    assert "the other old" in str(replace(other, against=other))


def test_a_level_without_answers_has_no_latency():
    failed = Level(concurrency=1, throughput=0, requests=3, errors=3, first_error="no", seconds=1)
    report = LoadReport(levels=(failed,))
    assert report.to_dict()["levels"][0]["p99_ms"] is None
    assert "3 requests failed. The first: no" in report.to_html()


@pytest.mark.parametrize(
    ("cpu", "server_ms", "limited"),
    [(0.9, None, True), (0.6, None, False), (0.6, 2, True), (0.6, 9, False), (0.1, 2, False)],
)
def test_a_busy_client_is_told_from_a_busy_or_distant_server(cpu, server_ms, limited):
    window = Window(seconds=1, cpu_seconds=cpu, answered=1000, answer_seconds=10)
    server = server_ms and ServerTimes(1000, queue_ms=0, compute_ms=server_ms, batch_size=1)
    assert client_was_busy(window, server) == limited

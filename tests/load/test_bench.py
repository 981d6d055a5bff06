"""The load test, on a real Triton. Times have only the lower bounds that the models' sleep sets."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from cli.conftest import fastnn  # noqa: F401
from client.zoo import write_rows
from server_watch import watched

from fastnn_client import AccessDenied, FastNNClient, InputError, LocalTriton, ServerError, bench
from fastnn_client._load import levels
from fastnn_client.processors import Processor, TextGenerationProcessor, TextToSpeechProcessor

SLEEP_MS, FAILS = 20, 666
EXAMPLES = [{"x": -SLEEP_MS}] * 10


class Numbers(Processor):
    encoded = 0

    def encode(self, example):
        Numbers.encoded += 1
        return {"x": np.array([int(example["x"])], np.int32)}

    def decode(self, outputs, rows):
        raise AssertionError("a load test decodes nothing")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = shutil.copytree(
        Path(__file__).parent / "models", tmp_path_factory.mktemp("load") / "r"
    )
    write_rows(repository)
    write_rows(
        repository, "full", extra="dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    )
    with watched(LocalTriton(repository)) as triton:
        yield triton


@pytest.fixture(params=["grpc", "http"])
def connect(server, request):
    return lambda model: FastNNClient(getattr(server, f"{request.param}_url"), model)


def run(client, examples=EXAMPLES, processor=None, **load):
    with client:
        report = bench(client, examples, processor or Numbers(), progress=False, **load)
    assert not [thread for thread in threading.enumerate() if thread.name == "fastnn-bench"]
    return report


def test_concurrency_fills_the_queue_and_examples_are_encoded_once(connect):
    Numbers.encoded = 0
    alone, four = run(connect("rows"), concurrency=[1, 4], seconds=0.3, batch_size=2).levels
    assert Numbers.encoded == len(EXAMPLES)
    for level in alone, four:
        assert SLEEP_MS <= level.p50_ms <= level.p90_ms <= level.p99_ms
        assert (level.errors, level.batch_size, level.rate) == (0, 2, None)
        assert level.compute_ms >= SLEEP_MS
        assert 0 < level.throughput <= 1.2 * 2 * 1000 / SLEEP_MS
    assert four.queue_ms > alone.queue_ms


def test_overload_shows_in_the_latency_even_if_requests_wait_in_the_client(server, monkeypatch):
    monkeypatch.setattr("fastnn_client._load.traffic.MOST_IN_FLIGHT", 2)
    (level,) = run(FastNNClient(server.grpc_url, "rows"), rate=500, seconds=0.5).levels
    assert level.overloaded and level.client_limited
    assert level.p99_ms > 300  # timed from their sending, none would take much over 40 ms
    assert level.throughput < 60


def test_failures_are_counted_and_not_retried(connect):
    report = run(connect("full"), concurrency=8, seconds=0.3)
    assert 0 < report.levels[0].errors <= report.levels[0].requests
    assert "maximum queue size" in str(report)


def test_a_model_that_answers_nothing_gets_no_load(connect):
    with pytest.raises(ServerError, match="no load was sent.*unlucky"):
        run(connect("rows"), [{"x": FAILS}])


def test_without_a_length_a_level_runs_in_windows_up_to_its_limit(server, monkeypatch):
    monkeypatch.setattr(levels, "_SHORTEST_WINDOW", 0.1)
    monkeypatch.setattr(levels, "_ANSWERS_A_WINDOW", 3)
    monkeypatch.setattr(levels, "_LONGEST_LEVEL", 0.5)
    monkeypatch.setattr(levels, "_TOLERANCE", -1)
    assert run(FastNNClient(server.grpc_url, "rows"), concurrency=1).levels[0].stable is False
    monkeypatch.setattr(levels, "_LONGEST_LEVEL", 60)
    monkeypatch.setattr(levels, "_TOLERANCE", 10)
    (level,) = run(FastNNClient(server.grpc_url, "rows"), concurrency=1).levels
    assert level.stable and level.requests >= 9


def test_streams_of_text_and_of_speech(connect):
    load = {"examples": ["Hello."], "concurrency": 1, "seconds": 0.2}
    (text,) = run(connect("talker"), processor=TextGenerationProcessor(), **load).levels
    assert 10 <= text.first_piece_p50_ms < text.p50_ms
    assert text.gap_p99_ms > 0 and text.real_time_factor is None
    assert text.tokens_per_second == pytest.approx(8 * text.throughput)
    (speech,) = run(connect("voice"), processor=TextToSpeechProcessor(), **load).levels
    assert speech.real_time_factor == pytest.approx(1 / speech.throughput)  # a second each
    assert speech.tokens_per_second is None


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"concurrency": 0}, "concurrency must be a whole number from 1 to 1,000"),
        ({"concurrency": []}, "1 to 50 levels"),
        ({"rate": [5, float("nan")]}, "rate must be a number"),
        ({"concurrency": 2, "p99": 50}, "give a concurrency, or else"),
        ({"seconds": float("inf")}, "seconds must be a number"),
        ({"batch_size": 5}, "at most 4 rows"),
        ({"examples": []}, "no examples"),
    ],
)
def test_bad_arguments(server, load, message):
    with pytest.raises(InputError, match=message):
        run(FastNNClient(server.grpc_url, "rows"), **load)


def test_the_command(server, fastnn, tmp_path):  # noqa: F811
    (tmp_path / "numbers.csv").write_text(f"x,note\n{-SLEEP_MS},a\n{FAILS},b\n")
    command = ["bench", "numbers.csv", "--url", server.http_url, "--model", "rows"]
    command += ["--task", f"{__name__}:Numbers", "--seconds", 0.3]
    done = fastnn(*command, "--rate", "20,30", "--p99", 5000, "--json", "--report", "load.html")
    report = json.loads(done.out)
    assert [level["rate"] for level in report["levels"]] == [20, 30]
    assert report["levels"][0].keys() >= {"throughput", "p50_ms", "p99_ms", "queue_ms", "errors"}
    assert report["highest_rate"] is None  # as every other request fails
    assert report["run"]["data"] == "numbers.csv"
    assert "Latency against throughput" in (tmp_path / "load.html").read_text("utf-8")
    assert "numbers with commas" in fastnn(*command, "--concurrency", "1;4").failure()


def test_closed_statistics_leave_only_the_servers_figures_out(server, monkeypatch):
    def refuse(*arguments, **options):
        raise AccessDenied("statistics are restricted")

    client = FastNNClient(server.grpc_url, "rows")
    monkeypatch.setattr(type(client.server), "statistics", refuse)
    report = run(client, concurrency=1, seconds=0.1)
    assert report.levels[0].queue_ms is None and report.levels[0].p50_ms >= SLEEP_MS
    assert "gave no statistics" in str(report)

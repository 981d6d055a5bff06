"""The load test, on a real Triton. No slowness of the machine can break a bound that it checks."""

import gc
import json
import shutil
import threading
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import pytest
import torch
from cli.conftest import fastnn  # noqa: F401
from client.zoo import write_rows
from server_watch import watched

from fastnn_client import (
    AccessDenied,
    FastNNClient,
    InputError,
    LocalTriton,
    ServerError,
    bench,
    evaluate,
)
from fastnn_client.processors import Processor, TextGenerationProcessor, TextToSpeechProcessor

SLEEP_MS, FAILS = 20, 666
EXAMPLES = [{"x": -SLEEP_MS}] * 10
# It waits for a whole batch, so a request that comes alone spends this long in its queue.
WAIT_MS = 100
PATIENT = f"""dynamic_batching {{
    preferred_batch_size: [4] max_queue_delay_microseconds: {1000 * WAIT_MS} }}"""


class Numbers(Processor):
    encoded = 0

    def encode(self, example):
        Numbers.encoded += 1
        return {"x": np.array([int(example["x"])], np.int32)}

    def decode(self, outputs, rows):
        raise AssertionError("a load test decodes nothing")


class Nothing:
    def update(self, predictions, targets):
        pass

    def compute(self):
        return 0


def write_ensemble(repository, name, step):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(
        f"""platform: "ensemble" max_batch_size: 4
        input {{ name: "x" data_type: TYPE_INT32 dims: [-1] }}
        output {{ name: "rows" data_type: TYPE_INT32 dims: [-1] }}
        ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1
            input_map {{ key: "x" value: "x" }} output_map {{ key: "rows" value: "rows" }} }} }}"""
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = shutil.copytree(
        Path(__file__).parent / "models", tmp_path_factory.mktemp("load") / "r"
    )
    shutil.copytree(repository / "talker", repository / "with_min_tokens")
    write_rows(repository)
    write_rows(
        repository, "full", extra="dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    )
    write_rows(repository, "cached", extra="response_cache { enable: true }")
    write_rows(repository, "patient", extra=PATIENT)
    write_ensemble(repository, "inner", "patient")
    write_ensemble(repository, "outer", "inner")
    write_ensemble(repository, "around_cached", "cached")
    cache = ["--cache-config", "local,size=1048576"]
    with watched(LocalTriton(repository, server_args=cache)) as triton:
        yield triton


@pytest.fixture(params=["grpc", "http"])
def connect(server, request):
    return lambda model: FastNNClient(getattr(server, f"{request.param}_url"), model)


def run(client, examples=EXAMPLES, processor=None, **load):
    with client:
        report = bench(client, examples, processor or Numbers(), progress=False, **load)
    assert not [thread for thread in threading.enumerate() if thread.name == "fastnn-bench"]
    return report


def test_each_level_is_measured_and_examples_are_encoded_once(connect):
    Numbers.encoded = 0
    alone, four = run(connect("rows"), concurrency=[1, 4], seconds=0.3, batch_size=2).levels
    assert Numbers.encoded == len(EXAMPLES)
    for level in alone, four:
        assert SLEEP_MS <= level.p50_ms <= level.p90_ms <= level.p99_ms
        assert (level.errors, level.batch_size, level.rate) == (0, 2, None)
        assert level.compute_ms >= SLEEP_MS
        assert 0 < level.throughput <= level.concurrency * 2 * 1000 / SLEEP_MS
        assert level.cache_hits == level.empty_answers == 0


def test_an_ensembles_queue_and_batches_are_those_of_its_steps(connect):
    (alone,) = run(connect("outer"), concurrency=1, seconds=0.1).levels
    assert alone.queue_ms >= WAIT_MS and alone.compute_ms >= SLEEP_MS


def test_so_are_its_batch_size_and_the_shares_of_an_evaluation(server):
    assert (
        run(FastNNClient(server.grpc_url, "outer"), concurrency=4, seconds=0.1).levels[0].batch_size
        > 1
    )
    batches = [(torch.zeros(1, 1, dtype=torch.int32), torch.zeros(1))] * 2
    with FastNNClient(server.grpc_url, "outer") as client:
        report = evaluate(client, batches, metrics=Nothing(), concurrency=1, progress=False)
    assert report.timing.queue / 100 * report.seconds >= 0.5 * WAIT_MS / 1000


@pytest.mark.parametrize("model", ["cached", "around_cached"])
def test_cache_hits_are_counted_apart_and_flatter_nothing(server, model):
    report = run(FastNNClient(server.grpc_url, model), rate=100, p99=5000, seconds=0.2)
    (level,) = report.levels
    assert level.cache_hits == level.requests
    assert (level.throughput, level.p50_ms, report.highest_rate) == (0, None, None)
    assert "Turn off response_cache" in report.to_html()


def test_empty_answers_are_counted_apart_and_flatter_nothing(connect):
    prompts, processor = ["Hello.", "Hush."], TextGenerationProcessor()
    report = run(connect("talker"), prompts, processor, concurrency=4, seconds=0.2)
    (level,) = report.levels
    assert 0 < level.empty_answers < level.requests and not level.errors
    assert level.p50_ms >= 40 and level.answer_tokens == 8
    assert "some answers were empty" in str(report)


def test_a_rate_beyond_the_model_is_an_overload(server):
    (level,) = run(FastNNClient(server.grpc_url, "rows"), rate=250, seconds=0.2).levels
    assert level.overloaded and level.p99_ms > 10 * SLEEP_MS


def test_failures_are_counted_and_not_retried(connect):
    report = run(connect("full"), concurrency=16, seconds=0.3)
    assert 0 < report.levels[0].errors <= report.levels[0].requests
    assert "maximum queue size" in str(report)


def test_a_model_that_answers_nothing_gets_no_load(connect):
    with pytest.raises(ServerError, match="no load was sent.*unlucky"):
        run(connect("rows"), [{"x": FAILS}])


@pytest.mark.full
def test_without_a_length_a_level_runs_for_three_windows_or_more(server):
    (level,) = run(FastNNClient(server.grpc_url, "rows"), concurrency=1).levels
    assert level.seconds >= (3 if level.stable else 29)


def test_the_callers_context_reaches_every_request(server):
    tenant, seen = ContextVar("tenant", default="nobody"), set()
    tenant.set("alice")
    client = FastNNClient(server.http_url, "rows", headers=lambda: seen.add(tenant.get()) or {})
    run(client, rate=50, seconds=0.1)
    assert seen == {"alice"}


def test_streams_of_text_and_of_speech(connect):
    load = {"examples": ["Hello."], "concurrency": 1, "seconds": 0.2}
    (text,) = run(connect("talker"), processor=TextGenerationProcessor(), **load).levels
    assert 10 <= text.first_piece_p50_ms <= text.p50_ms and text.compute_ms is None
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
        ({"answer_tokens": 8}, "for text-generation only"),
        ({"prompt_tokens": 8}, "or else prompt_tokens"),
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


def test_another_model_gets_the_same_test_and_the_callers_gc_is_left_alone(server, monkeypatch):
    for name in "freeze", "unfreeze", "disable", "set_threshold":
        monkeypatch.setattr(gc, name, lambda *_: pytest.fail("the process is the caller's"))
    with FastNNClient(server.http_url, "patient") as other:
        load = {"concurrency": 1, "seconds": 0.1, "against": other}
        report = run(FastNNClient(server.grpc_url, "rows"), iter(EXAMPLES), **load)
    assert (report.model_name, report.against.model_name) == ("rows", "patient")
    assert report.against.levels[0].p50_ms >= WAIT_MS
    assert (report.against.examples, report.against.run.fingerprint) == (10, report.run.fingerprint)


def test_language_models_at_chosen_lengths_need_no_file(server, fastnn, tmp_path):  # noqa: F811
    (tmp_path / "load.md").touch()
    command = ["bench", "--url", server.grpc_url, "--model", "with_min_tokens", "--seconds", 0.1]
    lengths = ["--prompt-tokens", 30, "--answer-tokens", 12, "--concurrency", 1]
    done = fastnn(*command, *lengths, "--against", "talker", "--json", "--report", "load.md")
    report = json.loads(done.out)
    (ours,), (theirs,) = report["levels"], report["against"]["levels"]
    assert (ours["prompt_tokens"], ours["answer_tokens"], report["notes"]) == (30, 12, [])
    assert (theirs["answer_tokens"], theirs["errors"]) == (8, 0)
    assert "talker:1: The answers had 8 tokens on average, not 12" in (
        tmp_path / "load.md"
    ).read_text("utf-8")
    assert "or else --prompt-tokens" in fastnn(*command).failure()


def test_closed_statistics_leave_only_the_servers_figures_out(server, monkeypatch):
    def refuse(*arguments, **options):
        raise AccessDenied("statistics are restricted")

    client = FastNNClient(server.grpc_url, "rows")
    monkeypatch.setattr(type(client.server), "statistics", refuse)
    report = run(client, concurrency=1, seconds=0.1)
    assert report.levels[0].queue_ms is None and report.levels[0].p50_ms >= SLEEP_MS
    assert "gave no statistics" in str(report)

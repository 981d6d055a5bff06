import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

PREDICT = [sys.executable, "-m", "fastnn_client", "predict"]


def records(text):
    assert text.endswith("\n")
    return [json.loads(line) for line in text.splitlines()]


def test_lines_follow_the_input_and_match_the_pipeline(fastnn, server, reviews):
    path, expected = reviews
    command = ["predict", path, "--model", "classifier", "--url", server.grpc_url]
    found = records(fastnn(*command, "--batch-tokens", 32).out)
    assert [one["source"] for one in found] == [f"{path}:{line}" for line in range(2, 42)]
    for one, reference in zip(found, expected, strict=True):
        assert {key: one[key] for key in reference} == pytest.approx(reference, abs=1e-4)
    assert fastnn(*command, "--limit", 3, "-o", "out.jsonl").out == ""
    assert [one["text"] for one in records(Path("out.jsonl").read_text())] == [
        one["text"] for one in expected[:3]
    ]


@pytest.mark.parametrize(
    ("model", "example", "keys"),
    [
        ("answerer", {"question": "film", "context": "good"}, "question answer score start end"),
        ("tagger", {"text": "good\u2028film\x85\x1b"}, "text entities"),
        ("tagger", {"tokens": ["good"]}, "tokens entities tags"),
        ("embedder", {"text": "good"}, "text embedding"),
        ("embedder", {"text": "good", "text_pair": "bad"}, "text text_pair similarity"),
        ("classifier", {"text": "é", "label": "unheard of"}, "text label score scores"),
    ],
)
def test_the_keys_of_format_1(fastnn, server, model, example, keys):
    Path("a.jsonl").write_text(json.dumps({"id": 7, **example}))
    (found,) = records(fastnn("predict", "a.jsonl", "--model", model, "--url", server.http_url).out)
    first = keys.split()[0]
    assert list(found) == ["id", *keys.split()]
    assert (found["id"], found[first]) == (7, example[first])


def test_nothing_is_overwritten_by_mistake(fastnn, server):
    Path("a.txt").write_text("good film\n")
    Path("old.jsonl").write_text("old\n")
    Path("link.txt").symlink_to("a.txt")
    os.link("a.txt", "hard.txt")
    command = ["predict", "a.txt", "--url", server.http_url, "--model"]
    for name in ("./a.txt", "link.txt", "hard.txt"):
        assert "would overwrite input" in fastnn(*command, "classifier", "-o", name).failure()
    with Path("a.txt").open("a") as itself:
        run = subprocess.run([*PREDICT, *command[1:], "classifier"], stdout=itself, check=False)
    assert run.returncode == 1
    assert "missing" in fastnn(*command, "missing", "-o", "old.jsonl").failure()
    assert (Path("a.txt").read_text(), Path("old.jsonl").read_text()) == ("good film\n", "old\n")


def test_a_full_disk_leaves_whole_lines(fastnn, server):
    Path("a.txt").write_text("very good film\n" * 2000)
    limits, room = resource.getrlimit(resource.RLIMIT_FSIZE), 200_000
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        run = fastnn("predict", "a.txt", "-m", "classifier", "-u", server.grpc_url, "-o", "o.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (run.code, "File too large" in run.err, "--resume" in run.err) == (1, True, True)
    sources = [one["source"] for one in records(Path("o.jsonl").read_text())]
    assert sources == [f"a.txt:{line + 1}" for line in range(len(sources))]


def test_ctrl_c_is_quiet_and_leaves_whole_lines_and_no_process(tmp_path, classifier):
    data, output = tmp_path / "many.txt", tmp_path / "out.jsonl"
    data.write_text("very good film\n" * 300_000)
    command = [*PREDICT, data, "--model", classifier, "-o", output]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A job in the background would otherwise inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        try:
            while process.poll() is None and not (output.exists() and output.stat().st_size):
                time.sleep(0.05)
            children = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert not any(
        noise in errors for noise in ("Traceback", "Warning", "Loading weights", "error")
    )
    assert children
    assert not psutil.wait_procs(children, timeout=10)[1]
    sources = [one["source"] for one in records(output.read_text())]
    assert sources == [f"{data}:{line + 1}" for line in range(len(sources))]
    assert len(sources) < 300_000

"""The scripts in examples/, run as a user runs them."""

import io
import os
import re
import signal
import subprocess
import sys
import wave
from pathlib import Path

import pytest
from PIL import Image
from serving.picture_server import picture_server

from fastnn_client import LocalTriton

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments, code=0):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stderr
    assert "Warning" not in done.stderr
    return done


def test_simple_callback():
    done = run("simple_callback.py", "-v")
    assert done.stdout.splitlines()[15] == "15 + 1 = 16    15 - 1 = 14"
    assert "INPUT0 INT32 [1, 16]" in done.stderr


def test_simple_callback_reports_its_timeout():
    with LocalTriton(models=["simple"]) as server:
        os.kill(server.pid, signal.SIGSTOP)
        done = run("simple_callback.py", "-u", server.grpc_url, "-t", 0.5, code=1)
    assert done.stderr == "RequestTimeout: no answer within 0.5 s\n"


def test_question_answering():
    shown = run("question_answering.py").stdout
    assert "What is a starter made of?\n    flour and water" in shown
    assert float(re.search(r"f1\D+([\d.]+)", shown)[1]) > 90


@pytest.mark.full
def test_image_question():
    picture = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(picture, "PNG")
    with picture_server(picture.getvalue()) as (url, requested):
        flags = ["--prompt", "What colour is this?", "--max-tokens", 12, "--top-k", 1, "--seed", 1]
        shown = run("image_question.py", "--image_url", f"{url}/picture", *flags).stdout
    prompt, completion, total = map(int, re.findall(r"tokens: (\d+)", shown))
    assert "red" in shown.lower()
    assert (requested, prompt + completion) == (["/picture"], total)


@pytest.mark.full
def test_streaming_speech(tmp_path):
    shown = run("streaming_speech.py", "-o", tmp_path / "a.wav").stdout
    chunks = [float(seconds) for seconds in re.findall(r"([\d.]+) s of audio", shown)]
    with wave.open(str(tmp_path / "a.wav")) as wav:
        assert wav.getnframes() / wav.getframerate() == pytest.approx(sum(chunks), abs=0.02)
    assert len(chunks) == 2

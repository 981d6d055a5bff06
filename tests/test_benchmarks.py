"""The benchmarks still run, and notice a wrong answer. Nothing here judges a time."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full


def run(*arguments):
    command = [sys.executable, *arguments]
    root = Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


def test_contenders_agree_and_are_reported():
    done = run("-m", "benchmarks", "--only=stream", "--rounds=1")
    assert done.returncode == 0, done.stderr
    assert "| PyTriton, gRPC |" in done.stdout
    assert "| 3,000 chunks" in done.stdout


def test_a_wrong_answer_ends_the_run():
    code = """from functools import partial
from benchmarks.measuring import race
race({"liar": partial(partial, list, [[1, 3]])}, rounds=1, repeats=1, answer=[[1, 2]])"""
    assert run("-c", code).stderr.startswith("liar gave 2 values")

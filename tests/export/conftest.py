import runpy
import signal
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On tiny models, torch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def refusal(monkeypatch):
    """Run a command in this process, which has torch imported already, and give its error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            runpy.run_module("fastnn_client", run_name="__main__")
        return ending.value.code

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)

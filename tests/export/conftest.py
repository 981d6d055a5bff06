import runpy
import signal
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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

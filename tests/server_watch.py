"""A shared Triton that dies fails one test, shows its log, and is restarted for the next.

A fixture that outlives one test starts its server with `watched(LocalTriton(...))`.
"""

import re
from contextlib import contextmanager

import psutil
import pytest

from fastnn_client import FastNNError

_servers = []


@contextmanager
def watched(server):
    with server:
        _servers.append(server)
        try:
            yield server
        finally:
            _servers.remove(server)


def has_died(server):
    try:
        # A crashing Triton logs the signal, and then takes a while to print its stack and end.
        if re.search(rb"Signal \((6|11)\) received", server.log_path.read_bytes()[-20_000:]):
            return True
        return psutil.Process(server.pid).status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, FastNNError):  # the latter if a test left it stopped
        return True


def restart_dead_servers():
    """The end of each one's log."""
    logs = []
    for server in filter(has_died, _servers):
        logs.append(server.log_path.read_text(errors="replace")[-4000:])
        server.start()
    return logs


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:
        if logs := restart_dead_servers():
            pytest.fail("Triton died, and was restarted. Its log ends:\n" + "\n".join(logs), False)

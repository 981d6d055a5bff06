"""Triton 2.51 crashes when a gRPC cancel meets the end of its request. So calls get a grace."""

import asyncio
import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from client.driving import eventually
from client.internals import lengthen_grace

from fastnn_client import AsyncFastNNClient, FastNNClient, FastNNError, RequestTimeout


@pytest.fixture(params=[1, 3], ids=["sync", "async"])
def connect(request, connectors):
    return connectors[request.param]


@pytest.fixture
def short_stream(tmp_path, monkeypatch):
    """Parameters for a stream that ends well within the grace, and how the model saw it end."""
    journal = tmp_path / "journal"
    lengthen_grace(monkeypatch, 30)

    def ending():
        eventually(lambda: journal.exists() and len(journal.read_text().split()) > 1)
        return journal.read_text().split()[1]

    return {"count": 4, "pause": 0.04, "journal": str(journal)}, ending


def leave_the_loop(client, plan):
    for _ in client.stream(0, parameters=plan):
        break


def time_out(client, plan):
    client.describe()
    with pytest.raises(RequestTimeout):
        next(client.stream(0, parameters=plan | {"count": 1, "pause": 0.6}, timeout=0.05))


def close_the_client(client, plan):
    chunks = client.stream(0, parameters=plan)
    next(chunks)
    client.close()


def get_a_second_answer(client, plan):
    with pytest.raises(FastNNError, match="more than once"):
        list(client.map([0], parameters=plan))


@pytest.mark.parametrize("leave", [leave_the_loop, time_out, close_the_client, get_a_second_answer])
def test_a_call_that_ends_soon_is_not_cancelled(connect, zoo, short_stream, leave):
    plan, ending = short_stream
    leave(connect(zoo, "ticker"), plan)
    assert ending() == "ended"


def test_nor_is_it_when_its_task_is_cancelled_as_the_loop_ends(zoo, short_stream):
    plan, ending = short_stream

    async def main():
        chunks = AsyncFastNNClient(zoo.grpc_url, "ticker").stream(0, parameters=plan)
        await anext(chunks)
        reading = asyncio.ensure_future(anext(chunks))
        await asyncio.sleep(0)
        return reading

    asyncio.run(main())
    assert ending() == "ended"


def test_a_unary_call_that_stays_open_is_cancelled(connect, zoo, tmp_path):
    journal = tmp_path / "journal"
    client = connect(zoo, "rows")
    client.describe()
    with pytest.raises(RequestTimeout):
        client.request([[[1]]], parameters={"until_cancelled": str(journal)}, timeout=0.9)
    eventually(journal.exists)


@pytest.mark.full
def test_exit_waits_for_the_grace_and_then_cancels(zoo, tmp_path):
    program = f"""
import pytest
from client.internals import lengthen_grace
from fastnn_client import FastNNClient
lengthen_grace(pytest.MonkeyPatch(), 0.9)
client = FastNNClient({zoo.grpc_url!r}, "ticker")
long = client.stream(0, parameters=dict(count=9999, pause=0.02, journal="{tmp_path}/long"))
next(long)
short = client.stream(0, parameters=dict(count=3, pause=0.02, journal="{tmp_path}/short"))
next(short)
"""
    command, tests = [sys.executable, "-c", program], Path(__file__).parents[1]
    ended = subprocess.run(command, cwd=tests, capture_output=True, check=True)
    assert ended.stderr == b""
    assert (tmp_path / "short").read_text().split() == ["started", "ended"]
    eventually(lambda: "cancelled" in (tmp_path / "long").read_text())


@pytest.mark.full
@pytest.mark.parametrize("plan", [{"count": 3}, {"count": 0, "ending": "error"}])
def test_the_server_survives_streams_left_at_their_end(zoo, plan):
    with FastNNClient(zoo.grpc_url, "ticker", retries=0) as client:
        for _ in range(500):
            with contextlib.suppress(FastNNError):
                leave_the_loop(client, plan)
            assert len(list(client.stream(0))) == 3

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from client.driving import eventually
from client.internals import skipping_clock
from client.zoo import DECOUPLED, write_model

from fastnn_client import (
    AsyncFastNNClient,
    FastNNClient,
    FastNNError,
    InputError,
    LocalTriton,
    RequestTimeout,
    ServerError,
)


def ticks(chunks):
    return [int(chunk.tick) for chunk in chunks]


@pytest.fixture
def endless(tmp_path):
    """Parameters for a long stream, and a check that the model saw it cancelled early."""
    journal = tmp_path / "journal"

    def was_cancelled():
        eventually(lambda: journal.exists() and "cancelled" in journal.read_text())
        return int(journal.read_text().split()[-1]) < 100

    return {"count": 1000, "pause": 0.02, "journal": str(journal)}, was_cancelled


@pytest.mark.parametrize("ending", ["empty", "data"])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_every_chunk_comes_once_and_the_stream_ends(connect, zoo, count, ending):
    chunks = connect(zoo, "ticker").stream(5, parameters={"count": count, "ending": ending})
    assert ticks(chunks) == list(range(5, 5 + count))
    assert ticks(chunks) == []


@pytest.mark.parametrize("width", [1, 3])
def test_chunks_have_the_models_dtypes_and_shapes(connect, zoo, width):
    first = torch.tensor([[2**62], [-1]])
    chunk, *_ = connect(zoo, "ticker").stream(first, parameters={"width": width})
    assert torch.equal(chunk.tick, first)
    assert torch.equal(chunk.wave, torch.arange(4.0 * width).reshape(2, width, 2) / 3)
    only, *_ = connect(zoo, "ticker").stream(first, outputs=["tick"])
    assert list(only) == ["tick"]


@pytest.mark.parametrize("ending", ["error", "final error"])
@pytest.mark.parametrize("count", [0, 2])
def test_an_error_comes_after_the_earlier_chunks(connect, zoo, count, ending):
    client, seen = connect(zoo, "ticker"), []
    with pytest.raises(ServerError, match="the ticker broke"):
        seen.extend(client.stream(0, parameters={"count": count, "ending": ending}))
    assert ticks(seen) == list(range(count))
    assert ticks(client.stream(7)) == [7, 8, 9]


def test_streams_on_one_client_run_together_and_cancel_alone(connect, zoo, endless):
    client, (plan, was_cancelled) = connect(zoo, "ticker"), endless
    with client.stream(100, parameters={"count": 20, "pause": 0.02}) as kept:
        with client.stream(0, parameters=plan) as left:
            assert [(int(next(left).tick), int(next(kept).tick)) for _ in range(2)] == [
                (0, 100),
                (1, 101),
            ]
        assert was_cancelled()
        assert ticks(kept) == list(range(102, 120))


def test_break_cancels_even_while_the_stream_has_a_name(connect, zoo, endless):
    chunks = connect(zoo, "ticker").stream(0, parameters=endless[0])
    for _ in chunks:
        break
    assert endless[1]()
    with pytest.raises(FastNNError, match="was cancelled when a loop"):
        next(chunks)


def test_a_dropped_stream_is_cancelled(connect, zoo, endless):
    next(connect(zoo, "ticker").stream(0, parameters=endless[0]))
    assert endless[1]()


def test_ctrl_c_cancels(url, endless):
    chunks = FastNNClient(url, "ticker").stream(0, parameters=endless[0])
    next(chunks)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        list(chunks)
    assert endless[1]()


def test_cancelling_the_task_cancels(url, endless):
    async def main():
        async with AsyncFastNNClient(url, "ticker") as client:
            chunks = client.stream(0, parameters=endless[0])
            await anext(chunks)

            async def read():
                while True:
                    await anext(chunks)

            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(read(), 0.1)
            assert await asyncio.to_thread(endless[1])

    asyncio.run(main())


def test_closing_from_another_thread_wakes_the_reader(url):
    chunks = FastNNClient(url, "ticker").stream(0, parameters={"count": 1, "ending": "silence"})
    next(chunks)
    threading.Timer(0.1, chunks.close).start()
    assert list(chunks) == []


def test_closing_the_client_fails_its_streams(connect, zoo, endless):
    client = connect(zoo, "ticker")
    chunks = client.stream(0, parameters=endless[0])
    next(chunks)
    client.close()
    with pytest.raises(FastNNError, match="closed"):
        list(chunks)
    assert endless[1]()


def test_silence_times_out(connect, zoo):
    with pytest.raises(RequestTimeout, match="0.1 s"):
        list(connect(zoo, "ticker").stream(0, timeout=0.1, parameters={"ending": "silence"}))


def test_neither_a_long_stream_nor_a_slow_reader_times_out(connect, zoo, monkeypatch):
    skip = skipping_clock(monkeypatch)
    chunks = connect(zoo, "ticker").stream(0, timeout=60, parameters={"pause": 0.05})
    assert [skip(100) or int(chunk.tick) for chunk in chunks] == [0, 1, 2]


def test_a_plain_request_takes_exactly_one_response(connect, zoo):
    client = connect(zoo, "ticker")
    for ending in ("empty", "data"):
        assert client.request(4, parameters={"count": 1, "ending": ending}).tick.tolist() == [4]
    for count in (0, 2):
        with pytest.raises(InputError, match=r"client.stream\(\)"):
            client.request(4, parameters={"count": count})


def test_an_ordinary_model_streams_its_one_answer(connect, zoo):
    assert [out.x_out.tolist() for out in connect(zoo, "rows").stream([[[1], [2]]])] == [[[1], [2]]]


def test_a_stream_keeps_its_client_alive(url):
    chunks = FastNNClient(url, "ticker").stream(0, parameters={"pause": 0.05})
    gc.collect()
    assert ticks(chunks) == [0, 1, 2]


@pytest.mark.full
def test_a_slow_reader_keeps_memory_flat(connect, zoo):
    width, process = 2**17, psutil.Process()  # 1 MB of floats
    count = 400 if connect.protocol == "grpc" else 80  # as JSON, five times the bytes
    chunks = connect(zoo, "ticker").stream(0, parameters={"count": count, "width": width})
    next(chunks)
    before = process.memory_info().rss
    time.sleep(2)
    peaks = [process.memory_info().rss] + [process.memory_info().rss for _ in chunks]
    assert len(peaks) == count
    assert peaks[0] - before < 45e6
    # Reading leaves up to 60 MB of freed buffers in the heap, however long the stream is.
    assert max(peaks) - before < 150e6


def test_what_http_cannot_carry_points_to_grpc(tmp_path):
    cases = {
        "half": (["first INT64 1"], ["tick FP16 1"], 0, [1]),
        "free": (["first INT64 1"], ["tick INT64 -1 -1"], 0, [1]),
        "binary": (["first BYTES 1"], ["tick INT64 1"], 0, [b"\xff"]),
        "square": (["first INT64 -1"], ["tick INT64 -1"], 4, [[1, 2], [3, 4]]),
    }
    for name, (inputs, outputs, rows, _) in cases.items():
        write_model(tmp_path, name, "ticker", inputs, outputs, rows, DECOUPLED)
    with LocalTriton(tmp_path, server_args=["--disable-auto-complete-config"]) as server:
        for name, (*_, value) in cases.items():
            with pytest.raises(InputError, match="use gRPC"):
                FastNNClient(server.http_url, name).stream({"first": value})
        chunk = next(FastNNClient(server.grpc_url, "square").stream({"first": [[1, 2], [3, 4]]}))
        assert chunk.tick.tolist() == [[1, 2], [3, 4]]


HELD_AT_EXIT = """
import os, sys
from fastnn_client import FastNNClient, iter_predictions
from fastnn_client.processors import Processor

class Rows(Processor):
    def encode(self, example):
        return {"x": [example]}

    def decode(self, outputs, rows):
        return outputs

os.held = []  # and so dropped last, after Python has emptied the modules imported later
for url in sys.argv[1:]:
    ticker, rows = FastNNClient(url, "ticker"), FastNNClient(url, "rows")
    long = {"count": 9999, "pause": 0.02}
    begun = [
        ticker.stream(0, parameters=long),
        iter(ticker.stream(0, parameters=long)),
        iter_predictions(rows, range(99999), Rows()),
        rows.map([[[1]]] * 999, parameters={"sleep": 0.05}),  # so that some are in flight at exit
    ]
    print(len([next(iterator) for iterator in begun]), len(list(ended := ticker.stream(0))))
    os.held += [*begun, ended]
os.held.append(list(sys.modules.values()))
"""


def test_iterators_that_are_still_held_at_exit_go_quietly(zoo):
    command = [sys.executable, "-c", HELD_AT_EXIT, zoo.http_url, zoo.grpc_url]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert done.stdout == "4 3\n4 3\n"
    assert not done.stderr, done.stderr

import asyncio
import concurrent.futures
import gc
import json
import subprocess
import sys
import threading
import urllib.request

import pytest
import torch
from client.driving import eventually

from fastnn_client import (
    AsyncFastNNClient,
    FastNNClient,
    FastNNError,
    InputError,
    RequestTimeout,
    ServerError,
)

OUTCOMES = [
    ([[[666]]], {}, ServerError),
    ([[[1.5]]], {}, InputError),
    ([[[-600]]], {"timeout": 0.1}, RequestTimeout),
]


def test_submit_copies_the_batch_and_outlives_its_client(url):
    x, calls = torch.tensor([[-50, 1]], dtype=torch.int32), []
    future = FastNNClient(url, "rows").submit(x, callback=lambda *both: calls.append(both))
    x.zero_()
    gc.collect()
    assert isinstance(future, concurrent.futures.Future)
    assert future.result().x_out.tolist() == [[-50, 1]]
    assert [(id(result), error) for result, error in calls] == [(id(future.result()), None)]


@pytest.mark.parametrize(("batch", "options", "kind"), OUTCOMES)
def test_a_failure_reaches_the_callback_once(url, batch, options, kind):
    calls = []
    with FastNNClient(url, "rows") as client:
        future = client.submit(batch, callback=lambda *both: calls.append(both), **options)
        assert isinstance(future.exception(), kind)
    assert calls == [(None, future.exception())]


def test_cancel_reaches_the_server_and_the_callback(url, tmp_path):
    journal, calls = tmp_path / "journal", []
    plan = {"count": 1, "ending": "silence", "journal": str(journal)}
    with FastNNClient(url, "ticker") as client:
        running = client.submit(0, lambda *both: calls.append(both), parameters=plan | {"count": 0})
        eventually(journal.exists)
        assert running.cancel()
        assert concurrent.futures.wait([running], timeout=10).done == {running}
        ((result, error),) = calls
        assert (result, type(error)) == (None, concurrent.futures.CancelledError)
        if url.startswith("grpc"):  # over HTTP, Triton sees a disconnect only once it has answered
            eventually(lambda: "ended" in journal.read_text())
        assert int(client.request(3, parameters={"count": 1}).tick) == 3


def test_cancel_frees_a_thread_blocked_on_an_ordinary_model(url):
    with FastNNClient(url, "rows") as client:
        client.describe()
        future = client.submit([[[-1500]]])
        assert not concurrent.futures.wait([future], timeout=0.2).done
        future.cancel()
        assert concurrent.futures.wait([future], timeout=1).done


def test_a_callback_that_raises_is_logged(url, caplog):
    future = FastNNClient(url, "rows").submit([[[1]]], callback=lambda *_: 1 / 0)
    assert future.result().x_out.tolist() == [[1]]
    assert "ZeroDivisionError" in caplog.text


def test_the_async_client_submits_tasks(url):
    calls = []

    async def main():
        async with AsyncFastNNClient(url, "rows") as client:
            cases = [
                ([[[1]]], {}),
                *((batch, options) for batch, options, _ in OUTCOMES),
                ([[[2]]], {}),
            ]
            tasks = [
                client.submit(batch, lambda *both, i=i: calls.append((i, type(both[1]))), **options)
                for i, (batch, options) in enumerate(cases)
            ]
            tasks[-1].cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

    assert asyncio.run(main())[0].x_out.tolist() == [[1]]
    kinds = [type(None), *(kind for *_, kind in OUTCOMES), concurrent.futures.CancelledError]
    assert sorted(calls) == list(enumerate(kinds))


def test_the_async_client_leaves_its_loop_free_and_outlives_it(url):
    client = AsyncFastNNClient(url, "rows")

    async def batches():
        for index in range(5):
            yield [[[index, -100]]]

    async def main():
        beats = 0
        work = asyncio.ensure_future(collect())
        while not work.done():
            beats += 1
            await asyncio.sleep(0.005)
        return beats, work.result()

    async def collect():
        return [int(out.x_out[0, 0]) async for out in client.map(batches())]

    for _ in range(2):
        beats, results = asyncio.run(main())
        assert results == list(range(5))
        assert beats > 3


def test_the_blocking_client_works_inside_a_running_loop(url):
    async def cell():
        with FastNNClient(url, "ticker") as client:
            return [int(chunk.tick) for chunk in client.stream(1)]

    assert asyncio.run(cell()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("way", "protocol"),
    [
        pytest.param(way, protocol, marks=[] if (index + other) % 2 else [pytest.mark.full])
        for index, way in enumerate(["submit", "map", "gather", "split"])
        for other, protocol in enumerate(["http", "grpc"])
    ],
)
def test_waiting_behind_our_own_requests_is_no_timeout(zoo, way, protocol):
    """The model has one instance. Together the requests take longer than the timeout."""
    url, count = getattr(zoo, f"{protocol}_url"), 40 if way == "split" else 10
    options = {"timeout": 0.8, "parameters": {"sleep": 0.1}}
    batches = [{"ids": [[n]], "text": ""} for n in range(count)]

    async def gather():
        async with AsyncFastNNClient(url, "mixed") as client:
            await client.describe()
            return await asyncio.gather(*(client.request(batch, **options) for batch in batches))

    with FastNNClient(url, "mixed") as client:
        client.describe()
        if way == "submit":
            results = [future.result() for future in [client.submit(b, **options) for b in batches]]
        elif way == "map":
            results = list(client.map(batches, concurrency=count, **options))
        elif way == "gather":
            results = asyncio.run(gather())
        else:
            results = [client.request({"ids": torch.arange(count)[:, None], "text": ""}, **options)]
    assert torch.cat([out.ids_out for out in results]).flatten().tolist() == list(range(count))


def test_answers_to_later_requests_do_not_put_off_a_timeout(url):
    with FastNNClient(url, "ticker") as client:
        client.describe()
        stuck = client.submit(0, timeout=0.3, parameters={"count": 0, "ending": "silence"})
        eventually(lambda: client.submit(1, parameters={"count": 1}).result() and stuck.done())
        assert isinstance(stuck.exception(), RequestTimeout)


def test_many_tasks_describe_the_model_once(zoo):
    sent = []

    async def main():
        async with AsyncFastNNClient(
            zoo.http_url, "rows", headers=lambda: sent.append(1) or {}
        ) as c:
            tasks = [asyncio.ensure_future(c.request([[[n]]])) for n in range(50)]
            await asyncio.sleep(0)
            tasks[0].cancel()  # the one that is asking for all
            return [int(out.x_out) for out in await asyncio.gather(*tasks[1:])]

    assert asyncio.run(main()) == list(range(1, 50))
    assert len(sent) <= 49 + 3


def test_shared_memory_ends_with_each_loop_and_close_reaches_every_loop(url, zoo, background_loop):
    def regions():
        with urllib.request.urlopen(f"{zoo.http_url}/v2/systemsharedmemory/status") as reply:
            return {region["name"] for region in json.load(reply)}

    def in_the_background():
        return asyncio.run_coroutine_threadsafe(client.request([[[1]]]), background_loop).result()

    gc.collect()
    before, client = regions(), AsyncFastNNClient(url, "rows", shared_memory=True)
    for _ in range(3):
        asyncio.run(client.request([[[1]]]))
    assert regions() <= before

    by_hand = asyncio.new_event_loop()
    by_hand.run_until_complete(client.request([[[1]]]))
    by_hand.close()
    in_the_background()
    assert len(regions() - before) == 2
    asyncio.run(client.close())
    assert regions() <= before
    with pytest.raises(FastNNError, match="closed"):
        in_the_background()


AT_EXIT = """
import sys, torch
from fastnn_client import FastNNClient
for url in sys.argv[1:]:
    rows = torch.tensor([[n, -200] for n in range(9)])
    FastNNClient(url, "rows").submit(rows, lambda out, error: print(error or out.x_out[:, 0].sum()))
    plans = FastNNClient(url, "ticker", timeout=900).map([0] * 9, parameters={"count": 1})
    next(plans)
    globals()[url] = plans
"""


@pytest.mark.full
def test_at_exit_futures_finish_and_an_open_map_is_given_up(zoo):
    command = [sys.executable, "-c", AT_EXIT, zoo.http_url, zoo.grpc_url]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert (done.stdout.count("tensor(36)"), done.stderr) == (2, "")


def test_a_batch_is_split_where_no_thread_can_start(zoo, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with FastNNClient(zoo.http_url, "rows") as client:
        client.describe()
        monkeypatch.setattr(threading.Thread, "start", refuse)
        rows = client.request(torch.arange(9)[:, None]).x_out
        monkeypatch.undo()
    assert rows.flatten().tolist() == list(range(9))

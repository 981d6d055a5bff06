import asyncio
import concurrent.futures
import gc

import pytest
import torch
from client.driving import eventually

from fastnn_client import AsyncFastNNClient, FastNNClient, InputError, RequestTimeout, ServerError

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

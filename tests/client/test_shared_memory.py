import asyncio
import logging
import multiprocessing
import os
import shutil
import signal
import stat
from contextlib import closing
from pathlib import Path

import pytest
import torch
import tritonclient.http
from client.driving import eventually, executions
from client.gateways import Gateway
from client.internals import override

from fastnn_client import AsyncFastNNClient, FastNNClient, RequestTimeout


@pytest.fixture
def registered(zoo):
    """The sizes of the regions that the server holds for this test, asked with tritonclient."""
    with tritonclient.http.InferenceServerClient(zoo.http_url.partition("://")[2]) as other:
        earlier = {region["name"] for region in other.get_system_shared_memory_status()}
        yield lambda: {
            region["name"]: region["byte_size"]
            for region in other.get_system_shared_memory_status()
            if region["name"] not in earlier
        }


def test_regions_are_reused_grow_and_go_with_close(connect, zoo, registered):
    client = connect(zoo, "rows", shared_memory=True)
    batches = [
        torch.randint(600, (2, width), dtype=torch.int32)
        for width in (9, 9, 9, 200_000, 200_000, 9)
    ]
    results, held = [], []
    for batch in batches:
        results.append(client.request(batch))
        held.append(registered())
    # One that was outgrown may linger, as the server lets go of it only after it has answered.
    assert (len(held[0]), held[0], held[4]) == (1, held[2], held[5])
    assert max(held[4].values()) > 2 * batches[4].nbytes  # the output came through it too
    assert not [name for names in held for name in names if Path("/dev/shm", name).exists()]
    client.close()
    assert registered() == {}
    assert all(torch.equal(out.x_out, batch) for out, batch in zip(results, batches, strict=True))


def test_outputs_of_unknown_size(connect, zoo):
    client = connect(zoo, "mixed", shared_memory=True)
    for repeat, text in [(1, "a"), (1, "b"), (50_000, "c" * 9), (2, ""), (70_000, "d")]:
        out = client.request({"ids": [[1, 2]], "text": [text * repeat]})
        assert out.text_out.tolist() == [[text.encode() * repeat]]
        out = client.request({"ids": [[7] * repeat], "text": ["x"]}, outputs=["ids_out"])
        assert out.ids_out.tolist() == [[7] * repeat]


def test_a_sequence_through_shared_memory(connect, zoo):
    with connect(zoo, "accumulator", shared_memory=True).sequence() as sequence:
        assert [int(sequence.request(2).sum) for _ in range(3)] == [2, 4, 6]


def own_files():
    return list(Path("/dev/shm").glob(f"fastnn_*_{os.getpid()}_*"))


def test_only_the_owner_can_open_a_region(zoo):
    def headers():  # called also as the region is registered
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in own_files())
        return {}

    modes = set()
    with FastNNClient(zoo.http_url, "rows", shared_memory=True, headers=headers) as client:
        client.request([[[1]]])
    assert modes == {0o600}


def test_the_next_client_clears_what_a_killed_one_left(url, zoo, registered):
    def die():
        def headers():  # once the region's file is there, and before it is registered
            if is_doomed and own_files():
                os.kill(os.getpid(), signal.SIGKILL)
            return {}

        for is_doomed in (False, True):  # noqa: B007
            clients.append(FastNNClient(zoo.http_url, "rows", shared_memory=True, headers=headers))
            clients[-1].request([[[1]]])

    clients = []

    with FastNNClient(url, "rows", shared_memory=True) as alive:
        alive.request([[[1]]])
        living = registered()
        child = multiprocessing.get_context("fork").Process(target=die)
        child.start()
        child.join()
        assert len(registered()) == 2
        assert list(Path("/dev/shm").glob(f"fastnn_*_{child.pid}_*"))
        with FastNNClient(url, "rows", shared_memory=True) as client:
            client.request([[[1]]])
        assert registered() == living
        assert not list(Path("/dev/shm").glob(f"fastnn_*_{child.pid}_*"))


def test_a_server_that_cannot_attach_gets_the_socket(connect, zoo, monkeypatch, tmp_path, caplog):
    override(monkeypatch, shared_memory_folder=tmp_path)  # as if it ran in another container
    client = connect(zoo, "rows", shared_memory=True)
    assert [int(out.x_out) for out in client.map([[[[n]]] for n in range(9)])] == list(range(9))
    (line,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "using the socket" in line.getMessage()
    assert not list(tmp_path.iterdir())


def test_a_region_in_use_goes_with_close_or_with_the_next_client(
    connect, zoo, registered, monkeypatch
):
    def close_during_a_request(seconds_to_clean_up):
        client = connect(zoo, "rows", shared_memory=True)
        client.request([[[1]]])
        with pytest.raises(RequestTimeout):
            client.request([[[-300]]], timeout=0.1)
        with monkeypatch.context() as patch:
            override(patch, clean_up_seconds=seconds_to_clean_up)
            client.close()

    def next_client_leaves_none():
        with connect(zoo, "rows", shared_memory=True) as client:
            client.request([[[1]]])
        return registered() == {}

    close_during_a_request(20)
    assert registered() == {}
    close_during_a_request(0)
    assert len(registered()) == 1
    eventually(next_client_leaves_none)


def test_regions_go_with_close_whichever_loops_made_them(url, registered):
    client = AsyncFastNNClient(url, "rows", shared_memory=True)
    for value in range(3):
        asyncio.run(client.request([[[value]]]))
    idle = asyncio.new_event_loop()
    idle.run_until_complete(client.request([[[3]]]))
    assert registered()
    asyncio.run(client.close())
    assert registered() == {}
    idle.run_until_complete(idle.shutdown_asyncgens())
    idle.close()


def test_a_small_dev_shm_is_left_to_the_server(connect, zoo, registered, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (2**22, 0, 2**22))
    client = connect(zoo, "rows", shared_memory=True)
    client.request([[[1]]])
    assert len(registered()) == 1
    large = torch.ones(1, 2**18, dtype=torch.int32)
    assert all(torch.equal(client.request(large).x_out, large) for _ in range(2))
    assert registered() == {}
    assert caplog.text.count("/dev/shm is too small") == 1


def test_without_retries_an_output_that_grows_runs_once(connect, zoo):
    client = connect(zoo, "rows", shared_memory=True, retries=0)
    before = executions(client)
    for width in (1, 1, 50_000):
        assert client.request(torch.ones(1, width)).x_out.shape == (1, width)
    eventually(lambda: executions(client) >= before + 3)
    assert executions(client) == before + 3


def test_a_server_that_calls_shared_memory_unavailable_gets_the_socket(url, caplog):
    """tritonfrontend answers so, and no Triton that can be started here does."""
    with closing(Gateway(url)) as gateway:
        client = FastNNClient(gateway.url, "rows", shared_memory=True, retries=0)
        client.describe()
        gateway.words = "Shared memory is not supported in this configuration"
        gateway.refuse = lambda is_inference: not is_inference and (503, None)
        assert [int(client.request([[[n]]]).x_out) for n in range(3)] == [0, 1, 2]
        assert caplog.text.count("using the socket") == 1
        client.close()

"""Faults staged on a real server. The slow ones hit all four kinds of client at once."""

import os
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from client.driving import eventually, executions, frozen
from client.zoo import write_echo, write_rows, write_ticker
from server_watch import watched

from fastnn_client import (
    ConnectError,
    FastNNClient,
    FastNNError,
    InputError,
    LocalTriton,
    ModelNotFound,
    RequestTimeout,
    TransportError,
    Unavailable,
    evaluate,
)

QUEUE = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    write_rows(folder)
    write_rows(folder, "queue", extra=QUEUE)
    write_ticker(folder)
    write_echo(folder, "changing", ["x INT32 -1"], ["version INT32 1"], max_batch_size=4)
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with watched(
        LocalTriton(repository, server_args=["--disable-auto-complete-config"])
    ) as started:
        yield started


def failure_of(function, *args, **options):
    with pytest.raises(FastNNError) as caught:
        function(*args, **options)
    return caught.value


@pytest.mark.parametrize("scheme", [True, False])
def test_nothing_listening(connect, scheme):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        url = f"{connect.protocol}://" * scheme + f"127.0.0.1:{held.getsockname()[1]}"
        client = connect(url, "rows")
        with pytest.raises(ConnectError, match="nothing listens there"):
            client.request([[[1]]])
        with pytest.raises(ConnectError):
            list(client.map([[[[1]]]]))
        with pytest.raises(ConnectError):
            list(client.stream([[[1]]]))
        assert not client.server.is_live()


def test_the_wrong_protocol_names_the_right_one(connect, zoo):
    right = zoo.grpc_url if connect.protocol == "http" else zoo.http_url
    with pytest.raises(ConnectError, match=f"use {right}"):
        connect(right.partition("://")[2], "rows", None, connect.protocol).request([[[1]]])


def test_tls_to_a_plain_port(connect, zoo):
    with pytest.raises(ConnectError, match=f"without TLS: use {connect.url(zoo)}"):
        connect(connect.url(zoo).replace("://", "s://"), "rows").request([[[1]]])


@pytest.mark.parametrize(("model", "version"), [("row", None), ("rows", 7), ("ro ws?x=1#", None)])
def test_a_misspelt_model_lists_the_real_ones(connect, zoo, model, version):
    with pytest.raises(ModelNotFound, match=r"has .*rows \(version 1\)"):
        connect(zoo, model, version).request([[[1]]])


def test_a_full_queue_is_waited_out(connect, server):
    batches = [[[[index, -20]] * 4] for index in range(12)]
    with pytest.raises(Unavailable, match="queue size"):
        list(connect(server, "queue", retries=0).map(batches, concurrency=12))
    results = connect(server, "queue").map(batches, concurrency=12)
    assert [int(out.x_out[0, 0]) for out in results] == list(range(12))


def test_a_frozen_server_times_out_and_late_answers_go_to_nobody(connectors, server):
    clients = [
        c(server, "rows", timeout=0.4, shared_memory=on) for c in connectors for on in (0, 1)
    ]
    for client in clients:
        client.request([[[0]]], timeout=20)
    with frozen(server), ThreadPoolExecutor(12) as threads:
        strangers = [c(server, "rows", timeout=0.4) for c in connectors]
        errors = list(threads.map(lambda c: failure_of(c.request, [[[1]]]), clients + strangers))
    assert {type(error) for error in errors} == {RequestTimeout}
    assert [int(client.request([[[2]]], timeout=20).x_out) for client in clients] == [2] * 8


@pytest.mark.parametrize(
    ("outage", "ending"),
    [
        (0, signal.SIGKILL),
        pytest.param(0, signal.SIGTERM, marks=pytest.mark.full),
        pytest.param(30, signal.SIGKILL, marks=pytest.mark.full),
    ],
)
def test_map_and_evaluate_ride_out_a_restart(connectors, server, outage, ending, caplog):
    clients = [c(server, "rows", shared_memory=on) for c in connectors for on in (False, True)]
    batches = [torch.tensor([[index, -3]]) for index in range(60)]
    seen = [[] for _ in clients]
    killed = threading.Event()  # every run waits for it after its first result

    class Agreement:
        right = 0

        def update(self, outputs, target):
            self.right += int(outputs[0, 0] == target)
            killed.wait(60)

        def compute(self):
            return self.right

    def run(client, results):
        for out in client.map(batches, concurrency=4):
            results.append(int(out.x_out[0, 0]))
            killed.wait(60)

    pairs = [(batch, torch.tensor([index])) for index, batch in enumerate(batches)]
    with ThreadPoolExecutor(9) as threads, FastNNClient(server.http_url, "rows") as scorer:
        scorer.describe()
        runs = [threads.submit(run, *pair) for pair in zip(clients, seen, strict=True)]
        report = threads.submit(
            evaluate, scorer, pairs, metrics={"right": Agreement()}, output="x_out"
        )
        eventually(lambda: all(seen))
        os.kill(server.pid, ending)
        killed.set()
        time.sleep(outage or 1.5 * (ending == signal.SIGTERM))
        server.start()
        assert [run.result() for run in runs] == [None] * 8
        assert report.result().metrics == {"right": 60}
    assert seen == [list(range(60))] * 8
    assert "waiting for the server" in caplog.text


def test_a_server_that_dies_fails_streams_and_in_the_end_requests(connectors, server):
    streams = [
        c(server, "ticker").stream(0, parameters={"count": 999, "pause": 0.02}) for c in connectors
    ]
    clients = [connect(server, "rows", timeout=1) for connect in connectors]
    for chunks, client in zip(streams, clients, strict=True):
        next(chunks)
        client.describe()
    os.kill(server.pid, signal.SIGKILL)
    try:
        with ThreadPoolExecutor(4) as threads:
            for error in threads.map(lambda c: failure_of(c.request, [[[1]]]), clients):
                assert type(error) is ConnectError
                assert "gave up after" in str(error)
    finally:
        server.start()
    for chunks in streams:  # the server is back, and still nothing is replayed
        assert type(failure_of(list, chunks)) is TransportError


def test_a_reloaded_model_is_described_again(connectors, server, repository):
    def reload(*inputs):
        write_echo(repository, "changing", inputs, ["version INT32 1"], max_batch_size=4)
        clients[0].server.load("changing")

    clients = [connect(server, "changing") for connect in connectors]
    assert {client.request({"x": [[1]]}).x_out.dtype for client in clients} == {torch.int32}
    reload("x FP64 -1")  # which the server notices
    assert {client.request({"x": [[1]]}).x_out.dtype for client in clients} == {torch.float64}
    reload("y INT8 -1")  # which the client notices
    assert {int(client.request({"y": [[3]]}).y_out) for client in clients} == {3}
    for client in clients:
        with pytest.raises(InputError, match="takes y"):
            client.request({"x": [[1]]})
    reload("x INT32 -1")


def test_map_stays_on_the_version_that_it_began_with(connectors, server, repository):
    everything = "version_policy { all {} }"
    options = {"max_batch_size": 4, "extra": everything}
    write_echo(repository, "changing", ["x INT32 -1"], ["version INT32 1"], **options)
    clients = [connect(server, "changing") for connect in connectors]
    clients[0].server.load("changing")
    maps = [client.map([[[[1]]]] * 9, concurrency=1) for client in clients]
    assert {int(next(results).version) for results in maps} == {1}
    shutil.copytree(repository / "changing/1", repository / "changing/10")
    clients[0].server.load("changing")
    for client, results in zip(clients, maps, strict=True):
        assert {(int(out.version), out.model_version) for out in results} == {(1, "1")}
        assert set(client.request(torch.ones(9, 1)).version.flatten().tolist()) == {10}
    assert int(connectors[1](server, "changing", 1).request([[[1]]]).version) == 1


def test_unload_and_load(connectors, server):
    clients = [connect(server, "queue") for connect in connectors]
    for client in clients:
        client.describe()
    clients[1].server.unload("queue")
    eventually(
        lambda: (
            {"name": "queue", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
            in clients[0].server.models()
        )
    )
    for connect, client in zip(connectors, clients, strict=True):
        with pytest.raises(ModelNotFound):
            client.request([[[1]]])
        with pytest.raises(ModelNotFound, match=r"queue \(not loaded\)"):
            connect(server, "queue").request([[[1]]])
    clients[2].server.load("queue")
    assert [int(client.request([[[5]]]).x_out) for client in clients] == [5] * 4
    eventually(lambda: executions(clients[0]) == 4)

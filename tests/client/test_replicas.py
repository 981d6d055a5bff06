import os
import signal
import socket
import threading
from contextlib import closing

import pytest
from client.driving import eventually, executions, for_each, frozen
from client.relay import Relay
from client.zoo import write_accumulator, write_echo, write_rows, write_ticker
from server_watch import watched

from fastnn_client import (
    ConnectError,
    FastNNClient,
    InputError,
    LocalTriton,
    ModelNotFound,
    RequestTimeout,
)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """A second server beside the zoo. Its `flat` is another model, and its `mixed` version 2."""
    folder = tmp_path_factory.mktemp("twin")
    write_rows(folder)
    write_ticker(folder)
    write_accumulator(folder)
    write_echo(folder, "flat", ["x FP64 -1 2"], ["parameters BYTES 1"])
    mixed = ["first? INT32 1", "ids INT64 -1", "middle? FP32 1", "text BYTES 1", "last? FP32 3"]
    write_echo(folder, "mixed", mixed, max_batch_size=4, versions=[2])
    with watched(LocalTriton(folder, server_args=["--disable-auto-complete-config"])) as server:
        yield server


def served(server, model="rows"):
    return executions(FastNNClient(server.http_url, model))


def both(connect, zoo, twin, model, **options):
    return connect([connect.url(twin), connect.url(zoo)], model, **options)


def test_requests_are_shared(connect, zoo, twin):
    before = served(zoo), served(twin)
    results = both(connect, zoo, twin, "rows").map([[[[n, -5]]] for n in range(40)])
    assert [int(out.x_out[0, 0]) for out in results] == list(range(40))
    assert min(served(zoo) - before[0], served(twin) - before[1]) >= 5


def test_the_least_busy_replica_is_chosen_and_a_stream_stays(connect, zoo, twin):
    def gains():
        return sorted(served(server, "ticker") - count for server, count in before)

    client = both(connect, zoo, twin, "ticker")
    before = [(server, served(server, "ticker")) for server in (zoo, twin)]
    with client.stream(0, parameters={"count": 2, "ending": "silence"}) as held:
        next(held)
        for n in range(6):
            assert int(client.request(n, parameters={"count": 1}).tick) == n
        eventually(lambda: gains() == [1, 6])
        assert int(next(held).tick) == 1


def test_a_sequence_stays_on_its_replica(connect, zoo, twin):
    with both(connect, zoo, twin, "accumulator").sequence() as sequence:
        assert [int(sequence.request(1).sum) for _ in range(6)] == [1, 2, 3, 4, 5, 6]


def test_different_signatures_are_an_error(connect, zoo, twin):
    with pytest.raises(InputError, match=r"different signatures.*FP32.*FP64"):
        both(connect, zoo, twin, "flat").request([[[1, 2]]])


def test_a_replica_without_the_model_is_skipped(connect, zoo, twin):
    client = both(connect, zoo, twin, "dtypes")
    assert [int(client.request({"INT8": [n]}).INT8_out) for n in range(4)] == [0, 1, 2, 3]


def test_a_dead_replica_is_skipped_and_rejoins(connectors, zoo, twin):
    clients = [both(connect, zoo, twin, "rows") for connect in connectors]
    tickers = [both(connect, zoo, twin, "ticker") for connect in connectors]
    for client in clients + tickers:
        client.describe()
    os.kill(twin.pid, signal.SIGKILL)
    twin.stop()
    newcomers = [both(connect, zoo, twin, "rows", retries=0) for connect in connectors]
    for client in clients + newcomers:
        assert [int(client.request([[[n]]]).x_out) for n in range(8)] == list(range(8))
    for client in tickers:
        assert [len(list(client.stream(0))) for _ in range(3)] == [3, 3, 3]
    with pytest.raises(ConnectError, match="no replica answers"):
        FastNNClient([twin.http_url, twin.grpc_url], "rows").request([[[1]]])
    twin.start()
    for client in clients + newcomers:
        before = served(twin)
        eventually(lambda c=client, before=before: c.request([[[1]]]) and served(twin) > before)


def test_a_frozen_replica_loses_nothing(connectors, zoo, twin):
    def requests(client):
        return [int(client.request([[[n]]]).x_out) for n in range(9)]

    def mapped(client):
        return [int(out.x_out) for out in client.map([[[[n]]] for n in range(9)])]

    def split(client):
        return client.request([[[n] for n in range(9)]]).x_out.flatten().tolist()

    def streams(client):
        return [int(chunk.tick) for first in (0, 3, 6) for chunk in client.stream(first)]

    def check(case):
        work, client = case
        assert work(client) == list(range(9))

    cases = [
        (work, both(connect, zoo, twin, "ticker" if work is streams else "rows", timeout=6))
        for connect in connectors
        for work in (requests, mapped, split, streams)
    ]
    for_each(cases, check)
    with frozen(twin):
        for_each(cases, check)


def test_frozen_replicas_still_time_out(connectors, zoo, twin):
    def check(client):
        with pytest.raises(RequestTimeout, match="within 0.7 s"):
            client.request([[[1]]], timeout=0.7)

    clients = [both(connect, zoo, twin, "rows") for connect in connectors]
    for client in clients:
        client.describe()
    with frozen(twin), frozen(zoo):
        for_each(clients, check)


def test_a_silent_connection_loses_nothing_and_a_slow_answer_is_waited_for(connectors, zoo, twin):
    def check(case):
        connect, is_slow = case
        with closing(Relay(connect.url(twin))) as relay:
            client = connect([relay.url, connect.url(zoo)], "ticker", timeout=5)
            for n in range(6):
                if n == 2 and not is_slow:
                    relay.silence()
                # After a pause of 3 s, a second attempt would be too late.
                plan = {"count": 1, "pause": 3.0 if n == 2 and is_slow else 0.0}
                assert int(client.request(n, parameters=plan).tick) == n

    for_each([(connect, is_slow) for connect in connectors for is_slow in (False, True)], check)


@pytest.mark.parametrize("other", ["is silent too", "is back but unchecked"])
def test_a_silent_connection_loses_nothing_whatever_befell_the_other(connectors, zoo, twin, other):
    def check(connect):
        with closing(Relay(connect.url(twin))) as one, closing(Relay(connect.url(zoo))) as two:
            client = connect([one.url, two.url], "rows", timeout=4)
            two.is_down = other == "is back but unchecked"
            client.request([[[1]]])
            one.silence()
            two.silence()
            back = threading.Timer(1, setattr, (two, "is_down", False))
            back.start()
            assert int(client.request([[[7]]]).x_out) == 7
            back.join()

    for_each([connect for connect in connectors if connect.protocol == "http"], check)


def test_a_version_is_waited_for_while_its_replica_is_away(connectors, zoo, twin):
    def check(connect):
        with closing(Relay(connect.url(zoo))) as relay:
            client = connect([relay.url, connect.url(twin)], "mixed")
            seen = []
            for out in client.map({"ids": [n], "text": ""} for n in range(30)):
                seen.append((int(out.ids_out), out.model_version))
                if len(seen) == 3:
                    relay.go_down()
                    threading.Timer(0.5, setattr, (relay, "is_down", False)).start()
            assert seen == [(n, "1") for n in range(30)]

    for_each(connectors, check)
    with pytest.raises(ModelNotFound):  # with none away, there is nothing to wait for
        both(connectors[0], zoo, twin, "mixed", model_version=3).request({"ids": [1], "text": ""})


def test_the_response_has_the_form_of_the_replica_that_answers(zoo):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        urls = [f"127.0.0.1:{held.getsockname()[1]}", zoo.grpc_url.partition("://")[2]]
        assert FastNNClient(urls, "rows").request([[[1]]]).get_response().model_name == "rows"

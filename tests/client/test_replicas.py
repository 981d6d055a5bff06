import os
import signal

import pytest
from client.driving import eventually, executions
from client.zoo import write_accumulator, write_echo, write_rows, write_ticker

from fastnn_client import ConnectError, FastNNClient, InputError, LocalTriton


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """A second server beside the zoo. Its `flat` is another model."""
    folder = tmp_path_factory.mktemp("twin")
    write_rows(folder)
    write_ticker(folder)
    write_accumulator(folder)
    write_echo(folder, "flat", ["x FP64 -1 2"], ["parameters BYTES 1"])
    with LocalTriton(folder, server_args=["--disable-auto-complete-config"]) as server:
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
    client = both(connect, zoo, twin, "mixed")
    assert [int(client.request({"ids": [n], "text": ""}).ids_out) for n in range(4)] == [0, 1, 2, 3]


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

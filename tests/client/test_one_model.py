"""Other weights under the same version number are another model."""

import json
import pickle
from contextlib import closing, contextmanager

import pytest
import torch
from client.driving import executions
from client.gateways import Gateway
from client.internals import model_now, model_of, pinned
from client.relay import Relay
from client.zoo import DECOUPLED, write_echo, write_model
from server_watch import watched

from fastnn_client import (
    FastNNClient,
    FastNNError,
    InputError,
    LocalTriton,
    ServerError,
    TransportError,
)

ONE = [[[1]]]


def recorded(*weights, labels="ab"):
    """The config's parameters for an export of each version."""
    entry = 'parameters {{ key: "fastnn_version_{}" value {{ string_value: {} }} }} '
    settings = {"config.json": {"id2label": dict(enumerate(labels)), "notes": "x" * 20_000}}
    return "".join(
        entry.format(number, json.dumps(json.dumps({"weights": digest, "settings": settings})))
        for number, digest in enumerate(weights, 1)
    )


def write_export(repository, name, *weights, extra="", labels="ab"):
    options = {"max_batch_size": 4, "versions": range(1, len(weights) + 1)}
    extra += recorded(*weights, labels=labels)
    write_echo(repository, name, ["x INT32 -1"], ["rows INT32 -1"], extra=extra, **options)


@contextmanager
def serving(folder, weights):
    write_export(folder, "m", weights)
    write_export(folder, "swapped", "same", labels=weights)
    tensors = ["first INT64 1"], ["tick INT64 1"]
    write_model(folder, "ticker", "ticker", *tensors, 4, DECOUPLED + recorded(weights))
    with watched(LocalTriton(folder, server_args=["--disable-auto-complete-config"])) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("old"), "old") as server:
        yield server


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("new"), "new") as server:
        yield server


@pytest.fixture
def address(connect, old, new):
    """An address at which `redeploy` puts the new server in the place of the old."""
    with closing(Relay(connect.url(old))) as relay:
        relay.redeploy = lambda: relay.lead_to(connect.url(new))
        yield relay


def weights(outputs):
    return model_of(outputs).record.weights


@pytest.mark.parametrize("model", ["m", "swapped"])
def test_replicas_with_other_weights_or_labels_are_refused(connect, old, new, model):
    with pytest.raises(InputError, match="different exports as version 1"):
        connect([connect.url(old), connect.url(new)], model).request(ONE)


def test_a_replica_that_is_redeployed_is_left_out(connect, address, old):
    client = connect([address.url, connect.url(old)], "m")
    assert {weights(client.request(ONE)) for _ in range(4)} == {"old"}
    address.redeploy()
    assert {weights(client.request(ONE)) for _ in range(8)} == {"old"}


def test_replicas_that_are_all_redeployed_are_followed(connect, address):
    client = connect([address.url, address.url], "m")
    assert {weights(client.request(ONE)) for _ in range(4)} == {"old"}
    address.redeploy()
    assert {weights(client.request(ONE)) for _ in range(4)} == {"new"}


def test_outputs_know_their_model_after_a_reconnect(connect, address):
    rows, split, ticker = (connect(address.url, name) for name in ("m", "m", "ticker"))
    for expected in ("old", "new"):
        answers = [rows.request(ONE), split.request(torch.ones(9, 1)), *ticker.stream(0)]
        assert set(map(weights, answers)) == {expected}
        address.redeploy()


@pytest.mark.parametrize("batch", [ONE, [[[666]]], torch.ones(9, 1)], ids=["one", "bad", "split"])
@pytest.mark.parametrize("connect", ["http-sync", "grpc-sync"], indirect=True)
def test_a_run_stops_at_a_redeploy(connect, address, batch):
    send = pinned(connect(address.url, "m"))
    send(ONE)
    address.redeploy()
    with pytest.raises(FastNNError, match="now another export") as caught:
        send(batch)
    assert not isinstance(caught.value, ServerError | TransportError)


@pytest.mark.parametrize("status", [502, 503])
@pytest.mark.parametrize("connect", ["http-sync", "grpc-sync"], indirect=True)
def test_a_proxy_does_not_hide_a_redeploy(connect, address, new, status):
    with closing(Gateway(address.url)) as gateway:
        send, refusals = pinned(connect(gateway.url, "m")), [(status, None)]
        send(ONE)
        address.redeploy()
        before = executions(connect(new, "m"))
        gateway.refuse = lambda _: refusals and refusals.pop()
        with pytest.raises(FastNNError, match="now another export"):
            send(ONE)
        assert executions(connect(new, "m")) <= before + 1


def test_a_known_model_costs_a_run_one_question_and_a_request_none(url, old):
    with closing(Gateway(getattr(old, f"{url[:4]}_url"))) as gateway:
        client, questions = FastNNClient(gateway.url, "m"), []
        model = model_now(client)
        gateway.refuse = lambda is_inference: None if is_inference else questions.append(1)
        assert all(model_of(client.request(ONE)) is model for _ in range(3))
        assert model_now(client) is model
        assert len(questions) == 1
        client.close()


@pytest.mark.parametrize("policy", ["", "version_policy { all {} }"], ids=["latest", "all"])
def test_a_load_is_noticed(connectors, old, policy):
    name = f"loaded{len(policy)}"

    def load(client, *digests):
        write_export(old.folder, name, *digests, extra=policy)
        client.server.load(name)

    clients = [connect(old, name) for connect in connectors]
    load(clients[0], "a")
    assert {weights(client.request(ONE)) for client in clients} == {"a"}
    load(clients[0], "a", "b")  # the others learn it from the reply's version
    assert {weights(client.request(ONE)) for client in clients} == {"b"}
    load(clients[3], "a", "c")
    assert weights(clients[3].request(ONE)) == "c"
    assert {model_now(client).record.weights for client in clients[:2]} == {"c"}
    write_echo(old.folder, name, ["x INT32 -1"], versions=[3])  # a version that has no record
    load(clients[3], "a", "c")
    assert {model_now(client).model_version for client in clients[:2]} == {"3"}


def test_pickled_outputs_name_their_weights_and_leave_the_config_behind(old):
    saved = pickle.dumps(FastNNClient(old.http_url, "m").request(ONE))
    assert len(saved) < 5000
    assert weights(pickle.loads(pickle.dumps(pickle.loads(saved)))) == "old"

"""Real MLServer and KServe. Each is installed once, in an environment of its own in the cache."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from client.driving import eventually

from fastnn_client import FastNNClient, InputError, ModelNotFound, evaluate

pytestmark = pytest.mark.full

RELEASES = {"mlserver": "1.7.1", "kserve": "0.21.0"}
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def installed(package):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastnn-tests")
    folder = cache / f"{package}-{RELEASES[package]}-{sys.implementation.cache_tag}"
    python = folder / "bin/python"
    if not (folder / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True, env=VARIABLES)
        install = [python, "-m", "pip", "install", "-q", "--no-compile"]
        pinned = Path(__file__).parent / f"other_servers/{package}.txt"
        subprocess.run([*install, "-r", pinned], check=True, env=VARIABLES)
        (folder / "complete").touch()
    return python


@pytest.fixture(scope="module", params=RELEASES)
def server(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    command = [installed(name), Path(__file__).parent / f"other_servers/serve_{name}.py"]
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        ports = [str(held.getsockname()[1]) for held in (one, two)]
    http, grpc = f"http://127.0.0.1:{ports[0]}", f"grpc://127.0.0.1:{ports[1]}"

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        models = ["swap", "echo", "undeclared", *["named"] * (name == "mlserver")]
        return all(client.server.is_ready(model) for client in clients for model in models)

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, *ports], cwd=folder, env=VARIABLES, stdout=log, stderr=log
        )
    clients = [FastNNClient(url, "swap") for url in (http, grpc)]
    try:
        eventually(is_ready, seconds=200)
        bound = [c.laddr.ip for c in psutil.Process(process.pid).net_connections()]
        assert {ip.removeprefix("::ffff:") for ip in bound} == {"127.0.0.1"}
        yield SimpleNamespace(name=name, http_url=http, grpc_url=grpc)
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("binary", [True, False])
def test_request(connect, server, binary):
    client, x = connect(server, "swap"), torch.rand(5, 2)
    out = client.request(x, binary_data=binary)
    assert torch.equal(out.logits, x.flip(1))
    assert out.model_version == ""
    assert not client.spec.config_known


def test_datatypes_come_back_exactly(connect, server):
    batch = {
        "ids": torch.tensor([[2**63 - 1], [-1]]),
        "half": torch.tensor([[0.1], [65504]], dtype=torch.float16),
        "flag": torch.tensor([[True], [False]]),
    }
    out = connect(server, "echo").request(batch | {"text": [["naïve"], [""]]})
    assert all(torch.equal(out[f"{name}_out"], sent) for name, sent in batch.items())
    assert out.text_out.tolist() == [["naïve".encode()], [b""]]


def test_infinity_arrives_or_is_refused(connect, server):
    client, x = connect(server, "swap"), torch.tensor([[torch.inf, 1]])
    if (server.name, connect.protocol) == ("mlserver", "http"):
        with pytest.raises(InputError, match="only JSON.*use gRPC"):
            client.request(x)
    else:
        assert torch.equal(client.request(x).logits, x.flip(1))


def test_map(connect, server):
    batches = list(torch.rand(20, 3, 2))
    results = [out.logits for out in connect(server, "swap").map(batches)]
    assert torch.equal(torch.stack(results), torch.stack(batches).flip(2))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_evaluate(server, protocol):
    from torchmetrics.classification import MulticlassAccuracy

    x = torch.rand(40, 2)
    labels = torch.cat([x[:30].argmin(1), x[30:].argmax(1)])  # the last ten are wrong
    batches = list(zip(x.split(8), labels.split(8), strict=True))
    metrics = {"accuracy": MulticlassAccuracy(2, average="micro")}
    with FastNNClient(getattr(server, f"{protocol}_url"), "swap") as client:
        assert evaluate(client, batches, metrics=metrics).metrics == {"accuracy": 0.75}


def test_errors_name_their_cause(connect, server):
    with pytest.raises(InputError, match="declares no"):
        connect(server, "undeclared").request({"x": [[1.0, 2.0]]})
    with pytest.raises(ModelNotFound):
        connect(server, "absent").request([[[1.0, 2.0]]])
    assert not connect(server, "swap").server.is_ready("absent")


@pytest.mark.parametrize("server", ["mlserver"], indirect=True)
def test_named_versions_and_the_list_of_models(connect, server):
    client = connect(server, "named", "v0.1.0")
    (out,) = client.map([torch.tensor([[1.0, 2.0]])])
    assert (out.logits.tolist(), out.model_version) == ([[2, 1]], "v0.1.0")
    assert {model["state"] for model in client.server.models()} == {"READY"}

from contextlib import closing

import pytest
from client.driving import background_loop, connect, connectors  # noqa: F401
from client.scripted import ScriptedGrpc, ScriptedHttp
from client.zoo import write_zoo
from server_watch import watched

from fastnn_client import LocalTriton


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    repository = tmp_path_factory.mktemp("zoo")
    write_zoo(repository)
    with watched(LocalTriton(repository, server_args=["--disable-auto-complete-config"])) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def url(request, zoo):
    return getattr(zoo, f"{request.param}_url")


@pytest.fixture(scope="session")
def scripted_http():
    with closing(ScriptedHttp()) as server:
        yield server


@pytest.fixture(scope="module")  # while it runs, grpcio cannot prepare for a fork
def scripted_grpc():
    with closing(ScriptedGrpc()) as server:
        yield server

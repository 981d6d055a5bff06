from contextlib import ExitStack
from functools import cache

import pytest
from cli.conftest import fastnn  # noqa: F401
from server_watch import watched
from stored import made_up, toys

from fastnn_client import FastNNClient, LocalTriton


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    toys.write_toys(repository := tmp_path_factory.mktemp("toys"))
    with watched(LocalTriton(repository)) as started:
        yield started


@pytest.fixture(scope="package")
def connect(server):
    """Gives the client of a toy's version."""
    with ExitStack() as stack:

        @cache
        def client(model, version=1):
            return stack.enter_context(FastNNClient(server.grpc_url, model, version))

        yield client


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    made_up.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)

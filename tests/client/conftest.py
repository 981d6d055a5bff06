import signal

import pytest
from client.driving import background_loop, connect, connectors  # noqa: F401
from client.zoo import write_zoo
from server_watch import watched

from fastnn_client import LocalTriton


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    repository = tmp_path_factory.mktemp("zoo")
    write_zoo(repository)
    with watched(LocalTriton(repository, server_args=["--disable-auto-complete-config"])) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def url(request, zoo):
    return getattr(zoo, f"{request.param}_url")

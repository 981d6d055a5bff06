"""Lets one test body drive both clients, over both protocols."""

import asyncio
import inspect
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from fastnn_client import AsyncFastNNClient, FastNNClient


class OnLoop:
    """An asyncio object behind a blocking face. All its work happens on the loop's thread."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _run(self, function, *args, **kwargs):
        async def call():
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return self._wrap(asyncio.run_coroutine_threadsafe(call(), self._loop).result())

    def _wrap(self, value):
        is_async = hasattr(type(value), "__aiter__") or type(value).__name__.startswith("Async")
        return OnLoop(value, self._loop) if is_async else value

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if inspect.isroutine(value):
            return lambda *args, **kwargs: self._run(value, *args, **kwargs)
        return self._wrap(value)

    def __iter__(self):
        return self._run(self._target.__aiter__)

    def __next__(self):
        try:
            return self._run(self._target.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        return self._run(self._target.__aenter__)

    def __exit__(self, *exception):
        self._run(self._target.__aexit__, *exception)


class Connector:
    """Makes clients of one kind, and closes them afterwards."""

    def __init__(self, protocol, loop):
        self.protocol, self.loop, self.clients = protocol, loop, []

    def url(self, server):
        return getattr(server, f"{self.protocol}_url")

    def __call__(self, where, model, *args, **options):
        url = where if isinstance(where, str | list) else self.url(where)
        if self.loop is None:
            self.clients.append(FastNNClient(url, model, *args, **options))
        else:
            self.clients.append(OnLoop(AsyncFastNNClient(url, model, *args, **options), self.loop))
        return self.clients[-1]


@pytest.fixture(scope="session")
def background_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


KINDS = ["http-sync", "grpc-sync", "http-async", "grpc-async"]


def connector_for(kind, loop):
    protocol, style = kind.split("-")
    return Connector(protocol, loop if style == "async" else None)


@pytest.fixture(params=KINDS)
def connect(request, background_loop):
    connector = connector_for(request.param, background_loop)
    yield connector
    for client in connector.clients:
        client.close()


@pytest.fixture
def connectors(background_loop):
    """All four kinds at once, for a fault that takes long to stage."""
    made = [connector_for(kind, background_loop) for kind in KINDS]
    yield made
    for client in (client for connector in made for client in connector.clients):
        client.close()


def eventually(condition, seconds=20):
    ends = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < ends, "the condition never came true"
        time.sleep(0.02)
    return result


def for_each(cases, check):
    """Run `check` on all cases at once, as each mostly waits."""
    with ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(check, cases))


@contextmanager
def frozen(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def executions(client):
    counts = [entry["inference_stats"] for entry in client.server.statistics()]
    return sum(count["success"]["count"] + count["fail"]["count"] for count in counts)


class Asking:
    """A dataset whose every item is a request."""

    def __init__(self, client):
        self.client = client

    def __len__(self):
        return 60

    def __getitem__(self, index):
        if index % 10 == 0:
            return int(self.client.submit([[[index]]]).result().x_out)
        return int(self.client.request([[[index]]]).x_out)

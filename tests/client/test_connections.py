"""Connections that fall silent, run short, or are in use when an interrupt or a fork comes."""

import asyncio
import contextlib
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from client.driving import eventually
from client.relay import Relay

from fastnn_client import AsyncFastNNClient, FastNNClient, RequestTimeout
from fastnn_client._transports import grpc_channels, grpc_connections, grpc_monitor, http_pool
from fastnn_client._transports.http_response import Response


@pytest.fixture
def proxy_to(zoo):
    with contextlib.ExitStack() as stack:
        yield lambda connect: stack.enter_context(contextlib.closing(Relay(connect.url(zoo))))


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(grpc_connections, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(grpc_connections, "_SECONDS_TO_CONFIRM", 0.01)
    monkeypatch.setattr(grpc_connections, "_PROBE_SECONDS", 0.3)


def answer(client, value, **options):
    return int(client.request([[[value]]], **options).x_out)


def test_a_connection_that_was_idle_for_long_is_not_trusted(connect, proxy_to, monkeypatch):
    proxy = proxy_to(connect)
    client = connect(proxy.url, "ticker", retries=0)
    assert len(list(client.stream(0))) == 3
    eventually(lambda: not any(c.calls for c in grpc_monitor.monitor.connections.copy()))
    proxy.silence()
    monkeypatch.setattr(http_pool, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(grpc_channels, "_IDLE_SECONDS", 0)
    assert len(list(client.stream(0))) == 3


@pytest.mark.parametrize("kind", [1, 3], ids=["sync", "async"])
def test_a_silent_grpc_connection_costs_no_request(connectors, kind, proxy_to, quick_probes):
    proxy = proxy_to(connectors[kind])
    client = connectors[kind](proxy.url, "rows")
    results = client.map([[[[value]]] for value in range(20)])
    assert int(next(results).x_out) == 0
    proxy.silence()
    assert answer(client, 7) == 7
    assert [int(out.x_out) for out in results] == list(range(1, 20))


def test_a_slow_model_is_not_a_silent_connection(connectors, proxy_to, monkeypatch):
    monkeypatch.setattr(grpc_connections, "_SECONDS_TO_CONFIRM", 20)
    monkeypatch.setattr(grpc_connections, "_PROBE_SECONDS", 0.05)
    monkeypatch.setattr(grpc_connections, "_SILENT_SECONDS", 0.01)
    proxy = proxy_to(connectors[1])
    assert answer(connectors[1](proxy.url, "rows", retries=0), -600) == -600


@pytest.mark.parametrize("kind", [0, 2], ids=["sync", "async"])
def test_silent_http_connections_cost_one_timeout_in_all(connectors, kind, proxy_to):
    proxy = proxy_to(connectors[kind])
    client = connectors[kind](proxy.url, "rows")
    list(client.map([[[[-50]]]] * 4))
    proxy.silence()
    with pytest.raises(RequestTimeout):
        answer(client, 1, timeout=0.1)
    assert answer(client, 2, timeout=20) == 2


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_gather_larger_than_the_limit_on_descriptors(url, shared_memory):
    allowed = 2 * psutil.Process().num_fds() + 200

    async def main():
        async with AsyncFastNNClient(url, "rows", retries=0, shared_memory=shared_memory) as client:
            return await asyncio.gather(*(client.request([[[n]]]) for n in range(allowed)))

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        results = asyncio.run(main())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [int(out.x_out) for out in results] == list(range(allowed))


@pytest.mark.parametrize("kind", [0, 2], ids=["sync", "async"])
def test_waiting_for_a_connection_ends_with_a_turn_or_a_timeout(connectors, kind, zoo, monkeypatch):
    monkeypatch.setattr(http_pool, "_ASSURED_CONNECTIONS", 1)
    monkeypatch.setattr(http_pool, "_MOST_CONNECTIONS", 1)
    client, once = connectors[kind](zoo, "ticker"), {"count": 1}
    with ThreadPoolExecutor(1) as threads:
        with client.stream(0, parameters={"count": 1, "ending": "silence"}):
            assert client.server.is_live()
            with pytest.raises(RequestTimeout, match="connections to .* were in use"):
                client.request(1, parameters=once, timeout=0.05)
            waiting = threads.submit(client.request, 2, parameters=once)
        assert int(waiting.result().tick) == 2


def test_a_cancelled_task_stays_cancelled_at_every_step_of_connecting(url):
    async def cancel_after(turns):
        async with AsyncFastNNClient(url, "rows") as client:
            task = asyncio.ensure_future(client.request([[[1]]]))
            for _ in range(turns):
                await asyncio.sleep(0)
            if task.cancel():
                with pytest.raises(asyncio.CancelledError):
                    await task

    for turns in range(14):
        asyncio.run(cancel_after(turns))


@pytest.mark.parametrize("while_handling_another", [False, True])
def test_ctrl_c_in_the_http_parser_stays_ctrl_c(zoo, monkeypatch, while_handling_another):
    def interrupted():
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(Response, "on_body", lambda *_: signal.raise_signal(signal.SIGINT))
            answer(client, 2)

    with FastNNClient(zoo.http_url, "rows") as client:
        answer(client, 1)
        if while_handling_another:
            try:
                raise LookupError
            except LookupError:
                interrupted()
        else:
            interrupted()
        assert answer(client, 3) == 3


def test_ctrl_c_that_leaves_grpcs_lock_held_stops_nothing(zoo, monkeypatch):
    release, held = threading.Condition.__exit__, []

    def interrupt_before_release(condition, *exception):
        if threading.current_thread() is threading.main_thread() and not held:
            held.append(condition)
            raise KeyboardInterrupt
        return release(condition, *exception)

    with FastNNClient(zoo.grpc_url, "ticker") as client:
        chunks = client.stream(0, parameters={"count": 10, "pause": 0.02})
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(threading.Condition, "__exit__", interrupt_before_release)
            client.describe()
        assert len(list(chunks)) == 10
        assert len(list(client.map([1, 2], parameters={"count": 1}, timeout=20))) == 2
        assert client.describe().name == "ticker"
    release(held[0], None, None, None)


def test_a_fork_waits_for_threads_to_leave_grpc(zoo, capfd, monkeypatch):
    monkeypatch.setattr(grpc_monitor, "_FORK_SECONDS", 20)
    rows, ticker = (FastNNClient(zoo.grpc_url, name, retries=0) for name in ("rows", "ticker"))
    stop = threading.Event()

    def repeat(work):
        while not stop.wait(0.002):
            work()

    def fork():
        if not (child := os.fork()):
            with contextlib.suppress(BaseException):
                signal.alarm(30)
                os._exit(answer(rows, 7))
            os._exit(1)
        time.sleep(0.02)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with rows, ticker, ThreadPoolExecutor(2) as threads:
        answer(rows, 1), ticker.describe()
        plan = {"count": 5, "pause": 0.01}
        works = (lambda: answer(rows, -10), lambda: list(ticker.stream(0, parameters=plan)))
        running = [threads.submit(repeat, work) for work in works]
        try:
            assert [fork() for _ in range(5)] == [7] * 5
        finally:
            stop.set()
        assert [one.result() for one in running] == [None, None]
    assert "skipping fork() handlers" not in capfd.readouterr().err

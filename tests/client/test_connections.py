"""Connections that fall silent, run short, or are in use when an interrupt or a fork comes."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from client.driving import eventually, for_each
from client.internals import has_open_grpc_calls, override
from client.relay import Relay

from fastnn_client import AsyncFastNNClient, FastNNClient, RequestTimeout


@pytest.fixture
def proxy_to(zoo):
    with contextlib.ExitStack() as stack:
        yield lambda connect: stack.enter_context(contextlib.closing(Relay(connect.url(zoo))))


def answer(client, value, **options):
    return int(client.request([[[value]]], **options).x_out)


def test_a_connection_that_was_idle_for_long_is_not_trusted(connect, proxy_to, monkeypatch):
    proxy = proxy_to(connect)
    client = connect(proxy.url, "ticker", retries=0)
    assert len(list(client.stream(0))) == 3
    eventually(lambda: not has_open_grpc_calls())
    proxy.silence()
    override(monkeypatch, idle_seconds=0)
    assert len(list(client.stream(0))) == 3


def test_a_silent_grpc_connection_is_replaced_and_a_slow_model_waited_for(connectors, proxy_to):
    def silent(connect):
        proxy = proxy_to(connect)
        client = connect(proxy.url, "rows")
        results = client.map([[[[value]]] for value in range(20)])
        assert int(next(results).x_out) == 0
        proxy.silence()
        assert answer(client, 7) == 7
        assert [int(out.x_out) for out in results] == list(range(1, 20))

    def slow(connect):
        plan = {"count": 1, "pause": 4.0}  # longer than it takes to give a silent one up
        client = connect(proxy_to(connect).url, "ticker", retries=0)
        assert int(client.request(7, parameters=plan).tick) == 7

    cases = [(check, connect) for check in (silent, slow) for connect in connectors[1::2]]
    for_each(cases, lambda case: case[0](case[1]))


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
    override(monkeypatch, http_connections=1)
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


@contextlib.contextmanager
def ctrl_c_at(is_the_place):
    """Interrupt this thread as it enters the first function whose frame `is_the_place`."""

    def watch(frame, event, _):
        if event == "call" and is_the_place(frame):
            raise KeyboardInterrupt  # which also ends the watching

    sys.setprofile(watch)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("while_handling_another", [False, True])
def test_ctrl_c_in_the_http_parser_stays_ctrl_c(zoo, while_handling_another):
    def interrupted():
        with ctrl_c_at(lambda frame: frame.f_code.co_name == "on_body"):  # httptools calls that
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


def test_ctrl_c_that_leaves_grpcs_lock_held_stops_nothing(zoo):
    held = []

    def is_releasing_a_lock(frame):
        if frame.f_code is threading.Condition.__exit__.__code__:
            held.append(frame.f_locals["self"])
        return held

    with FastNNClient(zoo.grpc_url, "ticker") as client:
        chunks = client.stream(0, parameters={"count": 10, "pause": 0.02})
        with ctrl_c_at(is_releasing_a_lock):
            client.describe()
        assert len(list(chunks)) == 10
        assert len(list(client.map([1, 2], parameters={"count": 1}, timeout=20))) == 2
        assert client.describe().name == "ticker"
    held[0].release()


def test_a_grpc_client_has_one_socket_of_its_own(connectors, proxy_to):
    proxy = proxy_to(connectors[1])
    for count in (1, 2):
        assert answer(connectors[1](proxy.url, "rows"), 1) == 1
        assert proxy.connections == count


def test_the_private_names_of_grpcio_that_the_client_uses_still_work(zoo):
    options = [("SingleThreadedUnaryStream", 1)]
    with grpc.insecure_channel(zoo.grpc_url.partition("://")[2], options) as channel:
        ready = grpc.ChannelConnectivity.READY.value[0]
        assert channel._channel.check_connectivity_state(False) != ready
        call = channel.unary_stream("/inference.GRPCInferenceService/ServerLive")(b"")
        assert "SingleThreaded" in type(call).__name__
        assert len(list(call)) == 1
        assert channel._channel.check_connectivity_state(False) == ready


def test_a_fork_waits_for_threads_to_leave_grpc(zoo, capfd, monkeypatch):
    override(monkeypatch, fork_seconds=20)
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

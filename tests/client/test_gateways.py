"""A gateway's refusals: what is waited for, what is sent again, and what never is."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import pytest
from client.driving import eventually
from client.gateways import Gateway
from client.scripted import response

from fastnn_client import FastNNClient, FastNNError, InputError, Unavailable


@pytest.fixture
def gateway(connect, zoo):
    with closing(Gateway(connect.url(zoo))) as made:
        yield made


def refuse_once(gateway, status, retry_after=None):
    refusals = [(status, retry_after)]
    gateway.refuse = lambda is_inference: is_inference and refusals and refusals.pop()


def test_a_retry_after_is_waited_out(connect, gateway):
    refuse_once(gateway, 429, "0.2")
    assert int(connect(gateway.url, "rows").request([[[1]]]).x_out) == 1
    assert gateway.arrivals[1] >= gateway.arrivals[0] + 0.2


def test_a_map_slows_down_under_a_rate_limit(connect, gateway):
    due = [time.monotonic()]

    def fifty_a_second(is_inference):
        if is_inference and due[0] > time.monotonic() + 0.2:
            return 429, None
        due[0] = max(due[0], time.monotonic()) + 0.02 * is_inference
        return None

    gateway.refuse = fifty_a_second
    found = connect(gateway.url, "rows").map(([[[n]]] for n in range(120)), concurrency=8)
    assert [int(outputs.x_out) for outputs in found] == list(range(120))
    assert len(gateway.arrivals) < 220


def test_every_request_keeps_to_a_retry_after(connect, gateway, caplog):
    client = connect(gateway.url, "rows")
    refuse_once(gateway, 429, "900")
    with ThreadPoolExecutor(1) as other, client:
        other.submit(client.request, [[[1]]], timeout=1000)
        eventually(lambda: "waiting for the server" in caplog.text)
        with pytest.raises(Unavailable, match="asked for a pause"):
            client.request([[[2]]])
    assert len(gateway.arrivals) == 1


def test_a_retry_after_past_the_timeout_fails_that_request_alone(connect, gateway):
    client = connect(gateway.url, "rows")
    refuse_once(gateway, 503, "3600")
    with pytest.raises(Unavailable, match="retry after 3600 s") as caught:
        client.request([[[1]]])
    assert caught.value.retry_after == 3600
    assert int(client.request([[[2]]]).x_out) == 2


def test_a_replica_that_asks_for_a_pause_is_passed_over(connect, gateway, zoo):
    client = connect([gateway.url, connect.url(zoo)], "rows")
    gateway.refuse = lambda is_inference: is_inference and (429, "3600")
    assert [int(client.request([[[n]]]).x_out) for n in range(30)] == list(range(30))
    assert len(gateway.arrivals) == 1


def test_closing_the_client_ends_a_wait(zoo):
    with closing(Gateway(zoo.http_url)) as gateway:
        refuse_once(gateway, 429, "900")
        with FastNNClient(gateway.url, "rows", timeout=1000) as client:
            future = client.submit([[[1]]])
            eventually(lambda: gateway.arrivals)
        with pytest.raises(FastNNError, match="closed"):
            future.result(30)


@pytest.mark.parametrize("status", [502, 504])
def test_only_a_plain_request_is_repeated_after_a_proxy_gave_up(connect, gateway, status):
    refuse_once(gateway, status)
    assert int(connect(gateway.url, "rows").request([[[1]]]).x_out) == 1

    refuse_once(gateway, status)
    with pytest.raises(Unavailable) as caught:
        list(connect(gateway.url, "ticker").stream(0))
    assert caught.value.may_have_run
    assert len(gateway.arrivals) == 3

    with connect(gateway.url, "accumulator").sequence() as steps:
        steps.request(1)
        refuse_once(gateway, status)
        with pytest.raises(Unavailable):
            steps.request(10)
        with pytest.raises(InputError, match="unknown state"):
            steps.request(10)


def test_a_stream_is_sent_again_if_it_cannot_be_running(connect, gateway):
    client = connect(gateway.url, "ticker")
    refuse_once(gateway, 503)
    assert [int(chunk.tick) for chunk in client.stream(0)] == [0, 1, 2]

    outage = [(502, None)] * 3  # the stream, the ping, and the first check
    gateway.refuse = lambda _: outage and outage.pop()
    assert [int(chunk.tick) for chunk in client.stream(0)] == [0, 1, 2]
    assert len(gateway.arrivals) == 4


def refusal(server, reply):
    client = FastNNClient(server.play(reply), "m", retries=0)
    with client, pytest.raises(Unavailable) as caught:
        client.request([[1]])
    return caught.value


def test_the_forms_of_retry_after(scripted_http, scripted_grpc):
    def wait(value):
        reply = response(b"", 429, more=f"Retry-After: {value}\r\n")
        return refusal(scripted_http, reply).retry_after

    assert [wait(value) for value in ("8", " 0.5 ", "-1", "soon", "", "9" * 400)] == [
        8,
        0.5,
        *[None] * 4,
    ]
    assert wait(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=60)
    assert wait(formatdate(0, usegmt=True)) == 0
    limited = "RESOURCE_EXHAUSTED", "slow down", {"grpc-retry-pushback-ms": "250"}
    assert refusal(scripted_grpc, limited).retry_after == 0.25


@pytest.mark.parametrize(
    ("words", "may_have_run"),
    [
        ("Exceeds maximum queue size", False),
        ("Request timeout expired", False),
        ("no healthy upstream", False),
        ("disconnect/reset before headers. reset reason: remote connection failure", False),
        ("disconnect/reset before headers. reset reason: connection termination", True),
        ("upstream request timeout", True),
    ],
)
def test_a_busy_server_is_told_from_a_proxy_that_gave_up(
    scripted_http, scripted_grpc, words, may_have_run
):
    assert refusal(scripted_http, response(words.encode(), 503)).may_have_run is may_have_run
    assert refusal(scripted_grpc, ("UNAVAILABLE", words, {})).may_have_run is may_have_run


def test_without_retries_no_other_replica_gets_the_rows_again(connect, gateway):
    client = connect([gateway.url, gateway.url], "rows", retries=0)
    refuse_once(gateway, 503)
    with pytest.raises(Unavailable):
        client.request([[[1]]])
    assert len(gateway.arrivals) == 1

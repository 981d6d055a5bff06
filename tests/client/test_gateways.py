"""A gateway's refusals: what is waited for, what is sent again, and what never is."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate

import pytest
from client.driving import eventually, for_each
from client.gateways import Gateway

from fastnn_client import FastNNClient, FastNNError, InputError, Unavailable
from fastnn_client._codecs.statuses import grpc_error, http_error


@pytest.fixture
def gateway(connect, zoo):
    with closing(Gateway(connect.url(zoo))) as made:
        yield made


def refuse_once(gateway, status, retry_after=None):
    refusals = [(status, retry_after)]
    gateway.refuse = lambda is_inference: is_inference and refusals and refusals.pop()


def test_every_request_keeps_to_a_retry_after(connectors, zoo):
    def check(connect):
        with closing(Gateway(connect.url(zoo))) as gateway, ThreadPoolExecutor(1) as other:
            client = connect(gateway.url, "rows")
            refuse_once(gateway, 429, "1")
            first = other.submit(client.request, [[[1]]])
            eventually(lambda: gateway.arrivals)
            time.sleep(0.6)
            assert [int(client.request([[[2]]]).x_out), int(first.result().x_out)] == [2, 1]
            refused, *later = gateway.arrivals
            assert len(later) == 2
            assert min(later) >= refused + 1

    for_each(connectors, check)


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


def test_the_forms_of_retry_after():
    def wait(value):
        return http_error(429, b"", value.encode()).retry_after

    assert [wait(value) for value in ("8", " 0.5 ", "-1", "soon", "", "9" * 400)] == [
        8,
        0.5,
        *[None] * 4,
    ]
    assert wait(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=60)
    assert wait(formatdate(0, usegmt=True)) == 0
    limited = grpc_error("RESOURCE_EXHAUSTED", "slow down", "s", {"grpc-retry-pushback-ms": "250"})
    assert (type(limited), limited.retry_after) == (Unavailable, 0.25)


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
def test_a_busy_server_is_told_from_a_proxy_that_gave_up(words, may_have_run):
    assert http_error(503, words.encode()).may_have_run is may_have_run
    assert grpc_error("UNAVAILABLE", words, "s").may_have_run is may_have_run

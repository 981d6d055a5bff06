"""Replies that no real Triton can be made to send, from scripted servers."""

import json
import tracemalloc

import pytest
from client.internals import override
from client.scripted import DECOUPLED, EVENTS, TENSOR, chunked, response
from tritonclient.grpc import service_pb2

from fastnn_client import FastNNClient, ProtocolError, ServerError, TransportError, Unavailable


def binary(count, size, data, length=None):
    output = TENSOR | {"shape": [count], "parameters": {"binary_data_size": size}}
    header = json.dumps({"outputs": [output]}).encode()
    length = length and len(header) + length
    return response(
        header + data, 200, length, f"Inference-Header-Content-Length: {len(header)}\r\n"
    )


@pytest.fixture(params=[0, 2], ids=["sync", "async"])
def client_for(request, connectors, scripted_http):
    def make(model, reply):
        url = scripted_http.play(reply, config=DECOUPLED if model == "streamer" else None)
        return connectors[request.param](url, model, retries=0)

    return make


REPLIES = {
    "page": (response(b"<html>Sign in</html>"), ProtocolError, "HTTP 200.*<html>Sign in"),
    "error page": (response(b"<h1>Oops</h1>", 500), ServerError, "HTTP 500 with '<h1>Oops"),
    "empty 504": (response(b"", 504), Unavailable, "HTTP 504 with an empty body"),
    "redirect": (response(b"", 302), ProtocolError, "HTTP 302"),
    "cut": (binary(4, 4, b"ab", 4), TransportError, "middle of the reply.*HTTP 200.*outputs"),
    "short": (binary(4, 4, b"ab"), ProtocolError, "shorter than"),
    "long": (binary(4, 4, b"abcdef"), ProtocolError, "longer than"),
    "size against shape": (binary(4, 3, b"abc"), ProtocolError, "cannot take the 3 bytes"),
    "boast": (binary(2 * 10**9, 2 * 10**9, b"ab", 2 * 10**9), TransportError, "middle"),
    "past the limit": (response(b"{", length=2**40), ProtocolError, "over the limit"),
    "nested": (response(b"[" * 100_000), ProtocolError, "expected JSON"),
    "not HTTP": (b"SSH-2.0\r\n", ProtocolError, "not valid HTTP"),
    "endless headers": (
        b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 300_000,
        ProtocolError,
        "headers are over",
    ),
    "two replies": (binary(1, 1, b"a") * 2, ProtocolError, "not valid HTTP"),
    "silent close": (b"", TransportError, "without answering"),
}


@pytest.mark.parametrize("case", REPLIES)
def test_a_bad_reply_is_a_typed_error_and_allocates_little(client_for, case):
    reply, kind, message = REPLIES[case]
    client = client_for("model", reply)
    client.describe()
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=message) as caught:
            client.request([[1]])
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
    assert type(caught.value) is kind


def test_a_reply_past_the_first_allocation_arrives_whole(client_for):
    data = bytes(range(127)) * 600_000
    reply = b"HTTP/1.1 100 Continue\r\n\r\n" + binary(len(data), len(data), data)
    assert client_for("model", reply).request([[1]]).as_numpy("y").tobytes() == data


def test_json_may_be_nested_and_hold_nulls(client_for):
    output = TENSOR | {"shape": [2, 2], "data": [[1, 2], [3, 4]], "parameters": None}
    document = {"model_version": None, "outputs": [output], "parameters": None}
    out = client_for("model", response(json.dumps(document).encode())).request([[1]])
    assert (out.y.tolist(), out.model_version) == ([[1, 2], [3, 4]], "")


def test_grpc_typed_contents_are_read_and_checked(scripted_grpc):
    def request():
        with FastNNClient(scripted_grpc.play(reply.SerializeToString()), "model") as client:
            return client.request([[1]])

    reply = service_pb2.ModelInferResponse()
    reply.outputs.add(name="t", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"\xff")
    numbers = reply.outputs.add(name="y", datatype="INT8", shape=[1, 2]).contents.int_contents
    numbers.extend([1, -128])
    assert [value.tolist() for value in request().values()] == [[[1, -128]], [b"\xff"]]
    for wrong, message in ([1, 300], "does not fit"), ([1], "does not have the shape"):
        numbers[:] = wrong
        with pytest.raises(ProtocolError, match=message):
            request()


GOOD = b'data: {"y": [1, 2]}\n\n'
STREAMS = {
    "cut": (chunked(GOOD), TransportError, "middle of the reply"),
    "no framing": (EVENTS + b"\r\n" + GOOD, TransportError, "HTTP/1.0"),
    "half an event": (chunked(GOOD, b'data: {"y"', b""), ProtocolError, "middle of an event"),
    "wrapping": (chunked(GOOD, b'data: {"y": 300}\n\n', b""), ProtocolError, "does not fit"),
    "huge": (chunked(GOOD, b"data: " + b"1" * 2**22, b""), ProtocolError, "over the limit"),
}


@pytest.mark.parametrize("case", STREAMS)
def test_a_bad_stream_never_ends_quietly(client_for, case, monkeypatch):
    override(monkeypatch, event_bytes=2**20)
    reply, kind, message = STREAMS[case]
    chunks = client_for("streamer", reply).stream([[1]])
    assert next(chunks).y.tolist() == [1, 2]
    with pytest.raises(kind, match=message):
        next(chunks)


def test_without_retries_an_answer_of_a_new_signature_is_kept(client_for, scripted_http):
    output = TENSOR | {"datatype": "FP32", "shape": [1], "data": [0.5]}
    client = client_for("model", response(json.dumps({"outputs": [output]}).encode()))
    client.describe()
    scripted_http.metadata = {"inputs": [TENSOR], "outputs": [output]}
    before = scripted_http.inferences
    assert client.request([[1]]).y.tolist() == [0.5]
    assert scripted_http.inferences == before + 1

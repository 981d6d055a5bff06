"""Casting, splitting and the codecs, against exact arithmetic and against tritonclient."""

import contextlib
import json
import math
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from client.scripted import DECOUPLED, EVENTS, TENSOR, chunked, response
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from fastnn_client import FastNNClient, FastNNError, InputError

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
FLOATS = {"FP16": (11, 15), "BF16": (8, 127), "FP32": (24, 127), "FP64": (53, 1023)}
near_a_power = st.builds(
    lambda sign, power, step: sign * 2**power + step,
    st.sampled_from([1, -1]),
    st.integers(0, 66),
    st.integers(-2, 2),
)
numbers = near_a_power | near_a_power.map(float) | st.floats(allow_nan=False, allow_infinity=False)
shapes = arrays.array_shapes(min_side=0, max_side=4)
numeric = arrays.arrays(
    st.sampled_from(["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]), shapes
)
strings = st.lists(st.binary(), min_size=1).map(lambda items: np.array(items, object))
TWO_OUTPUTS = {
    "inputs": [TENSOR],
    "outputs": [TENSOR, {"name": "s", "datatype": "BYTES", "shape": [1]}],
}


@pytest.fixture(scope="module")
def echo(zoo):
    with FastNNClient(zoo.http_url, "dtypes") as client:
        yield client


def answers(server, reply, metadata=TWO_OUTPUTS, config=None, batch=([1],)):
    """The outputs that a new client makes of a scripted reply."""
    with FastNNClient(server.play(reply, metadata, config), "m", retries=0) as client:
        return list(client.stream(batch))


def nearest(number, digits, top):
    """The nearest float of a format, ties to even, in exact arithmetic. `None` is an overflow."""
    exponent = max(math.frexp(number)[1] - 1, 1 - top)
    step = Fraction(2) ** (exponent - digits + 1)
    rounded = round(Fraction(number) / step) * step
    return rounded if abs(rounded) < 2 ** (top + 1) else None


@settings(max_examples=600)
@given(numbers, st.sampled_from([*INTEGERS, *FLOATS]), st.sampled_from(["list", "mixed", "array"]))
@example(1 + 2**-8 + 2**-40, "BF16", "array")  # a tie only after rounding to FP32
@example(2**63 - 1, "FP64", "array")
@example(2.0**63, "INT64", "array")
def test_a_cast_is_exact_or_nearest_or_refused(echo, number, datatype, form):
    if datatype in FLOATS:
        expected = nearest(number, *FLOATS[datatype])
        expected = None if isinstance(number, int) and expected != number else expected
    else:
        info = np.iinfo(datatype.lower())
        expected = int(number) if number == int(number) and info.min <= number <= info.max else None
    value = {"list": [number], "mixed": [number, 1.0], "array": np.array([number])}[form]
    if expected is None:
        with pytest.raises(InputError):
            echo.request({datatype: value})
    else:
        assert echo.request({datatype: value})[f"{datatype}_out"].tolist()[0] == expected


def test_splitting_and_joining_change_nothing(zoo):
    with FastNNClient(zoo.http_url, "rows") as client:
        for rows in range(1, 18):
            out = client.request(x := np.arange(rows * 2).reshape(rows, 2))
            assert out.x_out.tolist() == x.tolist()
            assert out.rows.flatten().tolist() == [4] * (rows - rows % 4) + [rows % 4] * (rows % 4)


def test_a_shape_tensor_has_no_batch_axis_and_is_never_split(scripted_http):
    metadata = {"inputs": [TENSOR, {"name": "s", "datatype": "INT32", "shape": [-1, 2]}]}
    config = {"max_batch_size": 2, "input": [{"name": "s", "dims": [2], "is_shape_tensor": True}]}
    client = FastNNClient(scripted_http.play(b"", metadata | {"outputs": []}, config), "m")
    assert client.spec.inputs[1].shape == (2,)
    with pytest.raises(InputError, match="cannot be split"):
        client.request({"y": [1, 2, 3], "s": [4, 5]})


def reference_bytes(array):
    return serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()


@given(numeric | numeric.map(np.transpose) | strings)
def test_requests_equal_tritonclients(scripted_http, scripted_grpc, array):
    datatype, shape = np_to_triton_dtype(array.dtype), list(array.shape)
    metadata = {"inputs": [{"name": "x", "datatype": datatype, "shape": shape}], "outputs": []}
    by_hand = tritonclient.http.InferInput("x", shape, datatype).set_data_from_numpy(array)
    body, size = tritonclient.http.InferenceServerClient.generate_request_body([by_hand])

    answers(scripted_http, response(b'{"outputs": []}'), metadata, batch=array)
    sent, end = scripted_http.received, scripted_http.headers["Inference-Header-Content-Length"]
    assert json.loads(sent[: int(end)]) == json.loads(body[:size])
    assert sent[int(end) :] == (body[size:] if size else b"")

    answers(scripted_grpc, b"", metadata, batch=array)
    message = service_pb2.ModelInferRequest.FromString(scripted_grpc.received)
    assert (message.inputs[0].datatype, tuple(message.inputs[0].shape)) == (datatype, array.shape)
    assert list(message.raw_input_contents) == [reference_bytes(array)]


@given(numeric | strings)
def test_replies_equal_tritonclients(scripted_grpc, array):
    message = service_pb2.ModelInferResponse(
        model_name="m", raw_output_contents=[reference_bytes(array)]
    )
    message.outputs.add(name="y", datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
    ours = answers(scripted_grpc, message.SerializeToString())[0].as_numpy("y")
    theirs = tritonclient.grpc.InferResult(message).as_numpy("y")
    np.testing.assert_array_equal(ours, theirs, strict=array.size > 0)
    assert ours.flags.writeable


@settings(max_examples=40)
@given(st.sets(st.integers(1, 60)))
def test_events_survive_any_cut(scripted_http, cuts):
    body = b': hello\r\n\r\ndata: {"y":\r\ndata: [1, 2]}\r\n\r\ndata:{"s":"\xff\xc3\xa9"}\n\n'
    reply = [EVENTS + b"Content-Length: %d\r\n\r\n" % len(body)]
    reply += [body[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    outputs = answers(scripted_http, reply, config=DECOUPLED)
    found = [value.tolist() for out in outputs for value in out.values()]
    assert found == [[1, 2], [b"\xff\xc3\xa9"]]


WORDS = """outputs inputs name datatype shape parameters binary_data_size data y s error versions
INT8 FP32 BYTES input dims"""
words = st.sampled_from(WORDS.split())
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4),
    max_leaves=8,
)
entries = st.fixed_dictionaries(
    {
        "name": words | documents,
        "datatype": st.sampled_from(["INT8", "FP32", "BYTES", "BOOL", "BF16"]) | documents,
        "shape": st.lists(st.integers(-1, 3), max_size=2) | documents,
        "data": st.lists(documents, max_size=2),
    },
    optional={"parameters": st.fixed_dictionaries({"binary_data_size": documents}) | documents},
)


def with_binary(header, raw):
    return response(header + raw, more=f"Inference-Header-Content-Length: {len(header)}\r\n")


@settings(max_examples=200)
@given(
    documents
    | st.fixed_dictionaries({"outputs": st.lists(entries, max_size=1), "inputs": st.just([])}),
    st.binary(max_size=12),
)
def test_fuzzed_json_raises_only_our_errors(scripted_http, document, raw):
    body = json.dumps(document).encode()
    with pytest.raises(FastNNError):
        answers(scripted_http, response(body, 500))
    with contextlib.suppress(FastNNError):
        answers(scripted_http, chunked(b"data: %s\n\n" % body, b""), config=DECOUPLED)
    with contextlib.suppress(FastNNError):
        FastNNClient(scripted_http.play(b"", document, document), "m").describe()
    for reply in (response(body), with_binary(body, raw)):
        with contextlib.suppress(FastNNError):
            answers(scripted_http, reply)


def test_the_fuzzed_decoders_accept_a_sound_document(scripted_http):
    output = {"name": "y", "datatype": "INT8", "shape": [2], "data": [1, 2]}
    document = {"outputs": [output], "inputs": []}
    (out,) = answers(scripted_http, with_binary(json.dumps(document).encode(), b""))
    assert out.y.tolist() == [1, 2]
    client = FastNNClient(scripted_http.play(b"", document, document), "m")
    assert client.spec.outputs[0].shape == (2,)


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4), st.integers(0, 200)
)
@example(changes=[], length=200)
def test_fuzzed_protobuf_raises_only_our_errors(scripted_grpc, changes, length):
    values = np.ones((2, 2), "i2"), np.array([b"ab", b""], object)
    reply = service_pb2.ModelInferResponse(raw_output_contents=map(reference_bytes, values))
    reply.parameters["flag"].bool_param = True
    for name, array in zip("ys", values, strict=True):
        reply.outputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
    message = bytearray(
        service_pb2.ModelStreamInferResponse(infer_response=reply).SerializeToString()
    )
    for position, byte in changes:
        message[position % len(message)] = byte
    found = []
    with contextlib.suppress(FastNNError):
        found = answers(scripted_grpc, bytes(message[:length]), config=DECOUPLED)
    if not changes and length >= len(message):  # refusing everything must not pass
        assert [value.tolist() for value in found[0].values()] == [[[1, 1], [1, 1]], [b"ab", b""]]


def test_replies_of_one_length_are_not_mistaken_for_each_other(scripted_grpc):
    for version, name, cut in [("1", "a", 1), ("2", "a", 1), ("2", "b", 1), ("2", "b", 2)] * 2:
        parts = [b"\x01\x02\x03"[:cut], b"\x01\x02\x03"[cut:]]
        message = service_pb2.ModelInferResponse(model_version=version, raw_output_contents=parts)
        for label, part in zip((name, "z"), parts, strict=True):
            message.outputs.add(name=label, datatype="UINT8", shape=[len(part)])
        (out,) = answers(scripted_grpc, message.SerializeToString())
        assert (out.model_version, list(out)) == (version, [name, "z"])
        assert [tensor.numpy().tobytes() for tensor in out.values()] == parts

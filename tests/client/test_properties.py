"""Casting, splitting and the codecs, against exact arithmetic and against tritonclient."""

import contextlib
import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from fastnn_client import FastNNError, InputError, ModelSpec, TensorSpec
from fastnn_client._binding.arrays import to_array
from fastnn_client._binding.binding import Bound
from fastnn_client._binding.splitting import join, split
from fastnn_client._codecs import descriptions, events, grpc, http, tensors
from fastnn_client._codecs.documents import tensor_from_json
from fastnn_client._codecs.statuses import http_error
from fastnn_client._protocol.messages import Reply, Request, Tensor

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
SPEC = ModelSpec("m", outputs=(TensorSpec("y", "INT8", (-1,)), TensorSpec("s", "BYTES", (1,))))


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
def test_a_cast_is_exact_or_nearest_or_refused(number, datatype, form):
    if datatype in FLOATS:
        expected = nearest(number, *FLOATS[datatype])
        expected = None if isinstance(number, int) and expected != number else expected
    else:
        info = np.iinfo(datatype.lower())
        expected = int(number) if number == int(number) and info.min <= number <= info.max else None
    value = {"list": [number], "mixed": [number, 1.0], "array": np.array([number])}[form]
    if expected is None:
        with pytest.raises(InputError):
            to_array(value, datatype)
        return
    result = to_array(value, datatype)
    if datatype == "BF16":
        result = torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    assert result.tolist()[0] == expected


@given(st.integers(1, 40), st.integers(1, 9))
def test_splitting_and_joining_change_nothing(rows, most):
    inputs = (Tensor("x", "INT64", np.arange(rows * 2).reshape(rows, 2)),)
    pieces = split(Bound(inputs, rows, False), ModelSpec("m", max_batch_size=most))
    assert len(pieces) == math.ceil(rows / most)
    assert max(len(piece[0].array) for piece in pieces) <= most
    joined = join([Reply("m", "1", piece) for piece in pieces], pieces)
    np.testing.assert_array_equal(joined.outputs[0].array, inputs[0].array)


def test_a_shape_tensor_has_no_batch_axis_and_is_never_split():
    listed = [{"name": "s", "datatype": "INT32", "shape": [-1, 2]}]
    config = {"max_batch_size": 2, "input": [{"name": "s", "dims": [2], "is_shape_tensor": True}]}
    spec = descriptions.read_spec("m", {"inputs": listed, "outputs": []}, config)
    assert spec.inputs[0].shape == (2,)
    with pytest.raises(InputError, match="cannot be split"):
        split(Bound((Tensor("x", "INT8", np.ones(3, "i1")),), 3, False), spec)


def request_for(array):
    datatype = np_to_triton_dtype(array.dtype)
    return Request(SPEC, (Tensor("x", datatype, to_array(array, datatype)),)), datatype


def reference_bytes(array):
    return serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()


@given(numeric | numeric.map(np.transpose) | strings)
def test_requests_equal_tritonclients(array):
    request, datatype = request_for(array)
    by_hand = tritonclient.http.InferInput("x", list(array.shape), datatype).set_data_from_numpy(
        array
    )
    body, size = tritonclient.http.InferenceServerClient.generate_request_body([by_hand])
    header, *buffers = http.encode_request(request)
    assert json.loads(header) == json.loads(body[:size])
    assert b"".join(buffers) == (body[size:] if size else b"")

    message = service_pb2.ModelInferRequest.FromString(b"".join(grpc.encode_request(request)))
    assert (message.inputs[0].datatype, tuple(message.inputs[0].shape)) == (datatype, array.shape)
    assert list(message.raw_input_contents) == [reference_bytes(array)]


@given(numeric | strings)
def test_replies_equal_tritonclients(array):
    message = service_pb2.ModelInferResponse(
        model_name="m", raw_output_contents=[reference_bytes(array)]
    )
    message.outputs.add(name="y", datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
    (ours,) = grpc.decode_reply(message.SerializeToString(), {}).outputs
    theirs = tritonclient.grpc.InferResult(message).as_numpy("y")
    np.testing.assert_array_equal(ours.array, theirs, strict=array.size > 0)
    assert ours.array.flags.writeable


@given(st.lists(st.integers(0, 60)))
def test_events_survive_any_cut(cuts):
    body = b': hello\r\n\r\ndata: {"y":\r\ndata: [1, 2]}\r\n\r\ndata:{"s":"\xff\xc3\xa9"}\n\n'
    decoder, edges = events.EventDecoder(Request(SPEC, ())), [0, *sorted(cuts), None]
    found = [e for a, b in zip(edges, edges[1:], strict=False) for e in decoder.feed(body[a:b])]  # noqa: RUF007
    decoder.finish()
    values = [decoder.decode(event).outputs[0].array.tolist() for event in found]
    assert values == [[1, 2], [b"\xff\xc3\xa9"]]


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


def decode_tensors(body, raw):
    found = []
    for layout, size, data in http.decode_header(body).entries:
        found.append(
            tensor_from_json(layout, data) if size is None else tensors.decode_tensor(layout, raw)
        )
        assert found[-1].array.shape == layout.shape
    return found


@settings(max_examples=200)
@given(
    documents
    | st.fixed_dictionaries({"outputs": st.lists(entries, max_size=1), "inputs": st.just([])}),
    st.binary(max_size=12),
)
def test_fuzzed_json_raises_only_our_errors(document, raw):
    body = json.dumps(document).encode()
    assert isinstance(http_error(500, body), FastNNError)
    with contextlib.suppress(FastNNError):
        events.EventDecoder(Request(SPEC, ())).decode(body)
    with contextlib.suppress(FastNNError):
        if isinstance(document, dict):
            descriptions.read_spec("m", document, document)
    with contextlib.suppress(FastNNError):
        decode_tensors(body, raw)


def test_the_fuzzed_decoders_accept_a_sound_document():
    output = {"name": "y", "datatype": "INT8", "shape": [2], "data": [1, 2]}
    document = {"outputs": [output], "inputs": []}
    assert decode_tensors(json.dumps(document).encode(), b"")[0].array.tolist() == [1, 2]
    assert descriptions.read_spec("m", document, document).outputs[0].shape == (2,)


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4), st.integers(0, 200)
)
@example(changes=[], length=200)
def test_fuzzed_protobuf_raises_only_our_errors(changes, length):
    outputs = (
        Tensor("y", "INT16", np.ones((2, 2), "i2")),
        Tensor("s", "BYTES", np.array([b"ab", b""], object)),
    )
    response = grpc.render_response(Reply("m", "1", outputs, {"flag": True}), False)
    message = bytearray(
        service_pb2.ModelStreamInferResponse(infer_response=response).SerializeToString()
    )
    for position, byte in changes:
        message[position % len(message)] = byte
    with contextlib.suppress(FastNNError):
        reply = grpc.decode_stream_reply(bytes(message[:length]))
        assert all(isinstance(tensor.array, np.ndarray) for tensor in reply.outputs)
    if not changes and length >= len(message):  # refusing everything must not pass
        whole = grpc.decode_stream_reply(bytes(message))
        assert [t.array.tolist() for t in whole.outputs] == [[[1, 1], [1, 1]], [b"ab", b""]]


def test_replies_of_one_length_are_not_mistaken_for_each_other():
    for version, name, cut in [("1", "a", 1), ("2", "a", 1), ("2", "b", 1), ("2", "b", 2)] * 2:
        parts = [b"\x01\x02\x03"[:cut], b"\x01\x02\x03"[cut:]]
        message = service_pb2.ModelInferResponse(model_version=version, raw_output_contents=parts)
        for label, part in zip((name, "z"), parts, strict=True):
            message.outputs.add(name=label, datatype="UINT8", shape=[len(part)])
        reply = grpc.decode_reply(message.SerializeToString(), {})
        assert (reply.version, reply.outputs[0].name) == (version, name)
        assert [tensor.array.tobytes() for tensor in reply.outputs] == parts

"""Streams over HTTP: `generate_stream` takes flat JSON and answers with server-sent events."""

import math
from typing import Any, NoReturn

from fastnn_client._codecs.documents import json_values, read_object, tensor_from_json, write_json
from fastnn_client._codecs.statuses import stream_error
from fastnn_client._codecs.tensors import Layout
from fastnn_client._values import limits
from fastnn_client._values.datatypes import HALF_FLOATS
from fastnn_client._values.errors import InputError, ProtocolError
from fastnn_client._values.messages import Reply, Request

Shape = tuple[int, ...]

_TAKEN_KEYS = frozenset({"id", "parameters", "model_name", "model_version"})


def encode_request(request: Request) -> bytes:
    """The request's body, if both it and its answers can travel as JSON unharmed."""
    declared = {entry.name: entry.shape for entry in request.spec.inputs}
    body: dict[str, Any] = {}
    for tensor in request.inputs:
        values = json_values(tensor)
        if values is None:
            _refuse(f"input {tensor.name!r} is binary or a 16-bit float")
        # The server is sent no shape, and guesses one.
        if not values or _spread(len(values), declared[tensor.name]) != tensor.array.shape:
            _refuse(f"input {tensor.name!r} would lose its shape {list(tensor.array.shape)}")
        body[tensor.name] = values
    for output in request.spec.outputs:
        if output.datatype in HALF_FLOATS:
            _refuse(f"output {output.name!r} is {output.datatype}")
    for name, _, shape in _wanted(request):
        if shape.count(-1) > 1:
            _refuse(f"output {name!r} has more than one free axis")
    for name in _TAKEN_KEYS & {*body, *(output.name for output in request.spec.outputs)}:
        _refuse(f"the tensor name {name!r} means something else there")
    if request.parameters:
        body["parameters"] = dict(request.parameters)
    return write_json(body)


class EventDecoder:
    """Turns the body of one stream, in pieces of any size, into replies."""

    def __init__(self, request: Request) -> None:
        self._wanted = _wanted(request)
        self._has_error_output = any(output.name == "error" for output in request.spec.outputs)
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        *lines, rest = piece.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
                self._size += len(line)
                self._check_size()
            elif line in (b"", b"\r") and self._data:
                events.append(b"\n".join(self._data))
                self._data, self._size = [], 0
        self._check_size()
        return events

    def finish(self) -> None:
        if self._data or self._line.strip():
            raise ProtocolError("the stream ended in the middle of an event")

    def decode(self, event: bytes) -> Reply:
        document = read_object(event)
        if "error" in document and not (self._has_error_output and "model_name" in document):
            raise stream_error(str(document["error"]))
        outputs = []
        for name, datatype, declared in self._wanted:
            if name in document:
                values = document[name] if isinstance(document[name], list) else [document[name]]
                # Some backends answer in another shape than they declare: those stay flat.
                shape = _spread(len(values), declared) or (len(values),)
                outputs.append(tensor_from_json(Layout(name, datatype, shape, None), values))
        model, version = document.get("model_name", ""), document.get("model_version", "")
        return Reply(str(model), str(version), tuple(outputs), binary=False)

    def _check_size(self) -> None:
        if self._size + len(self._line) > limits.EVENT_BYTES:
            raise ProtocolError(
                f"an event is over the limit of {limits.EVENT_BYTES} bytes: use gRPC"
            )


def _wanted(request: Request) -> list[tuple[str, str, Shape]]:
    """The outputs asked for, with the batch axis filled in."""
    spec = request.spec
    rows = len(request.inputs[0].array) if spec.max_batch_size and request.inputs else None
    return [
        (o.name, o.datatype, o.shape if rows is None or o.is_shape_tensor else (rows, *o.shape[1:]))
        for o in spec.outputs
        if not request.outputs or o.name in request.outputs
    ]


def _spread(count: int, declared: Shape) -> Shape | None:
    """The shape of `count` elements if the last free axis takes all that the fixed ones leave."""
    fixed = math.prod(size for size in declared if size != -1)
    shape = [1 if size == -1 else size for size in declared]
    if -1 in declared and fixed:
        shape[len(declared) - 1 - declared[::-1].index(-1)] = count // fixed
    return tuple(shape) if math.prod(shape) == count else None


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"a stream over HTTP cannot carry this, as {reason}: use gRPC (grpc://)")

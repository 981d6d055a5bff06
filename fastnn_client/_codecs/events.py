"""Streams over HTTP: `generate_stream` takes flat JSON and answers with server-sent events."""

import math
from typing import Any, NoReturn

from fastnn_client._codecs.documents import json_values, read_object, tensor_from_json, write_json
from fastnn_client._codecs.statuses import stream_error
from fastnn_client._codecs.tensors import Layout
from fastnn_client._errors import InputError, ProtocolError
from fastnn_client._protocol import limits
from fastnn_client._protocol.datatypes import HALF_FLOATS
from fastnn_client._protocol.messages import Reply, Request
from fastnn_client._protocol.spec import ModelSpec, TensorSpec

Shape = tuple[int, ...]

_TAKEN_KEYS = frozenset({"id", "parameters", "model_name", "model_version"})
# The server hands these to the model as plain parameters, and does not act on them.
_UNREAD_PARAMETERS = ("sequence_id", "priority", "timeout")


def encode_request(request: Request) -> bytes:
    """The request's body, if both it and its answers can travel as JSON unharmed."""
    for name in _UNREAD_PARAMETERS:
        if name in request.call.parameters:
            _refuse(f"the server would ignore its {name}")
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
    for output in _wanted(request):
        if output.datatype in HALF_FLOATS:
            _refuse(f"output {output.name!r} is {output.datatype}")
        if output.datatype != "BYTES":  # a text model's responses each hold one
            _check_free_axes(request.spec, output)
        if not _row_sizes(request.spec):
            _check_rows_known(request, output)
    for name in _TAKEN_KEYS & {*body, *(output.name for output in request.spec.outputs)}:
        _refuse(f"the tensor name {name!r} means something else there")
    if request.call.parameters:
        body["parameters"] = dict(request.call.parameters)
    if request.call.request_id:
        body["id"] = request.call.request_id
    return write_json(body)


class EventDecoder:
    """Turns the body of one stream, in pieces of any size, into replies."""

    def __init__(self, request: Request) -> None:
        self._request, self._wanted = request, _wanted(request)
        self._row_sizes = _row_sizes(request.spec) if _rows_sent(request) > 1 else {}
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
        rows, outputs = self._rows_in(document), []
        for output in self._wanted:
            if output.name in document:
                values, declared = _listed(document[output.name]), output.shape
                if len(values) > 1:
                    _check_free_axes(self._request.spec, output)
                if _has_rows(self._request.spec, output):
                    if rows is None:
                        _check_rows_known(self._request, output)
                    declared = (rows or -1, *declared[1:])
                # Some backends answer in another shape than they declare: those stay flat.
                shape = _spread(len(values), declared) or (len(values),)
                layout = Layout(output.name, output.datatype, shape, None)
                outputs.append(tensor_from_json(layout, values))
        model, version = document.get("model_name", ""), document.get("model_version", "")
        return Reply(str(model), str(version), tuple(outputs), binary=False)

    def _rows_in(self, document: dict[str, Any]) -> int | None:
        """A model may answer a batch a row at a time. Only outputs of a fixed size show that."""
        if _rows_sent(self._request) <= 1:
            return 1
        sizes = self._row_sizes.items()
        counts = {len(_listed(document[name])) / size for name, size in sizes if name in document}
        return int(rows) if len(counts) == 1 and (rows := counts.pop()).is_integer() else None

    def _check_size(self) -> None:
        if self._size + len(self._line) > limits.EVENT_BYTES:
            raise ProtocolError(
                f"an event is over the limit of {limits.EVENT_BYTES} bytes: use gRPC"
            )


def _wanted(request: Request) -> list[TensorSpec]:
    asked = request.call.outputs
    return [output for output in request.spec.outputs if not asked or output.name in asked]


def _has_rows(spec: ModelSpec, output: TensorSpec) -> bool:
    return bool(spec.max_batch_size) and not output.is_shape_tensor


def _check_free_axes(spec: ModelSpec, output: TensorSpec) -> None:
    if output.shape[_has_rows(spec, output) :].count(-1) > 1:
        _refuse(f"output {output.name!r} has more than one free axis")


def _rows_sent(request: Request) -> int:
    return len(request.inputs[0].array) if request.spec.max_batch_size and request.inputs else 1


def _row_sizes(spec: ModelSpec) -> dict[str, int]:
    """The elements in a row of each output that has a fixed number of them."""
    return {
        output.name: math.prod(output.shape[1:])
        for output in spec.outputs
        if _has_rows(spec, output) and min(output.shape[1:], default=1) > 0
    }


def _check_rows_known(request: Request, output: TensorSpec) -> None:
    """For an output whose response does not show how many rows it holds."""
    if _rows_sent(request) > 1 and _has_rows(request.spec, output) and -1 in output.shape[1:]:
        raise InputError(
            f"a stream over HTTP does not say which of the batch's rows the values of output "
            f"{output.name!r} belong to: send one row at a time, or use gRPC (grpc://)"
        )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _spread(count: int, declared: Shape) -> Shape | None:
    """The shape of `count` elements if the last free axis takes all that the fixed ones leave."""
    fixed = math.prod(size for size in declared if size != -1)
    shape = [1 if size == -1 else size for size in declared]
    if -1 in declared and fixed:
        shape[len(declared) - 1 - declared[::-1].index(-1)] = count // fixed
    return tuple(shape) if math.prod(shape) == count else None


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"a stream over HTTP cannot carry this, as {reason}: use gRPC (grpc://)")

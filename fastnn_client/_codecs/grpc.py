"""The messages of gRPC.

protobuf reads and writes each message's small header. The tensors, which it would copy three
times, are appended to that header and cut out of it as raw fields.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from fastnn_client._codecs.documents import tensor_from_values
from fastnn_client._codecs.http import REMEMBERED_HEADER_BYTES, named_outputs, placement_parameters
from fastnn_client._codecs.statuses import stream_error
from fastnn_client._codecs.tensors import (
    Buffer,
    Layout,
    decode_placed,
    decode_tensor,
    encode_tensor,
    layout_of,
)
from fastnn_client._errors import ProtocolError
from fastnn_client._protocol.call_options import Parameters
from fastnn_client._protocol.messages import Answer, Placement, Query, Reply, Request, Tensor

_RAW_INPUT_TAG = 0x3A  # field 7, length-delimited
_RAW_OUTPUT_TAG = 0x32  # field 6
_STREAM_ERROR_TAG = 0x0A  # field 1
_STREAM_RESPONSE_TAG = 0x12  # field 2
_NO_SPAN = slice(0)
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def encode_request(request: Request) -> list[Buffer]:
    """The message's parts."""
    shapes = tuple([(t.name, t.datatype, t.array.shape) for t in request.inputs])
    call = request.call
    if call.parameters or call.request_id or request.placed_inputs or request.placed_outputs:
        header = _full_header(request, shapes)
    else:
        header = _plain_header(request.spec.name, call.version, shapes, named_outputs(request))
    parts: list[Buffer] = [header]
    for tensor in request.inputs:
        if tensor.name not in request.placed_inputs:
            raw = encode_tensor(tensor)
            parts += (_raw_input_start(len(raw)), raw)
    return parts


def decode_reply(message: Buffer, placed: Mapping[str, Placement]) -> Reply:
    view = memoryview(message)
    described, spans = [], []
    for tag, start, content, end in _fields(view):
        if tag == _RAW_OUTPUT_TAG:
            spans.append(slice(content, end))
        else:
            described.append(view[start:end])
    header = b"".join(described)
    decode = _remembered_header if len(header) <= REMEMBERED_HEADER_BYTES else _decode_header
    model, version, layouts, parameters = decode(header)

    if layouts and not spans and not placed:
        return Reply(model, version, _typed_outputs(view, layouts), parameters)
    if placed and len(spans) < len(layouts):  # servers differ on whether placed outputs get a field
        unplaced = iter(spans)
        spans = [_NO_SPAN if o.name in placed else next(unplaced, _NO_SPAN) for o in layouts]
    if len(spans) != len(layouts):
        raise ProtocolError(f"the reply has {len(layouts)} outputs, and data for {len(spans)}")
    outputs = [
        decode_placed(layout, placed[layout.name].memory)
        if layout.name in placed
        else decode_tensor(layout, view[span])
        for layout, span in zip(layouts, spans, strict=True)
    ]
    return Reply(model, version, tuple(outputs), parameters)


def decode_stream_reply(message: bytes) -> Reply:
    view = memoryview(message)
    response = view[:0]
    for tag, _, content, end in _fields(view):
        if tag == _STREAM_ERROR_TAG and end > content:
            raise stream_error(str(view[content:end], "utf-8", "replace"))
        if tag == _STREAM_RESPONSE_TAG:
            response = view[content:end]
    return decode_reply(response, {})


def render_response(reply: Reply, as_json: bool) -> Any:
    """The reply as tritonclient's gRPC result shows it."""
    response = service_pb2.ModelInferResponse(model_name=reply.model, model_version=reply.version)
    response.id = reply.request_id
    _set_parameters(response, reply.parameters)
    for tensor in reply.outputs:
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.array.shape)
        response.raw_output_contents.append(bytes(encode_tensor(tensor)))
    return MessageToDict(response, preserving_proto_field_name=True) if as_json else response


def _header(name: str, version: str, shapes: tuple[Any, ...], outputs: tuple[str, ...]) -> Any:
    header = service_pb2.ModelInferRequest(model_name=name, model_version=version)
    for input_name, datatype, shape in shapes:
        header.inputs.add(name=input_name, datatype=datatype, shape=shape)
    for output_name in outputs:
        header.outputs.add(name=output_name)
    return header


@lru_cache(maxsize=256)
def _plain_header(
    name: str, version: str, shapes: tuple[Any, ...], outputs: tuple[str, ...]
) -> bytes:
    return bytes(_header(name, version, shapes, outputs).SerializeToString())


def _full_header(request: Request, shapes: tuple[Any, ...]) -> bytes:
    header = _header(request.spec.name, request.call.version, shapes, named_outputs(request))
    header.id = request.call.request_id
    _set_parameters(header, request.call.parameters)
    for entries, placed in (
        (header.inputs, request.placed_inputs),
        (header.outputs, request.placed_outputs),
    ):
        for entry in entries:
            if entry.name in placed:
                _set_parameters(entry, placement_parameters(placed[entry.name]))
    return bytes(header.SerializeToString())


def _set_parameters(message: Any, parameters: Parameters) -> None:
    for name, value in parameters.items():
        field = next(field for kind, field in _FIELDS.items() if isinstance(value, kind))
        if isinstance(value, int) and value >= 2**63:
            field = "uint64_param"
        setattr(message.parameters[name], field, value)


def _typed_outputs(view: memoryview, layouts: tuple[Layout, ...]) -> tuple[Tensor, ...]:
    """Outputs whose elements are in `contents`, which the protocol allows in place of raw bytes."""
    outputs = service_pb2.ModelInferResponse.FromString(bytes(view)).outputs
    return tuple(
        tensor_from_values(layout, [v for _, field in output.contents.ListFields() for v in field])
        for layout, output in zip(layouts, outputs, strict=True)
    )


def _decode_header(header: bytes) -> tuple[str, str, tuple[Layout, ...], Parameters]:
    try:
        response = service_pb2.ModelInferResponse.FromString(header)
    except DecodeError as error:
        raise ProtocolError(f"the reply is no inference response: {error}") from None
    layouts = tuple(layout_of(o.name, o.datatype, list(o.shape)) for o in response.outputs)
    parameters = {
        name: getattr(value, field)
        for name, value in response.parameters.items()
        if (field := value.WhichOneof("parameter_choice"))
    }
    return response.model_name, response.model_version, layouts, parameters


_remembered_header = lru_cache(maxsize=256)(_decode_header)


@lru_cache(maxsize=256)
def _raw_input_start(length: int) -> bytes:
    digits = []
    while length > 0x7F:
        digits.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([_RAW_INPUT_TAG, *digits, length])


def _read_varint(view: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        digit = view[position]
        position += 1
        number |= (digit & 0x7F) << shift
        if digit < 0x80:
            return number, position
    raise IndexError


def _fields(view: memoryview) -> list[tuple[int, int, int, int]]:
    """Each top-level field's tag, and where it starts, its content starts and it ends."""
    fields, start, size = [], 0, len(view)
    try:
        while start < size:
            tag, length, content = view[start], view[start + 1], start + 2
            if tag > 0x7F or length > 0x7F or tag & 7 != 2:
                tag, content = _read_varint(view, start)
                if tag & 7 == 2:
                    length, content = _read_varint(view, content)
                elif tag & 7 == 0:
                    length = _read_varint(view, content)[1] - content
                else:
                    length = {1: 8, 5: 4}[tag & 7]
            fields.append((tag, start, content, content + length))
            start = content + length
    except (IndexError, KeyError):
        start = -1
    if start != size:
        raise ProtocolError("the reply is not a whole protobuf message")
    return fields


def encode_query(query: Query) -> bytes:
    request = getattr(service_pb2, f"{query.method}Request")(**query.fields)
    return bytes(request.SerializeToString())


def decode_answer(query: Query, raw: bytes) -> Answer:
    try:
        response = getattr(service_pb2, f"{query.method}Response").FromString(raw)
    except DecodeError as error:
        raise ProtocolError(f"the answer to {query.method} is malformed: {error}") from None
    if query.known is not None and response == query.known.native:  # maps come in any order
        return query.known
    plain = _plain(response)
    if query.method == "ModelConfig":
        plain = plain.get("config", {})
    elif query.method == "RepositoryIndex":
        for model in plain["models"]:
            model["state"] = model["state"].removeprefix("State.")  # as MLServer writes it
    elif query.method.endswith("SharedMemoryStatus"):
        plain = {"regions": list(plain["regions"].values())}
    return Answer(plain, response)


def _plain(message: Any) -> dict[str, Any]:
    """A message as HTTP would give it. protobuf's own JSON quotes int64 and omits defaults."""
    return {
        field.name: _plain_value(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _plain_value(field: Any, value: Any) -> Any:
    if hasattr(value, "DESCRIPTOR"):
        return _plain(value)
    if hasattr(value, "items"):
        entry = field.message_type.fields_by_name["value"]
        return {key: _plain_value(entry, item) for key, item in value.items()}
    if hasattr(value, "append"):
        return [_plain_value(field, item) for item in value]
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value

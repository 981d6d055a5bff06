"""The control plane over gRPC."""

from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from fastnn_client._errors import ProtocolError
from fastnn_client._protocol.messages import Answer, Query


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
    elif query.method == "SystemSharedMemoryStatus":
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

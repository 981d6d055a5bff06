"""JSON from a server, and tensors written as JSON."""

import json
import math
from itertools import chain
from typing import Any

import numpy as np

from fastnn_client._binding.casting import cast, cast_exactly
from fastnn_client._codecs.tensors import Buffer, Layout
from fastnn_client._errors import InputError, ProtocolError
from fastnn_client._protocol.datatypes import FLOATS, HALF_FLOATS, object_array
from fastnn_client._protocol.messages import Tensor

_write = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
_read = json.JSONDecoder().decode


def write_json(document: Any) -> bytes:
    return _write(document).encode()


def read_json(raw: Buffer) -> Any:
    try:
        # Triton writes bytes that are not UTF-8 as they are.
        return _read(str(raw, "utf-8", "surrogateescape"))
    except (ValueError, RecursionError):
        raise ProtocolError(f"expected JSON, got {excerpt(raw)}") from None


def read_object(raw: Buffer) -> dict[str, Any]:
    document = read_json(raw)
    if not isinstance(document, dict):
        raise ProtocolError(f"expected a JSON object, got {excerpt(raw)}")
    return document


def excerpt(raw: Buffer) -> str:
    """The start of a body, on one line."""
    return repr(" ".join(str(raw[:300], "utf-8", "replace").split())) if raw else "an empty body"


def json_values(tensor: Tensor) -> list[Any] | None:
    """The tensor's elements for JSON, or `None` where Triton would not get them exactly."""
    if tensor.datatype in HALF_FLOATS:
        return None
    values: list[Any] = tensor.array.ravel().tolist()
    if tensor.datatype != "BYTES":
        return values
    try:
        return [value.decode() for value in values]
    except UnicodeDecodeError:
        return None


def tensor_from_json(layout: Layout, values: Any) -> Tensor:
    for _ in layout.shape[1:]:  # the protocol lets data be nested, as its shape is
        if isinstance(values, list) and values and all(type(row) is list for row in values):
            if len(set(map(len, values))) > 1:
                break
            values = list(chain.from_iterable(values))
    return tensor_from_values(layout, values)


def tensor_from_values(layout: Layout, values: Any) -> Tensor:
    name, datatype, shape, _ = layout
    kinds = {str, bytes} if datatype == "BYTES" else {bool, int, float}
    try:
        if not isinstance(values, list) or len(values) != math.prod(shape):
            raise InputError(f"its data does not have the shape {list(shape)}")
        if not set(map(type, values)) <= kinds:
            if datatype in FLOATS and None in values:
                raise InputError("it holds null, which may be NaN or infinity: use gRPC (grpc://)")
            raise InputError("its data has values of another type")
        if datatype == "BYTES":
            raw = [v if type(v) is bytes else v.encode("utf-8", "surrogateescape") for v in values]
            array = object_array(raw, shape)
        elif datatype in FLOATS or not values:
            array = cast(np.array(values, np.float64), datatype)
        else:
            array = cast_exactly(values, datatype)
    except (InputError, UnicodeEncodeError, OverflowError) as error:
        raise ProtocolError(f"output {name!r} ({datatype}) is malformed: {error}") from None
    return Tensor(name, datatype, array.reshape(shape))

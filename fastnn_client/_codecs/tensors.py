"""A tensor's raw bytes, the same in both protocols and in shared memory."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from fastnn_client._errors import ProtocolError
from fastnn_client._protocol import limits
from fastnn_client._protocol.datatypes import NUMPY_TYPES, TORCH_TYPES, Array, object_array
from fastnn_client._protocol.messages import Tensor

Buffer = bytes | bytearray | memoryview

_LENGTH = struct.Struct("<I")
_MOST_AXES = 32


class Layout(NamedTuple):
    """What a reply says of one output. `size` is in bytes, and `None` for BYTES."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    size: int | None


def layout_of(name: Any, datatype: Any, shape: Any) -> Layout:
    """Check a reply's description of an output."""
    if (
        not isinstance(name, str)
        or not isinstance(datatype, str)
        or datatype not in NUMPY_TYPES
        or not isinstance(shape, list | tuple)
        or len(shape) > _MOST_AXES
        or not all(type(size) is int and size >= 0 for size in shape)
        or math.prod(size or 1 for size in shape) > limits.MESSAGE_BYTES
    ):
        raise ProtocolError(
            f"the reply describes an impossible output: {name, datatype, shape}"[:300]
        )
    size = None if datatype == "BYTES" else math.prod(shape) * NUMPY_TYPES[datatype].itemsize
    return Layout(name, datatype, tuple(shape), size)


def encode_tensor(tensor: Tensor) -> Buffer:
    """The tensor's bytes: a view of its own memory wherever that is contiguous."""
    array: Array = tensor.array
    if tensor.datatype == "BYTES":
        items = array.ravel().tolist()
        parts = [b""] * (2 * len(items))
        parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, items)), items
        return b"".join(parts)
    return np.ascontiguousarray(array).data.cast("B") if array.size else b""


def decode_tensor(layout: Layout, raw: Buffer | Array, *, owned: bool = False) -> Tensor:
    """The tensor in `raw`. It is copied, unless `raw` is `owned`: writable, and nobody else's."""
    name, datatype, shape, size = layout
    if size is None:
        items, end = _read_strings(name, bytes(raw), math.prod(shape))
        _check_size(layout, end, len(raw))
        return Tensor(name, datatype, object_array(items, shape))
    _check_size(layout, size, len(raw))
    array: Array = np.ndarray(shape, NUMPY_TYPES[datatype], raw)
    if datatype == "BOOL":  # torch assumes that a true byte is 1
        return Tensor(name, datatype, array.view(np.uint8).astype(bool))
    return Tensor(name, datatype, array if owned else array.copy())


def decode_placed(layout: Layout, memory: Any) -> Tensor:
    """The tensor at the start of shared `memory`, for which the reply gives no byte count."""
    if not isinstance(memory, memoryview):  # on a GPU, where the copy stays
        raw = memory[: layout.size]
        _check_size(layout, layout.size or 0, len(raw))
        values = (
            raw != 0
            if layout.datatype == "BOOL"
            else raw.view(TORCH_TYPES[layout.datatype]).clone()
        )
        return Tensor(layout.name, layout.datatype, values.view(layout.shape))
    if layout.size is not None:
        return decode_tensor(layout, memory[: layout.size])
    items, _ = _read_strings(layout.name, memory, math.prod(layout.shape))
    strings = object_array([bytes(item) for item in items], layout.shape)
    return Tensor(layout.name, layout.datatype, strings)


def _read_strings(name: str, raw: Buffer, count: int) -> tuple[list[Any], int]:
    items, end, read_length = [], 0, _LENGTH.unpack_from
    try:
        for _ in range(count):
            start = end + 4
            end = start + read_length(raw, end)[0]
            items.append(raw[start:end])
    except struct.error:
        end = len(raw) + 1
    if end > len(raw):
        raise ProtocolError(f"output {name!r} ends before its {count} strings do")
    return items, end


def _check_size(layout: Layout, needed: int, got: int) -> None:
    if needed != got:
        raise ProtocolError(
            f"output {layout.name!r} ({layout.datatype} {list(layout.shape)}) "
            f"needs {needed} bytes, but the reply has {got}"
        )

"""Turning whatever a user holds into the array that a datatype travels as."""

from typing import Any

import numpy as np
import torch

from fastnn_client._binding.casting import cast, cast_exactly
from fastnn_client._errors import InputError
from fastnn_client._protocol.datatypes import NUMPY_TYPES, Array, object_array, widen_bfloat16
from fastnn_client._protocol.limits import NESTING_DEPTH

_NESTED = (list, tuple, range, np.ndarray, torch.Tensor)
_EXACT_IN_EVERY_FLOAT = 256
_UNEQUAL = (
    "its rows differ in length. Pad them, or let a processor do it "
    "(fastnn_client.processors.TokenizedProcessor)"
)


def to_array(value: Any, datatype: str) -> Array:
    """The array to send for `value`. It may share `value`'s memory, and is never written to."""
    if datatype not in NUMPY_TYPES:
        raise InputError("this client does not know that datatype")
    if datatype == "BYTES":
        return _text_array(value)
    if isinstance(value, torch.Tensor):
        try:
            array = value.numpy()  # torch's own checks are quicker than asking first
        except (TypeError, RuntimeError):
            value = _from_torch(value)
            if value.dtype == torch.bfloat16:
                return _from_bfloat16(value.view(torch.int16).numpy(), datatype)
            array = value.numpy()
        return cast(array, datatype)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError("it has masked values: fill them first")
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.name == "bfloat16":
            return _from_bfloat16(array, datatype)
        if array.dtype != object:
            return cast(array, datatype)
        value = array
    return _number_array(value, datatype)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor` in main memory. From a GPU it comes through pinned memory."""
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return tensor.detach().clone()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach())


def _from_torch(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        raise InputError(_UNEQUAL)
    if tensor.is_meta or tensor.is_quantized or tensor.is_complex():
        raise InputError(f"expected real numbers, got a {tensor.dtype} tensor on {tensor.device}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if not tensor.is_cpu or tensor.is_neg():
        tensor = to_host(tensor)
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    return tensor


def _from_bfloat16(array: Array, datatype: str) -> Array:
    bits = array.view(np.uint16)
    return bits if datatype == "BF16" else cast(widen_bfloat16(bits), datatype)


def _number_array(value: Any, datatype: str) -> Array:
    items, shape = _flatten(value)
    kinds = set(map(type, items))
    if not kinds <= {bool, int, float}:
        items = [item.item() if isinstance(item, np.generic) else item for item in items]
        for item in items:
            if not isinstance(item, int | float):
                raise InputError(f"expected numbers, got {type(item).__name__}")
    array = np.array(items)
    # numpy makes floats or objects of integers that are huge, or that stand beside floats.
    if array.dtype == object or (
        array.dtype.kind == "f"
        and kinds != {float}
        and (np.abs(array) > _EXACT_IN_EVERY_FLOAT).any()
    ):
        return cast_exactly(items, datatype).reshape(shape)
    return cast(array, datatype).reshape(shape)


def _text_array(value: Any) -> Array:
    if hasattr(value, "__array__") and not isinstance(value, torch.Tensor | str | bytes):
        value = np.asarray(value)
    items, shape = _flatten(value)
    try:
        encoded = [
            item.encode() if isinstance(item, str) else item if type(item) is bytes else _raw(item)
            for item in items
        ]
    except UnicodeEncodeError as error:
        raise InputError(f"its text is not valid Unicode: {error.reason}") from None
    return object_array(encoded, shape)


def _raw(item: Any) -> bytes:
    if not isinstance(item, bytes | bytearray | memoryview):
        raise InputError(f"expected str or bytes, got {type(item).__name__}")
    return memoryview(item).tobytes()


def _flatten(value: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The leaves and the shape of nested sequences."""
    items: list[Any] = [value]
    shape: tuple[int, ...] = ()
    if isinstance(value, np.ndarray):
        items, shape = value.ravel().tolist(), value.shape
    while any(issubclass(kind, _NESTED) for kind in set(map(type, items))):
        if len(shape) >= NESTING_DEPTH // 2:
            raise InputError("it is nested too deeply")
        items = [_unwrap(item) for item in items]
        lengths = {len(item) if isinstance(item, _NESTED) else None for item in items}
        if len(lengths) > 1:
            raise InputError(_UNEQUAL)
        if (length := lengths.pop()) is not None:
            items, shape = [leaf for item in items for leaf in item], (*shape, length)
    return items, shape


def _unwrap(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return _from_torch(item).tolist()
    return item.tolist() if isinstance(item, np.ndarray) else item

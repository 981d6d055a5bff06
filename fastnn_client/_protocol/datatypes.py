"""Triton's datatypes, and the numpy and torch types that hold them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

# numpy has no bfloat16, so BF16 is held as its bits. BYTES is an object array of `bytes`.
NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "FP16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    "BYTES": np.dtype(object),
}

TORCH_TYPES: dict[str, torch.dtype] = {
    name: torch.bfloat16 if name == "BF16" else getattr(torch, dtype.name)
    for name, dtype in NUMPY_TYPES.items()
    if name != "BYTES"
}

HALF_FLOATS = frozenset({"FP16", "BF16"})
FLOATS = HALF_FLOATS | {"FP32", "FP64"}


def widen_bfloat16(bits: Array) -> Array:
    """The float32 values that bfloat16 `bits` stand for."""
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def object_array(items: list[Any], shape: tuple[int, ...]) -> Array:
    """An object array of `items`, which numpy must not look inside."""
    return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)

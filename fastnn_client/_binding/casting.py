"""Casts that either keep a value or refuse it. Only floats round, and to nearest."""

from typing import Any, NoReturn

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client._protocol.datatypes import FLOATS, NUMPY_TYPES, Array, widen_bfloat16


def cast(array: Array, datatype: str) -> Array:
    """`array`, of booleans, integers or floats, as the numpy type that `datatype` travels as."""
    target = NUMPY_TYPES[datatype]
    if array.dtype == target and datatype != "BF16":
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"expected {'real ' * (array.dtype.kind == 'c')}numbers, got {array.dtype}"
        )
    if array.size == 0:
        return np.empty(array.shape, target)
    with np.errstate(all="ignore"):
        return _to_float(array, datatype) if datatype in FLOATS else _to_integer(array, datatype)


def cast_exactly(numbers: list[Any], datatype: str) -> Array:
    """Cast Python numbers that no single numpy type holds without loss."""
    if datatype in FLOATS:
        for number in numbers:
            if isinstance(number, int) and not _holds(number, datatype):
                _refuse(number, f"cannot be held exactly by {datatype}")
        return cast(np.array(numbers, np.float64), datatype)
    for number in numbers:
        if isinstance(number, float) and not number.is_integer():
            _refuse(number, "is not a whole number")
    whole = [int(number) for number in numbers]
    _check_range(min(whole), max(whole), datatype)
    return np.array(whole, NUMPY_TYPES[datatype])


def _to_integer(array: Array, datatype: str) -> Array:
    target = NUMPY_TYPES[datatype]
    if array.dtype.kind == "f":
        broken = ~np.isfinite(array) | (array != np.trunc(array))
        if broken.any():
            _refuse(array[broken].flat[0], "is not a whole number")
    if not np.can_cast(array.dtype, target):
        _check_range(int(array.min()), int(array.max()), datatype)
    return array.astype(target, order="C")


def _check_range(least: int, most: int, datatype: str) -> None:
    low, high = 0, 1
    if datatype != "BOOL":
        limits = np.iinfo(NUMPY_TYPES[datatype])
        low, high = limits.min, limits.max
    if least < low or most > high:
        _refuse(least if least < low else most, f"does not fit {datatype} ({low} to {high})")


def _to_float(array: Array, datatype: str) -> Array:
    if datatype == "BF16":
        result = _bfloat16_bits(array)
        values = widen_bfloat16(result)
    else:
        values = result = array.astype(NUMPY_TYPES[datatype], order="C")
    infinite = np.isinf(values)
    if infinite.any() and (overflowed := infinite & np.isfinite(array)).any():
        _refuse(array[overflowed].flat[0], f"is too large for {datatype}")
    if array.dtype.kind in "iu":
        # Compared as integers, as floats would hide the loss; the bound guards the cast back.
        past_range = values.astype(np.float64) >= float(np.iinfo(array.dtype).max + 1)
        changed = past_range | (values.astype(array.dtype) != array)
        if changed.any():
            _refuse(array[changed].flat[0], f"cannot be held exactly by {datatype}")
    return result


def _bfloat16_bits(array: Array) -> Array:
    flat = array.reshape(-1)
    single = flat.astype(np.float32)
    bits = single.view(np.uint32)
    if flat.dtype.itemsize > 4:
        # Rounding twice can cross a tie. Rounding to odd the first time cannot.
        inexact = np.isfinite(single) & (single != flat)
        bits = (bits - (inexact & (np.abs(single) > np.abs(flat)))) | inexact
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    quiet_nan = (bits >> 16) | 0x40
    return np.where(np.isnan(single), quiet_nan, rounded).astype(np.uint16).reshape(array.shape)


def _holds(number: int, datatype: str) -> bool:
    digits, top = {"BF16": (8, 128), "FP16": (11, 16), "FP32": (24, 128), "FP64": (53, 1024)}[
        datatype
    ]
    length = abs(number).bit_length()
    return length <= top and number % (1 << max(length - digits, 0)) == 0


def _refuse(value: Any, reason: str) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 256
    raise InputError(f"{f'an integer of {value.bit_length()} bits' if huge else value} {reason}")

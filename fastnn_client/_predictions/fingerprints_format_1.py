"""The digests in files of release 0.2, which left some of an example's content out."""

import dataclasses
import json
import marshal
import math
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnn_client._predictions.fingerprints import digest
from fastnn_client.processors.base import Processor

_SAMPLED_VALUES = 2**16  # of a larger array
_SIMPLE = frozenset({str, int, float, bool, type(None), list})
_PLACES = ("source", "row_source", "tag_sources")


def fingerprint_format_1(processor: Processor[Any], example: Any) -> str:
    if (columns := processor.file_columns) and columns.suffixes:
        example = dict(processor.as_example(example))
        if isinstance(path := example.get(columns.main), str | os.PathLike):
            example[columns.main] = Path(path).read_bytes() if Path(path).is_file() else None
    if isinstance(example, dict):
        places = _PLACES["row_source" in example :]
        example = {key: _simple(value) for key, value in example.items() if key not in places}
        with suppress(ValueError):  # a list that holds other things
            return digest(marshal.dumps(example, 2))
    return digest_format_1(example)


def digest_format_1(value: Any) -> str:
    return digest(_encode(value).encode())


def _simple(value: Any) -> Any:
    if type(value) in _SIMPLE:
        return value
    return int(value) if isinstance(value, int) else _encode(value)


def _stand_in(value: Any) -> Any:
    """What JSON holds in place of a value that it has no form for."""
    is_array = isinstance(value, np.ndarray | torch.Tensor)
    if is_array and math.prod(value.shape) > _SAMPLED_VALUES:
        flat = value.reshape(-1)
        return [value.shape, flat[:: len(flat) // _SAMPLED_VALUES * 2 + 1]]
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf" or value.size <= 1:
            return value.tolist()
        return [value.shape, zlib.crc32(np.ascontiguousarray(value).data)]
    if isinstance(value, bytes | bytearray):
        return [len(value), zlib.crc32(value)]
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, os.PathLike):
        return Path(value).name
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tobytes"):  # a PIL image
        return value.tobytes()
    shown = repr(value)
    return type(value).__name__ if " at 0x" in shown else shown


_encode = json.JSONEncoder(default=_stand_in, skipkeys=True, check_circular=False).encode

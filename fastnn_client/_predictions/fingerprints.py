"""Digests of examples and of settings, by which two runs are known to be the same."""

import dataclasses
import hashlib
import inspect
import json
import marshal
import math
import numbers
import os
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnn_client.processors.base import Processor
from fastnn_client.processors.served_checkpoint import tokenizer_fingerprint

_SAMPLED_VALUES = 2**16  # of a larger array
_SIMPLE = frozenset({str, int, float, bool, type(None), list})
_MARSHAL_FORMAT = 2  # the last in which equal values give equal bytes
_PLACES = ("source", "row_source", "tag_sources")  # where an example lies, not what it is
_SECRET = re.compile(r"secret|passw|credential|authoriz|(^|_)(key|token|headers)$", re.IGNORECASE)


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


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


def _packed(example: Any) -> bytes:
    """An example's content. JSON would serve for all, but marshal is five times as fast."""
    is_plain = type(example) is dict and _SIMPLE.issuperset(map(type, example.values()))
    if isinstance(example, dict) and not (is_plain and example.keys().isdisjoint(_PLACES)):
        # With a `row_source`, `source` is a column of the user's.
        places = _PLACES["row_source" in example :]
        example = {
            key: value
            if type(value) in _SIMPLE
            else int(value)
            if isinstance(value, int)
            else _encode(value)
            for key, value in example.items()
            if key not in places
        }
    try:
        return (
            marshal.dumps(example, _MARSHAL_FORMAT)
            if type(example) is dict
            else _encode(example).encode()
        )
    except ValueError:  # a list that holds other things
        return _encode(example).encode()


def fingerprinter(processor: Processor[Any] | None) -> Callable[[Any], str]:
    """Gives a digest of an example's content, the same wherever its files lie."""
    columns = processor.file_columns if processor else None
    media = columns.main if columns and columns.suffixes else None

    def fingerprint(example: Any) -> str:
        if media and processor:
            example = dict(processor.as_example(example))
            if isinstance(path := example.get(media), str | os.PathLike):
                example[media] = Path(path).read_bytes() if Path(path).is_file() else None
        return digest(_packed(example))

    return fingerprint


def processor_options(processor: Processor[Any], *, whole: bool = False) -> dict[str, Any]:
    """The constructor's arguments, as the processor keeps them, without any secret.

    With `whole`, an object such as a tokenizer is there too, as a digest.
    """
    kept: dict[str, Any] = {}
    for name, parameter in inspect.signature(type(processor)).parameters.items():
        value = getattr(processor, name, getattr(processor, f"_{name}", None))
        is_keywords = parameter.kind is parameter.VAR_KEYWORD
        kept |= (
            (dict(value) if isinstance(value, Mapping) else {}) if is_keywords else {name: value}
        )
    options = {}
    for name, given in kept.items():
        value = getattr(given, "names", given)  # a model's labels
        if _is_plain(value) and not (_SECRET.search(name) and isinstance(value, str | Mapping)):
            options[name] = _without_secrets(json.loads(_encode(value)))
        elif whole and not _SECRET.search(name):
            options[name] = digest(_encode(_content(value)).encode())
    return options


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _without_secrets(item) for k, item in value.items() if not _SECRET.search(k)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, str | numbers.Real)


def _content(value: Any) -> Any:
    if hasattr(value, "backend_tokenizer"):
        return tokenizer_fingerprint(value)
    if hasattr(value, "to_dict"):
        return sorted(value.to_dict().items())
    if isinstance(value, Mapping | list | tuple | bytes | os.PathLike) or hasattr(value, "shape"):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)

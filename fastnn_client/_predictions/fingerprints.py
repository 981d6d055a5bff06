"""Digests of examples, by which two runs are known to be on the same data."""

import dataclasses
import hashlib
import marshal
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import Place
from fastnn_client.processors.labels import ClassId

_SIMPLE = frozenset({str, int, float, bool, type(None), list})
_MARSHAL_FORMAT = 2  # the last in which equal values give equal bytes
_LIKE_A_FILE = re.compile(r"[^\n\0]{1,1000}\.\w{2,5}")


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def digest_of(value: Any) -> str:
    """A digest of all of a value's content."""
    if type(value) is dict and _SIMPLE.issuperset(map(type, value.values())):
        with suppress(ValueError):  # a list holds other things
            return digest(marshal.dumps(value, _MARSHAL_FORMAT))
    return digest(marshal.dumps(_content(value), _MARSHAL_FORMAT))


class Fingerprints:
    """Digests a processor's examples. A file counts by its bytes, wherever it lies."""

    def __init__(self, processor: Processor[Any]) -> None:
        self.processor, columns = processor, processor.file_columns
        self._roles = columns and {"tokens", *columns.inputs, *columns.instead, *columns.extras}
        self._files = set(columns.inputs.keys() & {"image"} if columns else ())
        if columns and columns.suffixes:
            self._files.add(columns.main)

    def __call__(self, example: Any) -> str:
        """Of all that the model is given, and all that is scored."""
        return digest_of(self._without_places(example))

    def of_inputs(self, example: Any) -> str | None:
        """Of what the model is given alone, where the task says which keys that is."""
        if not self._roles:
            return None
        content = self._without_places(self.processor.as_example(example))
        return digest_of({key: content[key] for key in sorted(self._roles & content.keys())})

    def _without_places(self, example: Any) -> Any:
        if self._files:
            example = self.processor.as_example(example)
        if not isinstance(example, dict | Mapping):
            return self._with_file(example) if isinstance(example, str) else example
        own = {key: value for key, value in example.items() if not isinstance(value, Place)}
        own.pop("tag_sources", None)
        for key in self._files & own.keys():
            own[key] = _file_content(own[key])
        if self._roles is None:  # any text of a task of the user's may name a file
            own |= {key: self._with_file(v) for key, v in own.items() if type(v) is str}
        return own

    def _with_file(self, text: str) -> Any:
        is_file = self._roles is None and _LIKE_A_FILE.fullmatch(text) and os.path.isfile(text)  # noqa: PTH113
        return [Path(text).name, _file_content(text)] if is_file else text


def _content(value: Any) -> Any:
    """The value in the few types that marshal writes the same way every time."""
    if type(value) is list or type(value) is tuple:
        plain = {int, float, str}.issuperset(map(type, value))
        return value if plain else [_content(item) for item in value]
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, ClassId):
        return [int(value), value.name]
    if isinstance(value, Mapping):
        return {str(key): _content(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        value = value.to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, bytes | bytearray | memoryview):
        return [len(value), zlib.crc32(value)]
    if isinstance(value, os.PathLike):
        return [Path(value).name, _file_content(value)]
    if hasattr(value, "getpalette"):  # a PIL image
        colours = value.mode, value.getpalette(), repr(value.info.get("transparency"))
        return [value.size, *colours, *map(_content, (value.tobytes(), value.getexif().tobytes()))]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" or array.size <= 1:
            return _content(array.tolist())
        return [array.shape, zlib.crc32(np.ascontiguousarray(array).data)]
    if dataclasses.is_dataclass(value):
        return [_content(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return _content(list(value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if " at 0x" not in (shown := repr(value)):
        return shown
    kept = {k: v for k, v in getattr(value, "__dict__", {}).items() if " at 0x" not in repr(v)}
    return [type(value).__name__, _content(kept)]


def _file_content(value: Any) -> Any:
    """A digest in place of a file's path. Anything else stays as it is."""
    if isinstance(value, Mapping) and value.get("bytes") is None and value.get("array") is None:
        value = value.get("path")
    with suppress(OSError, ValueError):
        if isinstance(value, str | os.PathLike) and (path := Path(value)).is_file():
            state = path.stat()
            return _file_digest(path, state.st_ino, state.st_size, state.st_ctime_ns)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@lru_cache(maxsize=64)
def _file_digest(path: Path, *state: int) -> list[int]:
    """Remembered, as many examples may be segments of one long recording."""
    size = checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**20), b""):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]

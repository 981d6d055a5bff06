"""A prediction as one line of JSON.

docs/predictions.md gives the keys, as format 1. Keys may be added, but none changes its meaning.
"""

import base64
import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client.processors.base import Processor
from fastnn_client.processors.file_hooks import Attachment

Record = dict[str, Any]

# JSON allows these raw, but line readers split at some and terminals obey others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_ROUNDING = 2e-3
_RESERVED = ("fingerprint", "input_fingerprint", "run", "truncated")


def identify(example: Any, index: int) -> Record:
    """The key that a line starts with: the example's id, or else its place."""
    if isinstance(example, Mapping):
        if example.get("id") is not None:
            return {"id": plain(example["id"], exact=True)}
        if isinstance(source := example.get("row_source") or example.get("source"), str):
            return {"source": source}
    return {"source": f"example {index}"}


def prediction_record(processor: Processor[Any], example: Any, index: int, result: Any) -> Record:
    record = identify(example, index)
    fields = plain(processor.prediction_fields(processor.as_example(example), result))
    if "source" in record and record["source"] in fields.values():
        del record["source"]  # a file in a folder is its own source
    record.update(fields)
    return record


def without_name(record: Record) -> Record:
    """A line without the place of its example, which changes when the file moves."""
    return {key: value for key, value in record.items() if key not in ("source", "image", "audio")}


def keep_columns(record: Record, kept: Mapping[str, Any], echoed: Collection[str]) -> None:
    """Add columns of the input. One with the name of a result's key becomes `input_NAME`.

    `echoed` are the keys in which the line only repeats its example.
    """
    for name, value in plain(kept, exact=True).items():
        key = name
        while (
            key in _RESERVED
            or (key in record and key not in echoed)
            or (key != name and key in kept)
        ):
            key = f"input_{key}"
        record[key] = value


def encode_lines(records: list[Record]) -> bytes:
    text = "\n".join(map(_encode, records)) + "\n"
    text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.encode(errors="backslashreplace")


def plain(value: Any, *, exact: bool = False) -> Any:
    """A value as JSON holds it. Floats keep the seven digits of a float32, unless `exact`."""
    if isinstance(value, float):
        return None if not math.isfinite(value) else value if exact else float(f"{value:.7g}")
    if value is None or isinstance(value, str | int | Attachment):
        return value
    if isinstance(value, dict | Mapping):
        return {str(key): plain(item, exact=exact) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, exact=exact) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), exact=exact)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: plain(getattr(value, field.name), exact=exact) for field in fields}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode() if exact else value.decode(errors="replace")
    if " at 0x" in (shown := str(value)):
        raise InputError(f"a {type(value).__name__} has no form in JSON: define prediction_fields")
    return shown


def says_the_same(ours: Any, theirs: Any) -> bool:
    """Whether two lines' values agree, apart from what another batch or GPU may change."""
    if isinstance(ours, Attachment):
        return True
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return all(says_the_same(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(says_the_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float | int):
        return math.isclose(ours, theirs, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return bool(ours == theirs)

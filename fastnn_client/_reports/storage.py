"""Saving a report, and reading its versioned JSON."""

import json
import math
import uuid
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Protocol, TypeVar, cast, get_args, get_origin

from fastnn_client._errors import InputError

# Rises only when an older reader would misread a file. Added keys are ignored, so need no rise.
FORMAT_VERSION = 1

T = TypeVar("T")


class _Savable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...

    def to_html(self) -> str: ...

    def to_markdown(self) -> str: ...


def to_document(values: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **json_ready(values)}


def json_ready(value: Any) -> Any:
    """Plain data that strict JSON can hold: tensors become lists, and NaN and infinity null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def dump(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def save(report: _Savable, path: Path) -> None:
    if path.suffix.lower() in (".html", ".htm"):
        write_whole(path, report.to_html())
    elif path.suffix.lower() in (".md", ".markdown"):
        write_whole(path, report.to_markdown())
    else:
        write_whole(path, dump(report.to_dict()))


def write_whole(path: Path, text: str) -> None:
    # Half a surrogate pair becomes its escape, which JSON reads back.
    data = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(kind: type[T], path: Path) -> T:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a report saved as JSON: {error}") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is not a report: it has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this fastnn-client reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    try:
        return cast(T, _build(kind, document, "the report"))
    except (TypeError, OverflowError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _build(kind: Any, value: Any, name: str) -> Any:
    """Check `value` against a field's annotation, and make it that type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `X | None`
        return None if value is None else _build(arguments[0], value, name)
    if origin is tuple and isinstance(value, list) and (... in arguments or len(value) == 2):
        return tuple(_build(arguments[0], item, name) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, name) for key, item in value.items()}
    if kind is Any:  # among scores, null stands for NaN
        return math.nan if value is None and name == "metrics" else value
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        given = [field for field in fields(kind) if field.name in value]
        return kind(**{one.name: _build(one.type, value[one.name], one.name) for one in given})
    if kind is float and (value is None or isinstance(value, int | float)):
        return math.nan if value is None else float(value)
    if kind in (int, str) and isinstance(value, kind):
        return value
    raise TypeError(f"{name} cannot be {value!r:.40}")

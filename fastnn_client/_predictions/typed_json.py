"""Results and targets as JSON, and back without any loss. Reading it runs no code."""

import base64
import dataclasses
import enum
import math
import sys
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch

import fastnn_client
from fastnn_client import processors
from fastnn_client._errors import InputError
from fastnn_client._protocol.outputs import Outputs

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def dump(value: Any) -> Any:
    """Plain values as they are, and any other as an object whose `$` names its kind."""
    if isinstance(value, enum.Enum):
        return {"$": _class_path(type(value)), "name": value.name}
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        form = {"$": "array" if value is array else "scalar", "dtype": array.dtype.str}
        content = dump(array.ravel().tolist()) if array.dtype.hasobject else _text(array.tobytes())
        return {**form, "shape": array.shape, "content": content}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list):
        return [dump(item) for item in value]
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        # A field that takes no part in comparisons, such as a timing, differs from run to run.
        names = getattr(value, "_fields", None) or [
            field.name
            for field in dataclasses.fields(value)
            if field.compare or field.default is dataclasses.MISSING
        ]
        return {"$": _class_path(type(value)), **{n: dump(getattr(value, n)) for n in names}}
    if isinstance(value, tuple | set | frozenset):
        kind = next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind))
        return {"$": kind, "items": [dump(item) for item in value]}
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        form = {"$": "tensor", "dtype": str(value.dtype).removeprefix("torch.")}
        return {
            **form,
            "shape": list(value.shape),
            "content": _text(flat.view(torch.uint8).numpy().tobytes()),
        }
    if isinstance(value, bytes):
        return {"$": "bytes", "content": _text(value)}
    if isinstance(value, Mapping):
        kind = "outputs" if isinstance(value, Outputs) else "dict"
        return {"$": kind, "items": [[dump(key), dump(item)] for key, item in value.items()]}
    raise InputError(
        f"a {type(value).__name__} cannot be saved with the predictions: build results and "
        "targets from dataclasses, dicts, lists, text, numbers and tensors"
    )


def load(saved: Any) -> Any:
    """The value that `dump` was given."""
    if isinstance(saved, list):
        return [load(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    match kind := saved["$"]:
        case "float":
            return float(saved["value"])
        case "tuple" | "set" | "frozenset":
            return _COLLECTIONS[kind](load(saved["items"]))
        case "dict":
            return dict(load(saved["items"]))
        case "outputs":
            return Outputs(dict(load(saved["items"])))
        case "bytes":
            return base64.b64decode(saved["content"])
        case "tensor":
            flat = np.frombuffer(bytearray(base64.b64decode(saved["content"])), np.uint8)
            dtype = getattr(torch, saved["dtype"])
            values = (
                torch.from_numpy(flat).view(dtype) if len(flat) else torch.empty(0, dtype=dtype)
            )
            return values.reshape(saved["shape"])
        case "array" | "scalar":
            if isinstance(content := saved["content"], list):
                array = np.fromiter(load(content), object, len(content))
            else:
                array = np.frombuffer(bytearray(base64.b64decode(content)), saved["dtype"])
            return array.reshape(saved["shape"]) if kind == "array" else array[0]
    return _instance(_find_class(kind), {n: load(v) for n, v in saved.items() if n != "$"})


def _instance(kind: Any, values: dict[str, Any]) -> Any:
    if issubclass(kind, enum.Enum):
        return kind[values["name"]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [values[name] for name in kind._fields])
    instance = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in values or field.default is dataclasses.MISSING:
            object.__setattr__(instance, field.name, values[field.name])
    return instance


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _class_path(kind: type) -> str:
    """By its public name where it has one, as private modules may move."""
    for module in processors, fastnn_client:
        if kind.__name__ in module.__all__ and getattr(module, kind.__name__) is kind:
            return f"{module.__name__}:{kind.__name__}"
    if "<locals>" in kind.__qualname__:
        raise InputError(
            f"a {kind.__name__} cannot be saved with the predictions: "
            "define the class at the top of its module"
        )
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(path: str) -> type:
    """A class of records, from a module that is imported already."""
    module, _, name = path.partition(":")
    found: Any = reduce(lambda o, n: getattr(o, n, None), name.split("."), sys.modules.get(module))
    is_record = dataclasses.is_dataclass(found) or hasattr(found, "_fields")
    if not (isinstance(found, type) and (is_record or issubclass(found, enum.Enum))):
        raise ValueError(f"it holds a {path}, which is not a class of results here")
    return found

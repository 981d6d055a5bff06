"""Naming an example in an error."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastnn_client import InputError

LABEL_KEYS = ("labels", "label")

_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # a terminal would obey them


class Place(str):
    """Where a reader found an example, as its `source`. It is no part of the example's content."""

    __slots__ = ()


class BatchNumber(int):
    """The position of a DataLoader's batch, where that stands for an example."""


class MissingKey(InputError):
    """An example lacks a value, such as its label."""


class UnknownLabel(InputError):
    """A label is none of the model's."""


def name_example(example: Any, index: int) -> str:
    """Where the example came from, or else its position and id."""
    if type(index) is BatchNumber:
        return f"batch {index}"
    if isinstance(example, Mapping):
        # A file's row keeps a "source" column of its own, and its place is then "row_source".
        if source := example.get("row_source") or example.get("source"):
            return _CONTROL_CODES.sub("?", str(source))
        if "id" in example:
            return _CONTROL_CODES.sub("?", f"example {index} (id {example['id']})")
    return f"example {index}"


@contextmanager
def blame(example: Any, index: int) -> Iterator[None]:
    """Put the example's name in front of an `InputError` that lacks it."""
    try:
        yield
    except InputError as error:
        name = name_example(example, index)
        if hasattr(error, "source") or str(error).startswith(name):
            raise
        raise type(error)(f"{name}: {error}") from error


def at_source(error: InputError, source: str) -> InputError:
    """The error at a place more exact than its example's. `blame` leaves it as it is."""
    placed = type(error)(f"{source}: {error}")
    vars(placed)["source"] = source
    return placed


def require(example: Mapping[str, Any], key: str) -> Any:
    """The example's value for `key`, or an error that lists the keys it has."""
    if (found := example.get(key)) is None:
        present = ", ".join(str(name) for name, value in example.items() if value is not None)
        raise MissingKey(f"it has no {key!r}; it has: {present or 'nothing'}")
    return found


def require_text(example: Mapping[str, Any], key: str) -> str:
    """As `require`, for a value that must be a string."""
    text = example.get(key)
    if not isinstance(text, str):
        require(example, key)
        raise InputError(f"{key!r} must be a string, not {type(text).__name__} {text!r:.60}")
    return text


def echo_inputs(example: Any, *keys: str) -> dict[str, Any]:
    """The inputs that a prediction's line repeats: texts and paths, but no pixels or samples."""
    return {key: example[key] for key in keys if isinstance(example.get(key), (str, list))}

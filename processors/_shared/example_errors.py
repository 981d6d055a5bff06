"""Naming an example in an error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastnn_client._values.errors import InputError

LABEL_KEYS = ("labels", "label")


class UnknownLabel(InputError):
    """A label is none of the model's."""


def name_example(example: Any, index: int) -> str:
    """Where the example came from, or else its position and id."""
    if isinstance(example, Mapping):
        if example.get("source"):
            return str(example["source"])
        if "id" in example:
            return f"example {index} (id {example['id']})"
    return f"example {index}"


@contextmanager
def blame(example: Any, index: int) -> Iterator[None]:
    """Put the example's name in front of an `InputError` that lacks it."""
    try:
        yield
    except InputError as error:
        name = name_example(example, index)
        if str(error).startswith(name):
            raise
        raise type(error)(f"{name}: {error}") from error


def require(example: Mapping[str, Any], key: str) -> Any:
    """The example's value for `key`, or an error that lists the keys it has."""
    if example.get(key) is None:
        present = ", ".join(str(name) for name, value in example.items() if value is not None)
        raise InputError(f"it has no {key!r}; it has: {present or 'nothing'}")
    return example[key]


def require_text(example: Mapping[str, Any], key: str) -> str:
    """As `require`, for a value that must be a string."""
    text = require(example, key)
    if not isinstance(text, str):
        raise InputError(f"{key!r} must be a string, not {type(text).__name__} {text!r:.60}")
    return text


def echo_inputs(example: Any, *keys: str) -> dict[str, Any]:
    """The inputs that a prediction's line repeats: texts and paths, but no pixels or samples."""
    return {key: example[key] for key in keys if isinstance(example.get(key), str | list)}

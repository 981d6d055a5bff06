"""Going through examples: in a list, a torch or Hugging Face dataset, or a pandas DataFrame."""

import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from fastnn_client.processors.labels import ClassId

T = TypeVar("T")

_SLICE_ROWS = 1024
_SLICE_BYTES = 4 * 2**20
_TABLE_FORMATS = ("pandas", "arrow", "polars")


_Classes = Mapping[str, Mapping[int, ClassId]]  # of each column, by the dataset's id


def is_instance(value: Any, library: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the caller does not use."""
    module = sys.modules.get(library)
    return isinstance(value, tuple(getattr(module, c) for c in classes if hasattr(module, c)))


def frame_rows(frame: Any) -> list[Any]:
    """A DataFrame's rows as dicts, or a Series' values. What is missing is None."""
    plain = frame.astype(object).where(frame.notna(), None)
    rows: list[Any] = plain.to_dict("records") if frame.ndim == 2 else plain.tolist()
    return rows


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """The rows of a `Dataset` or an `IterableDataset`. A `ClassLabel` keeps its names."""
    classes = _class_columns(dataset)
    whole = is_instance(dataset, "datasets", "Dataset")
    if whole and dataset.format["type"] in _TABLE_FORMATS:
        dataset = dataset.with_format(None, dataset.format["columns"])
    # A transform may treat a slice as one batch, and a slice of decoded images would be huge.
    if not whole or dataset.format["type"] == "custom" or _decodes(dataset.features):
        yield from (_with_classes(row, classes) for row in dataset)
        return
    rows_in_budget = _SLICE_BYTES * dataset.data.num_rows // max(dataset.data.nbytes, 1)
    size = min(max(rows_in_budget, 1), _SLICE_ROWS)
    for start in range(0, len(dataset), size):
        columns = dataset[start : start + size]
        for key in classes.keys() & columns.keys():
            columns[key] = [_named(label, classes[key]) for label in columns[key]]
        keys = list(columns)
        yield from [
            dict(zip(keys, row, strict=False)) for row in zip(*columns.values(), strict=True)
        ]


def dataset_row(dataset: Any, index: int) -> Any:
    """One row of a `Dataset`, as `dataset_rows` gives it."""
    return _with_classes(dataset[index], _class_columns(dataset))


def _class_columns(dataset: Any) -> dict[str, dict[int, ClassId]]:
    columns = {}
    for key, feature in (dataset.features or {}).items():
        if names := tuple(getattr(getattr(feature, "feature", feature), "names", ())):
            columns[key] = {number: ClassId(number, names) for number in range(len(names))}
    return columns


def _decodes(feature: Any) -> bool:
    if isinstance(feature, Mapping):
        return any(map(_decodes, feature.values()))
    if hasattr(feature, "feature"):
        return _decodes(feature.feature)
    return bool(getattr(feature, "decode", False))


def _with_classes(row: Any, classes: _Classes) -> Any:
    if not classes or not isinstance(row, Mapping):
        return row
    return {**row, **{key: _named(row[key], ids) for key, ids in classes.items() if key in row}}


def _named(label: Any, ids: Mapping[int, ClassId]) -> Any:
    """An id that names no class, such as -100, stays as it is."""
    if type(label) is int:
        return ids.get(label, label)
    plain = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(plain, list):
        return [_named(item, ids) for item in plain]
    return ids.get(int(plain), label) if isinstance(plain, numbers.Integral) else label


def is_indexable(examples: Any) -> bool:
    """Whether this is a list or a map-style dataset."""
    return (
        isinstance(examples, Sized)
        and hasattr(examples, "__getitem__")
        and not isinstance(examples, IterableDataset | Mapping)
    )


def iterate(examples: Any) -> Iterator[Any]:
    """Go through the examples. A map-style dataset ends at its length, not at an IndexError."""
    if is_instance(examples, "datasets", "Dataset", "IterableDataset"):
        return dataset_rows(examples)
    if is_indexable(examples) and not isinstance(examples, Iterable):
        return (examples[index] for index in range(len(examples)))
    iterator: Iterator[Any] = iter(examples)
    return iterator


def count(examples: Any) -> int | None:
    """How many examples there are, where that is known without reading them."""
    try:
        return len(examples)
    except TypeError:
        return None


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items, the last one shorter."""
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk

"""Padding rows into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastnn_client import InputError
from fastnn_client.processors.rows import Array, Row, Rows, as_array


class Batch(dict[str, Any]):
    """A dict of padded tensors, for `client.request(batch)` or `model(**batch)`.

    Attributes:
        rows: The unpadded rows, with their context. They are no key, so they are never sent.
    """

    rows: Sequence[Row] = ()

    @property
    def indices(self) -> torch.Tensor:
        """For each row, the position of its example. An example's windows repeat it."""
        return torch.tensor([row.index for row in self.rows], dtype=torch.int64)


def pad_rows(
    rows: Rows,
    fillers: Mapping[str, float],
    shapes: Mapping[str, Sequence[int]],
    width: int,
    left: bool,
) -> Batch:
    """Pad each input to its shape in `shapes`, and one with an entry for each token to `width`."""
    batch, columns = Batch(), rows.columns
    batch.rows, longest = rows, int(rows.lengths.argmax())
    length = rows.lengths[longest]

    def joined(name: str, values: Sequence[Any]) -> Any:
        per_token = width > length > 0 and np.shape(values[longest]) == (length,)
        shape = (width,) if per_token else shapes.get(name, ())
        return stack(name, values, fillers.get(name), shape, left)

    if columns.as_objects is None and columns.tokens.keys() <= fillers.keys():
        lengths = rows.lengths[:, None]
        places = np.arange(width) - (width - lengths if left else 0)
        real = (places >= 0) if left else (places < lengths)
        places = places + columns.token_edges[rows.chosen][:, None]
        for name, flat in columns.tokens.items():
            filler = flat.dtype.type(fillers[name])
            taken = flat.take(places, mode="clip") if len(flat) else filler
            batch[name] = torch.from_numpy(np.where(real, taken, filler))
        for name, column in columns.values.items():
            values = list(map(column.__getitem__, rows.chosen))
            batch[name] = joined(name, values)
        return batch
    listed = list(rows)
    first = listed[0]
    for row in listed:
        if row.keys() != first.keys():
            raise InputError(
                f"example {row.index} has the keys {sorted(row)}, "
                f"but example {first.index} has {sorted(first)}"
            )
    batch.update({name: joined(name, [row[name] for row in listed]) for name in first})
    return batch


def stack(
    name: str, values: Sequence[Any], pad_value: float | None, shape: Sequence[int], left: bool
) -> Any:
    """Join one input of several rows, padded to `shape` or, on a free axis, to the longest."""
    if type(values[0]) is int and set(map(type, values)) == {int}:
        return torch.from_numpy(np.array(values))
    if isinstance(values[0], str | bytes):
        strings = np.array(values, dtype=object)
        return strings[:, None] if tuple(shape) in ((1,), (-1,)) else strings
    arrays = [value if type(value) is np.ndarray else as_array(name, value) for value in values]
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1 and (pad_value is None or len({len(each) for each in shapes}) > 1):
        raise InputError(
            f"rows differ in the shape of {name!r} ({min(shapes)} and {max(shapes)}); to pad it, "
            "give it a value in the processor's `pad_values` and the same rank in each row"
        )
    sizes = [max(axis) for axis in zip(*shapes, strict=True)]
    if pad_value is not None and len(shape) == len(sizes):
        # A row wider than the model stays whole, and the client's shape check names it.
        sizes = [max(pair) for pair in zip(sizes, shape, strict=True)]
    if shapes == {tuple(sizes)}:
        joined = np.concatenate(arrays).reshape(len(arrays), *sizes) if sizes else np.array(arrays)
    else:
        joined = _pad(arrays, sizes, pad_value, left)
    return torch.from_numpy(joined) if joined.dtype.kind in "biuf" else joined


def _pad(arrays: Sequence[Array], sizes: Sequence[int], filler: Any, left: bool) -> Array:
    if len(sizes) == 1:
        flat = np.concatenate(arrays)
        real = np.arange(sizes[0]) < np.fromiter(map(len, arrays), np.intp, len(arrays))[:, None]
        padded = np.full(real.shape, filler, flat.dtype)
        padded[real[:, ::-1] if left else real] = flat
        return padded
    padded = np.full((len(arrays), *sizes), filler, np.result_type(*{a.dtype for a in arrays}))
    for own, array in zip(padded, arrays, strict=True):
        spans = zip(array.shape, sizes, strict=True)
        own[tuple(slice(size - n, size) if left else slice(n) for n, size in spans)] = array
    return padded

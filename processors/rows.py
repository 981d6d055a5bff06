"""Encoded examples: one row as a dict, and many as columns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from fastnn_client import InputError

Array = np.ndarray[Any, Any]


class Row(dict[str, Any]):
    """One row of a batch: the model's inputs by name, without a batch axis.

    Args:
        inputs: Arrays, tensors, lists, numbers or strings.
        context: What decoding needs, such as offsets or an image's size. It is never sent.
        length: The row's tokens, for grouping. Left out, it is the length of `input_ids`, if any.
        truncated: Whether some of the example was cut off to fit the model.

    Attributes:
        index: The position of the row's example, which the processor sets.
    """

    __slots__ = ("context", "index", "length", "truncated")

    def __init__(
        self,
        inputs: Mapping[str, Any],
        *,
        context: Any = None,
        length: int | None = None,
        truncated: bool = False,
    ) -> None:
        self.update(inputs)
        self.context = context
        self.length = len(self.get("input_ids", ())) if length is None else length
        self.truncated = truncated
        self.index = 0


class Columns(Sequence[Any]):
    """What `encode_batch` may give in place of a list: many rows, without an object for each.

    Indexing it gives an example's `Row`, or with `counts` its list of rows.

    Args:
        tokens: The inputs with an entry for each token, as flat arrays of all rows in turn.
        lengths: The tokens in each row.
        values: The other inputs, each with a value for each row.
        contexts: Each row's `context`.
        truncated: Each row's `truncated`.
        counts: How many rows each example has. Left out, one.
    """

    def __init__(
        self,
        tokens: Mapping[str, Array],
        lengths: Sequence[int] | Array,
        *,
        values: Mapping[str, Sequence[Any]] | None = None,
        contexts: Sequence[Any] | None = None,
        truncated: Sequence[bool] | Array | None = None,
        counts: Sequence[int] | Array | None = None,
    ) -> None:
        self.tokens, self.values = dict(tokens), dict(values or {})
        self.lengths = np.asarray(lengths, np.int64)
        rows = len(self.lengths)
        self.contexts = [None] * rows if contexts is None else contexts
        self.truncated = np.zeros(rows, bool) if truncated is None else np.asarray(truncated, bool)
        self.counts = np.ones(rows, np.int64) if counts is None else np.asarray(counts, np.int64)
        self.token_edges, self.row_edges = edges_of(self.lengths), edges_of(self.counts)
        self.indices = np.zeros(rows, np.int64)  # each row's `index`
        self.as_objects: list[Row] | None = None  # once these exist, they are what counts
        self._listed = counts is not None

    @classmethod
    def of(cls, encoded: Sequence[Any]) -> "Columns":
        """Columns from a row, or a list of rows, for each example."""
        if isinstance(encoded, cls) and encoded.as_objects is None:
            return encoded
        listed = list(map(_as_rows, encoded))
        rows = list(chain.from_iterable(listed))
        made = cls(
            {},
            [row.length for row in rows],
            truncated=[row.truncated for row in rows],
            counts=list(map(len, listed)),
        )
        made.as_objects, made.indices = rows, np.array([row.index for row in rows], np.int64)
        return made

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> "Columns":
        """The examples of all `parts` in turn."""
        first = parts[0]
        if len(parts) == 1:
            return first
        forms = {(*own.tokens, None, *own.values) for own in parts}
        if len(forms) > 1 or any(own.as_objects is not None for own in parts):
            return cls.of(list(chain.from_iterable(parts)))
        made = cls(
            {name: np.concatenate([own.tokens[name] for own in parts]) for name in first.tokens},
            np.concatenate([own.lengths for own in parts]),
            values={name: [v for own in parts for v in own.values[name]] for name in first.values},
            contexts=list(chain.from_iterable(own.contexts for own in parts)),
            truncated=np.concatenate([own.truncated for own in parts]),
            counts=np.concatenate([own.counts for own in parts]),
        )
        made.indices = np.concatenate([own.indices for own in parts])
        return made

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, example: Any) -> Any:
        if isinstance(chosen := range(len(self))[example], range):
            return [self[number] for number in chosen]
        rows = self.rows_of(chosen)
        return list(rows) if self._listed else rows[0]

    def rows_of(self, example: int) -> "Rows":
        """The rows of one example."""
        return Rows(self, range(self.row_edges.item(example), self.row_edges.item(example + 1)))

    def number(self, indices: Sequence[int]) -> None:
        """Tell each row the position of its example."""
        self.indices = np.repeat(indices, self.counts)
        for row, index in zip(self.as_objects or (), self.indices.tolist(), strict=False):
            row.index = index

    def objects(self) -> list[Row]:
        """Every row as a `Row`."""
        if self.as_objects is None:
            spans = pairwise(self.token_edges.tolist())
            self.as_objects = [self._row(number, *span) for number, span in enumerate(spans)]
        return self.as_objects

    def _row(self, number: int, start: int, stop: int) -> Row:
        inputs = {name: flat[start:stop] for name, flat in self.tokens.items()}
        inputs |= {name: column[number] for name, column in self.values.items()}
        cut = self.truncated.item(number)
        row = Row(inputs, context=self.contexts[number], length=stop - start, truncated=cut)
        row.index = self.indices.item(number)
        return row


class Rows(Sequence[Row]):
    """The rows that `collate`, `decode_batch` and `join_rows` get.

    It is a sequence of `Row`. Reading `lengths` and `contexts` instead makes no object for each.
    """

    __slots__ = ("chosen", "columns")

    def __init__(self, columns: Columns, chosen: Any) -> None:
        self.columns, self.chosen = columns, chosen

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rows":
        """Any sequence of rows as `Rows`."""
        return rows if isinstance(rows, cls) else cls(Columns.of(rows), range(len(rows)))

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return Rows(self.columns, self.chosen[place])
        return self.columns.objects()[self.chosen[place]]

    def __iter__(self) -> Iterator[Row]:
        return map(self.columns.objects().__getitem__, self.chosen)

    @property
    def lengths(self) -> Array:
        """The tokens in each row."""
        lengths: Array = self.columns.lengths[self.chosen]
        return lengths

    @property
    def contexts(self) -> list[Any]:
        """Each row's `context`."""
        if self.columns.as_objects is not None:
            return [row.context for row in self]
        return list(map(self.columns.contexts.__getitem__, self.chosen))


def edges_of(sizes: Array) -> Array:
    """Where each of several runs begins in a flat array, and where the last one ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=edges[1:])
    return edges


def _as_rows(encoded: Any) -> list[Row]:
    made = [encoded] if isinstance(encoded, dict | Mapping) else list(encoded or ())
    if not made or not all(isinstance(row, dict | Mapping) for row in made):
        raise InputError("encode must give a dict of inputs, or a list of such dicts")
    return [row if isinstance(row, Row) else Row(row) for row in made]


def as_array(name: str, value: Any) -> Array:
    """A tensor, a list or a number as an array."""
    try:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name!r} is not a rectangular array: {error}") from error
    # As torch does, so that a batch also fits a local model.
    python_floats = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if python_floats else array

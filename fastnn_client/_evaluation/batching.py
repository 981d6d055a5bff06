"""Grouping rows of like length into batches, while earlier batches are at the server."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fastnn_client._values.errors import InputError
from fastnn_client._values.spec import ModelSpec
from fastnn_client.processors._shared.base import Processor
from fastnn_client.processors._shared.batches import Row, pack

# Rows are sorted within a window. The first is small, so that sending starts at once, and each
# next one is read bit by bit while the one before is sent, so that the server never waits.
_FIRST_WINDOW = 16
_GROWTH = 4
_LARGEST_WINDOW = 1024
_WINDOW_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Budget:
    """How large a request may be.

    Attributes:
        rows: The most rows.
        tokens: The most tokens, padding included.
        width: The tokens in each row, where the model fixes that.
        exact_rows: The rows in each request, where the model fixes that.
    """

    rows: int
    tokens: int
    width: int = 0
    exact_rows: int = 0

    @classmethod
    def of(cls, spec: ModelSpec, processor: Processor[Any], tokens: int | None) -> "Budget":
        tokens = processor.batch_tokens if tokens is None else tokens
        if min(tokens, processor.batch_rows) < 1:
            raise InputError("batch_tokens and batch_rows must each be at least 1")
        exact = max((i.shape[0] for i in spec.inputs if len(i.shape) > 1), default=0)
        exact = max(exact, 0) if not spec.max_batch_size else 0
        rows = min(processor.batch_rows, spec.max_batch_size or processor.batch_rows)
        return cls(rows, tokens, processor.fixed_width or 0, exact)

    def fits(self, rows: list[Row]) -> bool:
        """Whether these rows, the longest last, make one request."""
        if self.exact_rows:
            return len(rows) <= self.exact_rows
        tokens = len(rows) * max(rows[-1].length, self.width)
        return len(rows) <= self.rows and tokens <= self.tokens


class _Window:
    def __init__(self, examples: Iterator[list[Row]]) -> None:
        self.rows: list[Row] = []
        self._examples = examples
        self._bytes = 0

    def fill(self, rows: int) -> None:
        while len(self.rows) < min(rows, _LARGEST_WINDOW) and self._bytes < _WINDOW_BYTES:
            encoded = next(self._examples, None)
            if encoded is None:
                return
            self.rows += encoded
            self._bytes += sum(getattr(v, "nbytes", 0) for row in encoded for v in row.values())


def group(examples: Iterable[list[Row]], budget: Budget) -> Iterator[list[Row]]:
    """The rows of `examples` as batches. At most two windows of them are held."""
    remaining = iter(examples)
    window = _Window(remaining)
    window.fill(_FIRST_WINDOW)
    while window.rows:
        batches = list(pack(sorted(window.rows, key=lambda row: row.length), budget.fits))
        step = _GROWTH * len(window.rows) / len(batches)
        step = min(step, _LARGEST_WINDOW / len(batches))
        window = _Window(remaining)
        for sent in range(1, len(batches) + 1):
            yield batches.pop()  # the longest first, so that running out of memory shows early
            window.fill(max(round(sent * step), 1))

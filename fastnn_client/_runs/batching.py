"""Grouping rows of like length into batches, while earlier batches are at the server."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

from fastnn_client._errors import InputError
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client.processors.base import Processor
from fastnn_client.processors.rows import Row

_MOST_ROWS = 1024  # where neither the model nor the processor has a limit

# Rows are sorted within a window. The first is small, so that sending starts at once, and each
# next one is read bit by bit while the one before is sent, so that the server never waits.
_FIRST_WINDOW = 64
_GROWTH = 4
_BATCHES_A_WINDOW = 16
_USUAL_WINDOW, _LARGEST_WINDOW = 512, 4096
_WINDOW_BYTES = 32 * 2**20
_WINDOW_SECONDS = 30  # of sending. Results wait for their whole window
_READING_SECONDS = 2


@dataclass(frozen=True)
class Budget:
    """How large a request may be.

    Attributes:
        rows: The most rows at scale 1.
        tokens: The most tokens at scale 1, padding included.
        most_rows: The most rows at any scale.
        most_tokens: The most tokens at any scale.
        fixed: Whether the user chose the size, or the model allows only one.
        exact_rows: The rows in each request, where the model fixes that.
        width: The tokens that a row of a given length is padded to.
    """

    rows: int
    tokens: int
    most_rows: int = _MOST_ROWS
    most_tokens: float = float("inf")
    fixed: bool = False
    exact_rows: int = 0
    width: Callable[[int], int] = int

    @classmethod
    def of(cls, spec: ModelSpec, processor: Processor[Any], tokens: int | None) -> "Budget":
        fixed = tokens is not None or _set_by_user(processor, "batch_tokens")
        tokens = processor.batch_tokens if tokens is None else tokens
        if min(tokens, processor.batch_rows) < 1:
            raise InputError("batch_tokens and batch_rows must each be at least 1")
        exact = max((i.shape[0] for i in spec.inputs if len(i.shape) > 1), default=0)
        exact = max(exact, 0) if not spec.max_batch_size else 0
        limits = [limit for limit in (processor.max_batch_rows, spec.max_batch_size) if limit]
        most_rows = min(limits, default=processor.batch_rows if fixed else _MOST_ROWS)
        return cls(
            rows=min(processor.batch_rows, most_rows),
            tokens=tokens,
            most_rows=most_rows,
            most_tokens=tokens if fixed else processor.max_batch_tokens or float("inf"),
            fixed=fixed or bool(exact),
            exact_rows=exact,
            width=processor.padded_width,
        )

    def rows_at(self, scale: float, length: int) -> int:
        """How many rows make a request, if the longest has this length."""
        if self.exact_rows:
            return self.exact_rows
        width = self.width(length)
        rows = self.most_rows if self.fixed and width else min(self.rows * scale, self.most_rows)
        tokens = min(self.tokens * scale, self.most_tokens)
        return max(int(min(rows, tokens // width if width else rows)), 1)

    def size(self, rows: Sequence[Row]) -> float:
        """The least scale at which these rows, the longest first, make one request."""
        return max(len(rows) / self.rows, len(rows) * self.width(rows[0].length) / self.tokens)


def _set_by_user(processor: Processor[Any], name: str) -> bool:
    """A built-in processor's own size is only where a run starts."""
    if name in vars(processor):
        return True
    owner = next(kind for kind in type(processor).__mro__ if name in vars(kind))
    return not owner.__module__.startswith("fastnn_client.")


class Group(NamedTuple):
    """The rows of one request, the longest first."""

    rows: list[Row]
    could_grow: bool = False


class Batcher:
    """Cuts rows into batches at the scale of the moment. It holds at most two windows of them.

    Args:
        read: Gives the rows of up to so many further examples, and none at the end.
        budget: How large a batch may be.
        scale: Gives the scale.

    Attributes:
        reply_bytes: What a row's outputs take. They may be held until their window is done.
    """

    def __init__(
        self, read: Callable[[int], list[Row]], budget: Budget, scale: Callable[[], float]
    ) -> None:
        self._read, self._budget, self._scale = read, budget, scale
        self.reply_bytes = 0.0
        self._row_bytes = 0.0
        self._reading = 0.0

    def __iter__(self) -> Iterator[Group]:
        window: list[Row] = []
        self._fill(window, _FIRST_WINDOW)
        while window:
            window.sort(key=attrgetter("length"), reverse=True)  # running out of memory shows early
            following: list[Row] = []
            began, self._reading = monotonic(), 0.0
            done = batches = 0
            while done < len(window):
                length, scale = window[done].length, self._scale()
                count = self._budget.rows_at(scale, length)
                rows = window[done : done + count]
                roomy = self._budget.rows_at(2 * scale, length) > count
                done, batches = done + len(rows), batches + 1
                yield Group(rows, roomy and len(rows) == count)
                wanted = self._next_size(
                    window, done / batches, done / (monotonic() - began + 1e-9)
                )
                self._fill(following, -(-wanted * done // len(window)))
            window = following

    def _next_size(self, window: list[Row], batch_rows: float, rows_a_second: float) -> int:
        in_time = min(_USUAL_WINDOW, _WINDOW_SECONDS * rows_a_second)
        size = min(max(_BATCHES_A_WINDOW * batch_rows, in_time), _LARGEST_WINDOW)
        size = min(size, _GROWTH * len(window), self._most_rows())
        if window[0].length != window[-1].length:
            return max(int(size), 1)
        whole = self._budget.rows_at(self._scale(), window[0].length)
        return max(int(size) // whole, 1) * whole

    def _most_rows(self) -> float:
        return _WINDOW_BYTES / max(self._row_bytes + self.reply_bytes / 4, 1)

    def _fill(self, window: list[Row], size: int) -> None:
        while len(window) < size and not (window and self._reading > _READING_SECONDS):
            if not self._row_bytes:
                wanted = min(size - len(window), self._budget.rows)
            elif (room := int(2 * self._most_rows()) - len(window)) > 0 or not window:
                wanted = max(min(size - len(window), room), 1)
            else:
                return
            began = monotonic()
            if not (rows := self._read(wanted)):
                return
            self._reading += monotonic() - began
            window += rows
            sample = rows[:: len(rows) // 8 + 1]
            self._row_bytes = max(sum(map(nbytes, sample)) / len(sample), 1)


def nbytes(values: Any) -> int:
    """The memory that the arrays, tensors and texts of a mapping or a tuple take."""
    return sum(
        len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
        for value in (values if isinstance(values, tuple) else values.values())
    )

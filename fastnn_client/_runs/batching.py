"""Sorting rows by length within windows of examples, and cutting them into requests."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._runs.callers import Caller, nbytes
from fastnn_client.processors.base import Processor
from fastnn_client.processors.rows import Columns, Rows

_FIRST_TOKENS, _FIRST_ROWS = 1024, 64  # in a request, where a run starts
_FIRST_LARGE_ROWS, _LARGE_ROW_BYTES = 8, 2**14
_MOST_ROWS = 1024  # where neither the model nor the processor has a limit
# The first window is small, so that sending starts at once. Each next one is read bit by bit
# while the one before is sent, so that the server never waits.
_FIRST_WINDOW = 64
_GROWTH = 4
_BATCHES_A_WINDOW = 16
_USUAL_WINDOW, _LARGEST_WINDOW = 512, 4096
_WINDOW_BYTES = 32 * 2**20
_WINDOW_SECONDS = 30  # of sending. Results may wait for their whole window
_READING_SECONDS = 2
_READ_AT_ONCE = 512
_CHUNKS_A_WINDOW = 8
_LARGEST_BLOCK = 256  # what is made from a block then dies young, and starts no full collection


class Budget:
    """How large a request may be. At scale 1, it is as large as where a run starts.

    Attributes:
        most_rows: The most rows at any scale.
        exact_rows: The rows in each request, where the model fixes that.
        is_given: Whether the user chose a size.
        is_fixed: Whether the scale changes nothing.
        one_length: Whether only rows of one length may share a request.
    """

    def __init__(self, model: ServedModel, processor: Processor[Any], tokens: int | None) -> None:
        spec, rows = model.spec, processor.batch_rows
        tokens = processor.batch_tokens if tokens is None else tokens
        if any(size is not None and size < 1 for size in (tokens, rows)):
            raise InputError("batch_tokens and batch_rows must each be at least 1")
        exact = max((one.shape[0] for one in spec.inputs if len(one.shape) > 1), default=0)
        self.exact_rows = 0 if spec.max_batch_size else max(exact, 0)
        limits = rows, processor.max_batch_rows, spec.max_batch_size
        self.most_rows = min(filter(None, limits), default=_FIRST_ROWS if tokens else _MOST_ROWS)
        self.is_given, self.is_fixed = bool(tokens or rows), bool(tokens or self.exact_rows)
        # Without a mask, the model would read the padding.
        self.one_length = (
            "input_ids" in model.inputs
            and "attention_mask" in processor.pad_values
            and not any("mask" in name or "length" in name for name in model.inputs)
        )
        self._rows = min(rows or _FIRST_ROWS, self.most_rows)
        self._tokens = tokens or _FIRST_TOKENS
        self._most_tokens = tokens or processor.max_batch_tokens or float("inf")
        self._width = int if self.one_length else processor.padded_width

    def expect(self, row_bytes: float) -> None:
        """Start with few rows where they are large, as pictures are."""
        if row_bytes > _LARGE_ROW_BYTES and not self.is_given:
            self._rows = min(self._rows, _FIRST_LARGE_ROWS)

    def rows_at(self, scale: float, length: int) -> int:
        """How many rows make a request, if the longest has this length."""
        if self.exact_rows:
            return self.exact_rows
        if not (width := self._width(length)):
            return max(int(min(self._rows * scale, self.most_rows)), 1)
        rows = self.most_rows if self.is_fixed else min(self._rows * scale, self.most_rows)
        return max(int(min(rows, self.tokens_at(scale) // width)), 1)

    def tokens_at(self, scale: float) -> int:
        return int(min(self._tokens * scale, self._most_tokens))

    def size(self, rows: Rows) -> float:
        """The least scale at which these rows make one request."""
        tokens = len(rows) * self._width(int(rows.lengths.max()))
        return max(len(rows) / self._rows, tokens / self._tokens)


@dataclass
class Block:
    """Examples that follow each other, as columns.

    Attributes:
        indices: Their positions in the data.
        answered: How many examples were answered since the last block, for a progress bar.
    """

    indices: Sequence[int] = ()
    examples: Sequence[Any] = ()
    targets: Sequence[Any] = ()
    results: Sequence[Any] = ()
    truncated: Sequence[bool] = ()
    answered: int = field(default=0, kw_only=True)


class Window:
    """Encoded examples that are sorted together, and their results as they come in.

    Attributes:
        order: Their rows, the longest first, so that running out of memory shows early.
        sent: How many of those have been cut into requests.
    """

    def __init__(self, blocks: Sequence[Block], columns: Columns, sort: bool) -> None:
        self.indices, self.examples, self.targets = (
            list(chain.from_iterable(getattr(block, name) for block in blocks))
            for name in ("indices", "examples", "targets")
        )
        self.columns = columns
        self.order = np.argsort(-columns.lengths * sort, kind="stable")
        self.sent = self.batches = self._given = 0
        self.began = monotonic()
        self.parts: list[Any] = [None] * len(self.order)
        self.results: list[Any] = [None] * len(columns)
        self._owners = np.repeat(np.arange(len(columns)), columns.counts)
        self._lacking = columns.counts.copy()

    @property
    def is_done(self) -> bool:
        return self._given == len(self.results)

    def owners(self, rows: Rows) -> list[int]:
        """The places in this window of the examples that these rows belong to."""
        return sorted(set(self._owners[rows.chosen].tolist()))

    def receive(self, rows: Rows, parts: Sequence[Any]) -> list[int]:
        """Keep each row's part, and give the places of the examples that now have all theirs."""
        for row, part in zip(rows.chosen.tolist(), parts, strict=False):  # a row may be repeated
            self.parts[row] = part
        owners = self._owners[rows.chosen]
        if len(self.parts) == len(self.results):
            self._lacking[owners] = 0
            return list(owners.tolist())
        np.subtract.at(self._lacking, owners, 1)
        return list(np.unique(owners[self._lacking[owners] == 0]).tolist())

    def take_finished(self) -> Block:
        """The results that are ready, up to the first that is not."""
        start, waiting = self._given, self._lacking[self._given :][:_LARGEST_BLOCK] > 0
        self._given += int(waiting.argmax()) if waiting.any() else len(waiting)
        if start == self._given:
            return Block()
        own, edges = slice(start, self._given), self.columns.row_edges[start : self._given + 1]
        cut = np.logical_or.reduceat(self.columns.truncated[: edges[-1]], edges[:-1]).tolist()
        return Block(
            self.indices[own], self.examples[own], self.targets[own], self.results[own], cut
        )


class Group(NamedTuple):
    """The rows of one call."""

    window: Window
    rows: Rows
    could_grow: bool = False


class Batcher:
    """Says how much to read, and cuts what was read into calls. It holds about two windows.

    Attributes:
        reply_bytes: What a row's outputs take. They may be held until their window is done.
        ahead: How many examples at a time are worth encoding before they are wanted.
    """

    def __init__(self, budget: Budget, caller: Caller) -> None:
        self._budget, self._caller = budget, caller
        self._open: deque[Window] = deque()
        self._cutting: Window | None = None
        self._blocks: list[Block] = []
        self._columns: list[Columns] = []
        self._rows = self.ahead = 0
        self._wanted = _FIRST_WINDOW if caller.joins_examples else 1
        self.reply_bytes = self._row_bytes = self._reading = 0.0

    @property
    def is_empty(self) -> bool:
        """Whether all that was read has been cut."""
        return not (self._cutting or self._rows)

    def wanted(self) -> int:
        """How many examples to read before the next call is cut."""
        if self._rows and self._reading > _READING_SECONDS:
            return 0
        if not self._row_bytes:
            return min(self._wanted, _FIRST_LARGE_ROWS, self._budget.most_rows)
        wanted = min(self._wanted, int(2 * self._most_rows())) - self._rows
        return max(min(wanted, _READ_AT_ONCE), self.is_empty)

    def add(self, block: Block, columns: Columns, seconds: float) -> None:
        """Take examples that were read and encoded in so many seconds."""
        self._blocks.append(block)
        self._columns.append(columns)
        self._rows += len(columns.lengths)
        self._reading += seconds
        self._row_bytes = max(_row_bytes(columns), 1)
        self._budget.expect(self._row_bytes)

    def cut(self, scale: float) -> Group:
        """The next call's rows, at the scale of the moment."""
        window = self.next_window()
        left, lengths = window.order[window.sent :], window.columns.lengths
        count, could_grow = len(left) if not self._caller.splits_examples else 1, False
        if self._caller.joins_examples:
            length = lengths.item(left[0])
            count = self._budget.rows_at(scale, length)
            available = (lengths[left] == length).sum() if self._budget.one_length else len(left)
            could_grow = count <= available and self._budget.rows_at(2 * scale, length) > count
            count = min(count, int(available))
        window.sent, window.batches = window.sent + count, window.batches + 1
        self._cutting = window if count < len(left) else None
        if self._caller.joins_examples:
            size = self._next_size(window, scale)
            self._wanted = -(-size * window.sent // len(window.order))
            self.ahead = size // _CHUNKS_A_WINDOW if size >= _USUAL_WINDOW else 0
        else:
            self._wanted = 0
        return Group(window, Rows(window.columns, left[:count]), could_grow)

    def take_finished(self) -> list[Block]:
        """The results that are next in the examples' order."""
        blocks = []
        while self._open and (block := self._open[0].take_finished()).indices:
            blocks.append(block)
            if self._open[0].is_done:
                self._open.popleft()
        return blocks

    def next_window(self) -> Window:
        """The window that the next call is cut from."""
        if self._cutting is None:
            columns = Columns.joined(self._columns)
            self._cutting = Window(self._blocks, columns, self._caller.joins_examples)
            self._blocks, self._columns, self._rows, self._reading = [], [], 0, 0.0
            self._open.append(self._cutting)
        return self._cutting

    def _next_size(self, window: Window, scale: float) -> int:
        rows_a_second = window.sent / (monotonic() - window.began + 1e-9)
        in_time = min(_USUAL_WINDOW, _WINDOW_SECONDS * rows_a_second)
        size = min(max(_BATCHES_A_WINDOW * window.sent / window.batches, in_time), _LARGEST_WINDOW)
        size = min(size, _GROWTH * len(window.order), self._most_rows())
        longest, shortest = window.columns.lengths[window.order[[0, -1]]].tolist()
        whole = self._budget.rows_at(scale, longest) if longest == shortest else 1
        return max(int(size) // whole, 1) * whole

    def _most_rows(self) -> float:
        return _WINDOW_BYTES / max(self._row_bytes + self.reply_bytes / 4, 1)


def _row_bytes(columns: Columns) -> float:
    if (rows := columns.as_objects) is None:
        return nbytes(columns.tokens) / len(columns.lengths)
    sample = rows[:: len(rows) // 8 + 1]
    return sum(map(nbytes, sample)) / len(sample)

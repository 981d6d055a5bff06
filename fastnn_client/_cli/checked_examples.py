"""A file's examples, of which the first are read before a server starts."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from fastnn_client._files.reading import FileExamples
from fastnn_client._files.records import Example

_HEAD_EXAMPLES = 20_000
_HEAD_BYTES = 32 * 2**20
_COUNTED_BYTES = 2**30  # counting the lines of a larger file would hold up the start


class CheckedExamples:
    """Reads the head at once, so that a bad row there fails early, and never parses it again."""

    def __init__(self, examples: FileExamples, limit: int | None) -> None:
        self._examples, self._limit = examples, limit
        self.name, self.path = str(examples.options.path), examples.path
        self._head: list[Example] = []
        self._rest: Iterator[Example] | None = islice(examples, limit)
        self._whole, size = False, 0
        for example in self._rest:
            self._head.append(example)
            size += _size(example)
            if len(self._head) != limit and (
                len(self._head) >= _HEAD_EXAMPLES or size > _HEAD_BYTES
            ):
                break
        else:
            self._whole = True

    def head(self) -> list[Example]:
        return self._head

    def __iter__(self) -> Iterator[Example]:
        return iter(self._head) if self._whole else chain(self._head, self._after_head())

    def _after_head(self) -> Iterator[Example]:
        rest, self._rest = self._rest, None  # the first pass to get here goes on in the open file
        yield from rest or islice(self._examples, len(self._head), self._limit)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not self._whole:
            raise TypeError("there are too many examples to count ahead")
        return len(self._head)

    def __length_hint__(self) -> int:
        """About how many examples there are, for a progress bar, or 0."""
        options, last = self._examples.options, self._head[-1]
        total = options.stated_rows
        line = re.search(r":(\d+)$", last.get("row_source") or last["source"])
        if line and options.encoding and options.file.stat().st_size < _COUNTED_BYTES:
            with options.open() as file:
                blocks = islice(iter(partial(file.read, 2**20), b""), _COUNTED_BYTES // 2**20)
                lines = sum(block.count(b"\n") for block in blocks)
                # The rest is taken to have as many lines to an example as the head.
                ahead = (lines - int(line[1])) * len(self._head) / int(line[1])
                total = 0 if file.read(1) or ahead < 0 else len(self._head) + round(ahead)
        return min(total, self._limit or total)


def _size(value: object) -> int:
    """Roughly the bytes that a value holds."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    return len(value) * (32 + _size(value[0])) if isinstance(value, list) and value else 0

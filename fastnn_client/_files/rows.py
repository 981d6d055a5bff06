"""Cuts lines into rows of cells.

The `csv` module is not used: given a quote that never closes, it either stops or swallows the
rows that follow, and datasets of raw text are full of such quotes.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import chain

from fastnn_client._files.lines import Line
from fastnn_client._values import limits

Row = tuple[int, list[str]]  # the number of its first line, and its cells

NO_SEPARATOR = "\r"  # for a table of one column, as no line holds it

_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
# Quotes around text whose own quotes were left as they are, or escaped with a backslash.
_WRAPPED = r'"((?:[^"]*[\s\\(]"[^"]*")+[^"]*)"'
_NO_LONE_QUOTE = re.compile(r'[^"]*(?:""[^"]*)*')


class _Quotes(Enum):
    CLOSED = auto()
    OPEN = auto()  # a quoted cell may go on in the next line
    BROKEN = auto()  # a line break lies outside any quoted cell


class RowReader:
    """Reads quotes as RFC 4180 has them where that gives a sound row, and otherwise as text.

    Args:
        separator: The character between cells.
        is_row: Whether cells are plainly a whole row of this table. Lines that each pass are
            never joined into one row, whatever their quotes say.
    """

    def __init__(self, separator: str, is_row: Callable[[list[str]], bool] | None = None) -> None:
        self._separator = separator
        self._is_row = is_row or (lambda cells: False)
        pad = "" if separator == " " else " *"
        end = f"{pad}(?={re.escape(separator)}|\\Z)"
        self._quoted = re.compile(pad + _QUOTED + end)
        self._wrapped = re.compile(pad + _WRAPPED + end)
        self._opening = re.compile(pad + '"')

    def rows(self, lines: Iterable[Line], width: int | None = None) -> Iterator[Row]:
        """Yield every row, the empty ones too, with its cells stripped."""
        source = iter(lines)
        ahead: deque[Line] = deque()
        while line := ahead.popleft() if ahead else next(source, None):
            number, text = line
            cells = plain = text.split(self._separator)
            if '"' in text:
                cells, quotes = self._split(text)
                if quotes is _Quotes.OPEN:
                    cells = self._join(text, ahead, source, width) or cells
                if width and len(cells) < width and self._is_row(plain):
                    cells = plain
            yield number, [cell.strip() for cell in cells]

    def _split(self, text: str) -> tuple[list[str], _Quotes]:
        cells: list[str] = []
        start, quotes = 0, _Quotes.CLOSED
        may_wrap = self._separator != "\t" and "\n" not in text
        while start <= len(text):
            opening = self._opening.match(text, start)
            is_open = opening and not _has_lone_quote(text, opening.end())
            may_wrap = may_wrap and not is_open
            if opening and (match := self._quoted.match(text, start)):
                cell, end = match[1].replace('""', '"'), match.end()
            elif opening and may_wrap and (match := self._wrapped.match(text, start)):
                cell, end = match[1].replace('\\"', '"'), match.end()
            else:
                end = text.find(self._separator, start)
                end = len(text) if end < 0 else end
                cell = text[start:end]
                may_wrap = may_wrap and not opening  # else a long line takes quadratic time
                if quotes is _Quotes.CLOSED:
                    if is_open:
                        quotes = _Quotes.OPEN
                    elif "\n" in cell:
                        quotes = _Quotes.BROKEN
            cells.append(cell)
            start = end + 1
        return cells, quotes

    def _join(
        self, first: str, ahead: deque[Line], source: Iterator[Line], width: int | None
    ) -> list[str] | None:
        """Read on to the closing quote. If that makes no sound row, the lines stay in `ahead`."""
        texts, size, open_cells = [first], len(first), 1
        for _, text in chain(list(ahead), _remember(source, ahead)):
            texts.append(text)
            size += len(text) + 1
            if size > limits.LINE_BYTES or open_cells > (width or 16):
                return None
            if not _has_lone_quote(text, 0):
                continue
            cells, quotes = self._split("\n".join(texts))
            if quotes is _Quotes.OPEN:
                open_cells += 1
                continue
            if (
                quotes is _Quotes.BROKEN
                or (width and (len(cells) < width or any(map(str.strip, cells[width:]))))
                or all(self._is_row(self._split(text)[0]) for text in texts if text.strip())
            ):
                return None
            for _ in texts[1:]:
                ahead.popleft()
            return cells
        return None


def _has_lone_quote(text: str, start: int) -> bool:
    match = _NO_LONE_QUOTE.match(text, start)
    return match is None or match.end() < len(text)


def _remember(source: Iterator[Line], ahead: deque[Line]) -> Iterator[Line]:
    for line in source:
        ahead.append(line)
        yield line

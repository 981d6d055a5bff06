"""Cuts lines into rows with `csv`, and copes with the quotes that it refuses."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

from fastnn_client._files.lines import Line
from fastnn_client._files.options import ReadOptions
from fastnn_client._values import limits
from fastnn_client._values.errors import InputError

Row = tuple[int, list[str]]  # the number of its first line, and its cells

NO_SEPARATOR = "\x1f"  # for a table of one column

_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
# Quotes around text whose own quotes were left as they are, or escaped with a backslash.
_WRAPPED = r'"((?:[^"]*[\s\\(]"[^"]*"){1,20}[^"]*)"'


class RowReader:
    """Reads a table's rows. A pass without a `width` learns how the file uses quotes."""

    def __init__(self, separator: str, options: ReadOptions) -> None:
        self.separator, self._options = separator, options
        self._strays = 0  # rows with a quote that no CSV writer would have put there
        self._written = 0  # the evidence that a CSV writer made the file all the same
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))

    def rows(self, lines: Iterable[Line], width: int = 0) -> Iterator[Row]:
        self._source, self._ahead = iter(lines), deque[Line]()
        source, ahead, quotes = self._source, self._ahead, self._options.quotes
        while line := ahead.popleft() if ahead else next(source, None):
            number, text = line
            if '"' in text and quotes is not False:
                yield number, self._quoted_row(number, text, width)
            else:
                yield number, self._split(text)

    def _split(self, text: str) -> list[str]:
        return text.rstrip("\r\n").split(self.separator)

    def _quoted_row(self, number: int, text: str, width: int) -> list[str]:
        cells, texts, tidy = self._parse(text, width, padded=False)
        if not tidy and ' "' in text and self.separator != " ":
            cells, texts, tidy = self._parse(text, width, padded=True)
        if self._options.quotes:
            if not cells:
                raise InputError(
                    f"{self._options.path}:{number}: the quotes are not valid CSV; "
                    "--no-quotes reads them as text"
                )
            return self._take(cells, texts)
        tabs, several = self.separator == "\t", len(texts) > 1
        if not width:
            self._strays += not tidy
            self._written += 500 * tidy if number == 1 else tidy and '"' in "".join(cells)
        sound = bool(cells) and len(cells) >= width and not (width and any(cells[width:]))
        if (several or (tabs and self._strays) or not sound) and all(
            len(self._split(line)) == width for line in texts if line.strip()
        ):  # the lines are also whole rows with their quotes as text
            raw = self._strays > (self._written if tabs else 0) or (several and not tidy)
            if sound and (tidy or several):
                how = "text; --quotes reads them as CSV" if raw else "CSV; --no-quotes keeps them"
                self._options.note(
                    f"quotes can be read two ways here, and are read as {how}", number
                )
            if raw and (tabs or (sound and several)):
                return self._split(text)
        if sound and (tidy or several):
            return self._take(cells, texts)
        cells = self._split_untidy(text)
        if len(cells) < width == len(self._split(text)):
            self._options.note("the row is whole only with its quotes read as text", number)
            return self._split(text)
        return cells

    def _parse(self, first: str, width: int, padded: bool) -> tuple[list[str], list[str], bool]:
        """A row's cells if `csv` accepts it, its lines, and whether a CSV writer could make it."""
        texts = [first]
        lines = self._look_ahead(texts, width or 100)
        try:
            cells = next(
                csv.reader(lines, delimiter=self.separator, skipinitialspace=padded, strict=True)
            )
        except csv.Error:
            return [], [first], False
        whole, with_quotes = "".join(texts), (cell for cell in cells if '"' in cell)
        return (
            cells,
            texts,
            all('"' + cell.replace('"', '""') + '"' in whole for cell in with_quotes),
        )

    def _look_ahead(self, texts: list[str], cells: int) -> Iterator[str]:
        """Offer the next lines for as long as they could belong to one row of so many cells."""
        yield texts[0]
        size, waiting = 0, iter(list(self._ahead))
        while cells > 0 and size <= limits.LINE_BYTES:
            if not (line := next(waiting, None)):
                if not (line := next(self._source, None)):
                    return
                self._ahead.append(line)
            texts.append(line[1])
            size, cells = size + len(line[1]), cells - ('"' in line[1].replace('""', ""))
            yield line[1]

    def _take(self, cells: list[str], texts: list[str]) -> list[str]:
        for _ in texts[1:]:
            self._ahead.popleft()
        # Where every line ends alike, a cell's line breaks were converted along with the file's.
        ends = {line[len(line.rstrip("\r\n")) :] for line in texts} - {""}
        if len(texts) > 1 and len(ends) == 1 and not self._options.wanted.keep_spaces:
            return [cell.replace(min(ends), "\n") for cell in cells]
        return cells

    def _split_untidy(self, text: str) -> list[str]:
        """Unwrap the cells that are quoted whole, and keep every other quote as text."""
        cut, pad = re.escape(self.separator), "" if self.separator == " " else " *"
        wrapped = "(?!)()" if self.separator == "\t" else _WRAPPED
        cell = f"{cut}(?:{pad}(?:{_QUOTED}|{wrapped}){pad}(?={cut}|\\Z)|([^{cut}]*))"
        found = re.findall(cell, self.separator + text.rstrip("\r\n"))
        return [a.replace('""', '"') + b.replace('\\"', '"') + plain for a, b, plain in found]

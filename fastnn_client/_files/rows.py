"""Cuts lines into rows with `csv`, and copes with the quotes that it refuses."""

import re
from collections.abc import Container, Iterable, Iterator
from importlib.util import find_spec, module_from_spec
from itertools import tee
from typing import Any

from fastnn_client._files.lines import Line, Row
from fastnn_client._files.options import ReadOptions
from fastnn_client._protocol import limits

# The parser behind `csv`, loaded anew so that raising its limit leaves the user's as it is.
_SPEC: Any = find_spec("_csv")
csv = module_from_spec(_SPEC)
_SPEC.loader.exec_module(csv)
csv.field_size_limit(limits.LINE_BYTES)

_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
# Quotes around text whose own quotes were left as they are, or escaped with a backslash.
_WRAPPED = r'"((?:[^"]*[\s\\(]"[^"]*"){1,20}[^"]*)"'


class RowReader:
    """Reads a table's rows. A first pass, without a `width`, learns how the file uses quotes."""

    def __init__(self, separator: str, options: ReadOptions) -> None:
        self.separator, self._options = separator, options
        self._strays = 0  # rows with a quote where no CSV writer puts one
        self._escaped = 0  # the evidence that a CSV writer made the file all the same

    def rows(
        self, lines: Iterable[Line], width: int = 0, most: int = 0, exact: Container[int] = ()
    ) -> Iterator[Row]:
        """A row has `width` cells, or `most` with unnamed ones. `exact` cells keep a CRLF."""
        self._most, self._exact = most, exact
        (self._lines,) = tee(lines, 1)  # another `tee` of it looks ahead
        for number, text in self._lines:
            quoted = '"' in text and self._options.quotes is not False
            yield number, self._quoted_row(number, text, width) if quoted else self._split(text)

    def _split(self, text: str) -> list[str]:
        return text.rstrip("\r\n").split(self.separator)

    def _quoted_row(self, number: int, text: str, width: int) -> list[str]:
        options, tabs = self._options, self.separator == "\t"
        cells, texts, tidy = self._parse(text, width, padded=False)
        if not tidy and ' "' in text and self.separator != " ":
            cells, texts, tidy = self._parse(text, width, padded=True)
        self._strays += not tidy
        self._escaped += tidy * (500 if number == 1 else '"' in "".join(cells))
        several = len(texts) > 1
        fits = not width or (len(cells) >= width and not any(cells[width:]))
        fits = fits or (tidy and len(cells) == self._most)
        as_csv = fits and (tidy or several)
        if options.quotes and width and not cells:
            raise options.error("the quotes are not valid CSV; --no-quotes keeps them", number)
        if (options.quotes and cells) or (as_csv and not several and not (tabs and self._strays)):
            return self._take(cells, texts)
        if as_text := all(len(self._split(line)) == width for line in texts if line.strip()):
            raw = self._strays > (self._escaped if tabs else 0) or (several and not tidy)
            if as_csv and (raw or len(_line_ends(texts)) < 2):  # a CSV writer's rows end in CRLF
                how = "text; --quotes reads them as CSV" if raw else "CSV; --no-quotes keeps them"
                options.note(f"the quotes can be read two ways, and are read as {how}", number)
            if raw and (tabs or as_csv):
                return self._split(text)
        if as_csv:
            return self._take(cells, texts)
        if len(cells := self._split_untidy(text)) < width and as_text:
            options.note("the row is whole only with its quotes read as text", number)
            return self._split(text)
        return cells

    def _parse(self, first: str, width: int, padded: bool) -> tuple[list[str], list[str], bool]:
        """A row's cells if `csv` accepts it, its lines, and whether a CSV writer could make it."""
        texts = [first]
        lines = self._look_ahead(texts, width or 100)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=padded, strict=True)
        try:
            cells, whole, at = next(reader), "".join(texts), 0
        except csv.Error:
            return [], [first], False
        escaped = ('"' + cell.replace('"', '""') + '"' for cell in cells if '"' in cell)
        return cells, texts, all((at := whole.find(cell, at)) >= 0 for cell in escaped)

    def _look_ahead(self, texts: list[str], cells: int) -> Iterator[str]:
        """Add the next lines to `texts`, while they could belong to one row of so many cells."""
        yield texts[0]
        size = 0
        for _, text in tee(self._lines)[1]:
            if cells <= 0 or (size := size + len(text)) > limits.LINE_BYTES:
                return
            cells -= '"' in text.replace('""', "")
            texts.append(text)
            yield text

    def _take(self, cells: list[str], texts: list[str]) -> list[str]:
        for _ in texts[1:]:
            next(self._lines)
        # Where every line ends alike, a cell's line breaks were converted along with the file's.
        if len(texts) == 1 or len(ends := _line_ends(texts)) != 1:
            return cells
        return [
            c if at in self._exact else c.replace(min(ends), "\n") for at, c in enumerate(cells)
        ]

    def _split_untidy(self, text: str) -> list[str]:
        """Unwrap the cells that are quoted whole, and keep every other quote as text."""
        cut, pad = re.escape(self.separator), "" if self.separator == " " else " *"
        wrapped = "(?!)()" if self.separator == "\t" else _WRAPPED
        cell = f"{cut}(?:{pad}(?:{_QUOTED}|{wrapped}){pad}(?={cut}|\\Z)|([^{cut}]*))"
        found = re.findall(cell, self.separator + text.rstrip("\r\n"))
        return [a.replace('""', '"') + b.replace('\\"', '"') + plain for a, b, plain in found]


def _line_ends(lines: list[str]) -> set[str]:
    return {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}

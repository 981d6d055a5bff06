"""Finds a table's separator, header and columns."""

import re
from collections import Counter
from typing import NamedTuple

from fastnn_client._files.column_kinds import Column, is_name
from fastnn_client._files.columns import Roles, known_names, name_key
from fastnn_client._files.lines import Row, read_lines, sample
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client._files.rows import RowReader

_SEPARATORS = ("\t", ";", "|", ",")  # the rarer in prose, the stronger as evidence
_NO_SEPARATOR = "\x1f"  # for a table of one column
_HEADER_WITHIN = 30  # rows


class Head:
    """A table's first rows, stripped, without empty rows and empty last cells."""

    def __init__(self, rows: list[Row], options: ReadOptions) -> None:
        self.sizes = {number: len(cells) for number, cells in rows if cells != [""]}  # untrimmed
        sizes = set(self.sizes.values())
        self.rows = rows = [(number, own) for number, cells in rows if (own := _trimmed(cells))]
        known = set() if options.header_row is False else known_names(options)
        counts = [
            len(known.intersection(name_key(cell) for cell in cells[:1000] if len(cell) < 200))
            for _, cells in rows[:_HEADER_WITHIN]
        ]
        # A tie goes to the wider, as titles and empty last cells only make rows narrower.
        common = Counter(widths := [len(cells) for _, cells in rows])
        width = max(common, key=lambda width: (common[width], width), default=0)
        best = max(range(len(counts)), key=lambda at: (counts[at], widths[at] == width), default=0)
        self.known = max(counts, default=0)  # how many of the header's names are usual ones
        if self.known == 1 and not _are_names(rows[best][1]):
            self.known = 0  # a row of data in which one cell is, say, "review"
        self.header = best if self.known else None  # its place in `rows`
        # For a task that states no columns, rows of one width are all the sign there is.
        self.even = options.any_columns and sizes == set(widths[:1]) and max(sizes, default=0) > 1
        if self.even and known and self.known < 2:
            self.header, self.known = 0, int(_are_names(rows[0][1]))
        self.width = width if self.header is None else widths[self.header]
        header_size = 0 if self.header is None else self.sizes[rows[self.header][0]]
        self.is_wide = max(self.width, header_size) > 1  # a header may name only its first column
        self.regular = widths[self.header :].count(self.width) / max(len(widths[self.header :]), 1)
        self.first_whole = next((at for at, own in enumerate(widths) if own >= self.width), 0)
        # Short rows are a title if an empty one sets them apart, and otherwise bad rows.
        start = self.first_whole
        self.titled = 0 < start < 10 and rows[start - 1][0] < rows[start][0] - 1

    def columns(self, start: int) -> list[Column]:
        rows = [cells for _, cells in self.rows[start:] if len(cells) == self.width]
        return [Column(cells[at] for cells in rows) for at in range(self.width)]


class Layout(NamedTuple):
    roles: Roles  # whose names are numbers from 1 where there is no header
    width: int  # without the last columns that have no name
    has_header: bool
    first_line: int  # of the data


def _are_names(cells: list[str]) -> bool:
    return all(is_name(cell) for cell in cells if cell)


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def best_split(options: ReadOptions) -> tuple[RowReader, Head]:
    """Split at the separator that shows a header, or else at the one that gives regular rows."""
    _, first = next(read_lines(options), (0, ""))
    declared = re.fullmatch(r'"?sep=([^"\r\n\0])"?[\r\n]*', first, re.IGNORECASE)  # Excel's line

    def split(separator: str) -> tuple[RowReader, Head]:
        reader, lines = RowReader(separator, options), read_lines(options)
        if declared:
            next(lines)
        return reader, Head(sample(reader.rows(lines)), options)

    if separator := options.separator or (declared and declared[1]):
        return split(separator)
    wide = [found for found in map(split, _SEPARATORS) if found[1].is_wide]
    single = split(_NO_SEPARATOR)
    if even := [found for found in wide if found[1].even]:
        return max(even, key=lambda found: found[1].width)
    named = max(wide, key=lambda found: (found[1].known, found[1].regular), default=None)
    if named and named[1].known >= max(single[1].known, 1):
        return named
    regular = [found for found in wide if found[1].regular >= 0.9 or found[0].separator == "\t"]
    if single[1].known and (single[1].header == 0 or not regular):
        return single
    if options.any_columns:
        wide = [found for found in wide if not found[1].first_whole or _has_header(found[1])]
    return regular[0] if regular else max(wide, key=lambda found: found[1].regular, default=single)


def _has_header(head: Head) -> bool:
    """Whether short first rows are more than a lone column's name above prose with commas."""
    first, whole = head.rows[0][1], head.rows[head.first_whole][1]
    return head.titled or (len(first) > 1 if _are_names(first) else _are_names(whole))


def find_layout(head: Head, options: ReadOptions) -> Layout:
    first = head.rows[0][1][not head.rows[0][1][0] :]
    numbered = first == [str(place) for place in range(len(first))] and len(head.rows) > 1
    if numbered and options.header_row is not False and not options.any_columns:
        options.note("skipped the header of numbers that pandas writes", head.rows[0][0])
        return _headerless_layout(Head(head.rows[1:], options), options)
    header = head.header if head.header is not None else _unknown_header(head, options)
    if header is None:
        return _headerless_layout(head, options)
    (number, names), data = head.rows[header], head.rows[header + 1 :]
    if header:
        _check_title(head, header, options)
    doubt = "" if head.known else ", taken for the header (else pass --no-header-row)"
    with errors_at(f"{options.path}:{number}{doubt}"):
        roles = Roles(names + [""] * (head.sizes[number] - len(names)), options)
        roles.find_by_name(lambda at: Column("".join(row[at : at + 1]) for _, row in data))
    if not (head.known or options.header_row):
        options.note("took this row for the header; --no-header-row reads it as data", number)
    return Layout(roles, len(names), True, data[0][0] if data else number + 1)


def _unknown_header(head: Head, options: ReadOptions) -> int | None:
    """The place of a header in which no name is known, if the first whole row seems one."""
    if options.header_row is False:
        return None
    place = head.first_whole
    number, cells = head.rows[place]
    line, above = head.rows[place - 1]
    padded = place and len(above) > 1 and head.sizes[line] >= head.width
    if padded and _are_names(above) and not _are_names(cells):
        return place - 1  # its last columns have no name
    named = [*",".join(options.columns.values()).split(","), *options.keep]
    if (
        options.header_row
        or options.any_columns
        or not all(map(str.isdecimal, filter(None, named)))
    ):
        return place
    pairs = [pair for pair in zip(head.columns(place + 1), cells, strict=False) if pair[1]]
    if not pairs or not _are_names(cells[: head.width]):
        return None
    if any(column.numeric for column, _ in pairs):
        return place
    if any(column.categorical and column.could_hold(cell) for column, cell in pairs):
        return None
    if options.columns or head.width == 1:
        problem = f"{', '.join(cells)!r} may be a header or data"
        raise options.error(f"{problem}; pass --header-row or --no-header-row", number)
    return place


def _check_title(head: Head, header: int, options: ReadOptions) -> None:
    """Rows above the header are skipped, so none of them may look like data."""
    line, columns = head.rows[header][0], head.columns(header + 1)
    typed = any(column.typed for column in columns)
    if typed or head.rows[header - 1][0] == line - 1:  # else an empty line sets them apart
        for number, cells in head.rows[:header]:
            if len(cells) == len(columns) and all(map(Column.could_hold, columns, cells)):
                problem = f"this looks like data, but line {line} looks like the header; pass"
                raise options.error(f"{problem} --skip-lines {line - 1} or --no-header-row", number)
    options.note("took this row for the header, and skipped the lines above as a title", line)


def _headerless_layout(head: Head, options: ReadOptions) -> Layout:
    if start := head.first_whole * head.titled:
        options.note("skipped the lines above this one as a title", head.rows[start][0])
    names = [str(place + 1) for place in range(head.width)]
    with errors_at(f"{options.path} has no header"):
        roles = Roles(names, options).guess(head.columns(start))
    return Layout(roles, head.width, False, head.rows[start][0])

"""Finds a table's separator, header and columns."""

import re
from collections import Counter
from dataclasses import dataclass

from fastnn_client._files.column_kinds import Column, describe_columns, guess_roles, is_name
from fastnn_client._files.columns import column_flag, find_columns, known_names, name_key
from fastnn_client._files.lines import read_lines, sample
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.rows import NO_SEPARATOR, Row, RowReader
from fastnn_client._values.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")  # the rarer in prose, the stronger as evidence
_HEADER_WITHIN = 30  # rows


@dataclass(frozen=True)
class Head:
    """A table's first rows."""

    rows: list[Row]  # stripped, without empty rows and empty last cells
    header: int | None  # the place in `rows` of the one with the most known names
    known: int  # how many those are
    width: int
    regular: float  # the share of rows that have that width

    @classmethod
    def of(cls, rows: list[Row], options: ReadOptions) -> "Head":
        rows = [(number, own) for number, cells in rows if (own := _trimmed(cells))]
        known = set() if options.header is False else known_names(options.wanted, options.columns)
        counts = [
            len(known.intersection(name_key(cell) for cell in cells[:1000] if len(cell) < 200))
            for _, cells in rows[:_HEADER_WITHIN]
        ]
        widths = [len(cells) for _, cells in rows]
        # A tie goes to the wider, as titles and empty last cells only make rows narrower.
        common = Counter(widths)
        width = max(common, key=lambda width: (common[width], width), default=0)
        header, most = None, max(counts, default=0)
        if most:
            header = max(range(len(counts)), key=lambda at: (counts[at], widths[at] == width, -at))
            if most == 1 and not all(is_name(cell) for cell in rows[header][1] if cell):
                header, most = None, 0  # a row of data in which one cell is, say, "review"
            else:
                width, widths = widths[header], widths[header:]
        return cls(rows, header, most, width, widths.count(width) / max(len(widths), 1))

    @property
    def first_whole(self) -> int:
        return next((at for at, row in enumerate(self.rows) if len(row[1]) >= self.width), 0)

    def columns(self, start: int) -> list[Column]:
        return describe_columns([cells for _, cells in self.rows[start:]], self.width)


@dataclass(frozen=True)
class Layout:
    names: list[str]  # numbers from 1 where there is no header
    has_header: bool
    first_line: int  # of the data
    roles: dict[str, int]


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
        return reader, Head.of(sample(reader.rows(lines)), options)

    if separator := options.separator or (declared and declared[1]):
        return split(separator)
    wide = [found for found in map(split, _SEPARATORS) if found[1].width > 1]
    single = split(NO_SEPARATOR)
    named = max(wide, key=lambda found: (found[1].known, found[1].regular), default=None)
    if named and named[1].known >= max(single[1].known, 1):
        return named
    regular = [found for found in wide if found[1].regular >= 0.9 or found[0].separator == "\t"]
    if single[1].known and (single[1].header == 0 or not regular):
        return single
    if options.any_columns and not regular:  # nothing but a header tells it from one column
        wide = [found for found in wide if not found[1].first_whole]
    if regular:
        return min(regular, key=lambda found: found[1].first_whole > 0)
    return max(wide, key=lambda found: found[1].regular, default=single)


def find_layout(head: Head, options: ReadOptions) -> Layout:
    first = head.rows[0][1][not head.rows[0][1][0] :]
    numbered = first == [str(place) for place in range(len(first))] and len(head.rows) > 1
    if numbered and options.header is not False and not options.any_columns:
        options.note("skipped the header of numbers that pandas writes", head.rows[0][0])
        return _headerless_layout(Head.of(head.rows[1:], options), options)
    header = head.header if head.header is not None else _unknown_header(head, options)
    if header is None:
        return _headerless_layout(head, options)
    number, names = head.rows[header]
    if header:
        _check_title(head, header, options)
    try:
        roles = find_columns(names, options)
    except InputError as error:
        advice = "" if head.known else "; if that is a row of data, pass --no-header-row"
        raise InputError(f"{options.path}:{number}: {error}{advice}") from None
    if not (head.known or options.header or all(is_name(name) for name in names if name)):
        options.note("took this row for the header; --no-header-row reads it as data", number)
    below = head.rows[header + 1][0] if header + 1 < len(head.rows) else number + 1
    return Layout(names, True, below, roles)


def _unknown_header(head: Head, options: ReadOptions) -> int | None:
    """The place of a header in which no name is known, if the first whole row seems one."""
    if options.header is False:
        return None
    place = head.first_whole
    number, cells = head.rows[place]
    named = any(not name.isdecimal() for name in options.columns.values())
    if options.header or named or options.any_columns:
        return place
    pairs = [pair for pair in zip(head.columns(place + 1), cells, strict=False) if pair[1]]
    if not pairs or not all(is_name(cell) for _, cell in pairs):
        return None
    if any(column.numeric for column, _ in pairs):
        return place
    if any(column.categorical and column.could_hold(cell) for column, cell in pairs):
        return None
    if options.columns or head.width == 1:
        raise InputError(
            f"{options.path}:{number}: {', '.join(cells)!r} may be a header or data; "
            "pass --header-row or --no-header-row"
        )
    return place


def _check_title(head: Head, header: int, options: ReadOptions) -> None:
    """Rows above the header are skipped, so none of them may look like data."""
    line, columns = head.rows[header][0], head.columns(header + 1)
    typed = any(column.numeric or column.categorical for column in columns)
    if typed or head.rows[header - 1][0] == line - 1:  # else an empty line sets them apart
        for number, cells in head.rows[:header]:
            if len(cells) == len(columns) and all(map(Column.could_hold, columns, cells)):
                raise InputError(
                    f"{options.path}:{number}: this looks like data, but line {line} looks like "
                    f"the header; pass --skip-lines {line - 1} or --no-header-row"
                )
    options.note("took this row for the header, and skipped the lines above as a title", line)


def _headerless_layout(head: Head, options: ReadOptions) -> Layout:
    # Short rows are a title if an empty one sets them apart, and otherwise bad rows.
    start = head.first_whole
    if 0 < start < 10 and head.rows[start - 1][0] < head.rows[start][0] - 1:
        options.note("skipped the lines above this one as a title", head.rows[start][0])
    else:
        start = 0
    for role, name in options.columns.items():
        if not (name.isdecimal() and 1 <= int(name) <= head.width):
            raise InputError(
                f"{options.path} has no header, so {column_flag(role)} takes a number "
                f"from 1 to {head.width}, not {name!r}"
            )
    chosen = {role: int(name) - 1 for role, name in options.columns.items()}
    if len(set(chosen.values())) < len(chosen):
        raise InputError(f"{options.path}: one column was named for two purposes")
    wanted = options.wanted
    roles = chosen if options.any_columns else guess_roles(head.columns(start), wanted, chosen)
    if missing := wanted.missing(roles, options.needs_label):
        raise InputError(
            f"{options.path} has {head.width} column(s) and no header, and none is plainly the "
            f"{' or '.join(map(wanted.role_name, missing))}; give its number, from 1, with "
            f"{' and '.join(map(column_flag, missing))}, or set --separator"
        )
    if roles != chosen and head.width > 1:
        guess = ", ".join(
            f"column {at + 1} as the {wanted.role_name(role)}" for role, at in roles.items()
        )
        options.note(f"no header, so read {guess}; see --column ROLE=NUMBER and --format text")
    names = [str(place + 1) for place in range(head.width)]
    return Layout(names, False, head.rows[start][0], roles)

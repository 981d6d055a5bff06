"""Finds a table's separator, header and columns."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from fastnn_client._files.column_kinds import (
    Column,
    describe_columns,
    fits,
    guess_roles,
    is_name,
    is_number,
)
from fastnn_client._files.columns import (
    column_flag,
    find_columns,
    known_names,
    name_key,
)
from fastnn_client._files.lines import Line
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.rows import NO_SEPARATOR, Row, RowReader
from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold

_SEPARATORS = ("\t", ";", "|", ",")  # the rarer in prose, the stronger as evidence
_HEADER_WITHIN = 30  # rows


@dataclass(frozen=True)
class Cut:
    """A file's first lines, cut at one separator."""

    separator: str
    rows: list[Row]  # without the empty ones
    header: int | None  # the place in `rows` of the one with the most known names
    known: int  # how many those are
    width: int
    regular: float  # the share of rows that have that width

    @property
    def columns(self) -> list[Column]:
        start = 0 if self.header is None else self.header + 1
        return describe_columns([cells for _, cells in self.rows[start:]], self.width)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str] | None
    first_line: int  # of the data
    columns: list[Column]
    roles: dict[str, int]


def best_cut(sample: list[Line], options: ReadOptions) -> Cut:
    """Cut at the separator that shows a header, or else at the one that gives regular rows."""
    separator = options.separator
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?', sample[0][1], re.IGNORECASE)):
        separator, sample = separator or declared[1], sample[1:]
    if separator:
        return _cut(sample, separator, options)
    cuts = [_cut(sample, separator, options) for separator in _SEPARATORS]
    wide = [cut for cut in cuts if cut.width > 1]
    named = max(wide, key=lambda cut: (cut.known, cut.regular), default=None)
    single = _cut(sample, NO_SEPARATOR, options)
    if named and named.known >= max(single.known, 1):
        return named
    regular = [cut for cut in wide if cut.regular >= 0.9 or (cut.separator == "\t")]
    if single.known and (single.header == 0 or not regular):
        return single
    return regular[0] if regular else max(wide, key=lambda cut: cut.regular, default=single)


def _cut(sample: list[Line], separator: str, options: ReadOptions) -> Cut:
    rows = [row for row in RowReader(separator).rows(sample) if any(row[1])]
    known = known_names(options.wanted, options.columns) if options.header is not False else set()
    counts = [
        len(known.intersection(name_key(cell) for cell in cells[:1000] if len(cell) < 200))
        for _, cells in rows[:_HEADER_WITHIN]
    ]
    widths = [_filled_width(cells) for _, cells in rows]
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
    return Cut(separator, rows, header, most, width, widths.count(width) / max(len(widths), 1))


def _filled_width(cells: list[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)


def find_layout(cut: Cut, options: ReadOptions) -> Layout:
    header = cut.header if cut.header is not None else _unnamed_header(cut, options)
    if header is None:
        return _headerless_layout(cut, options)
    number, names = cut.rows[header]
    names = names[: _filled_width(names)]
    columns = describe_columns([cells for _, cells in cut.rows[header + 1 :]], len(names))
    _check_title(cut.rows[:header], number, columns, options)
    advice = "" if cut.known else "; if that is a row of data, pass --no-header-row"
    where = f"{options.path}:{number}"
    roles = find_columns(names, options.wanted, options.columns, options.labels, where, advice)
    return Layout(cut.separator, names, number + 1, columns, roles)


def _unnamed_header(cut: Cut, options: ReadOptions) -> int | None:
    """The place of a header in which no name is known, if the first whole row seems one."""
    if options.header is False:
        return None
    place = _first_whole_row(cut)
    number, cells = cut.rows[place]
    if options.header or any(not name.isdecimal() for name in options.columns.values()):
        return place
    cells = cells[: cut.width]
    below = describe_columns([row for _, row in cut.rows[place + 1 :]], cut.width)
    if not any(cells) or not all(is_name(cell) for cell in cells if cell):
        return None
    pairs = list(zip(below, cells, strict=False))
    if any(column.numeric and cell and not is_number(cell) for column, cell in pairs):
        return place
    if any(column.categorical and fold(cell) in column.counts for column, cell in pairs):
        return None
    if options.columns or cut.width == 1:
        raise InputError(
            f"{options.path}:{number}: {', '.join(cells)!r} may be a header or data; "
            "pass --header-row or --no-header-row"
        )
    return place


def _first_whole_row(cut: Cut) -> int:
    whole = (at for at, (_, cells) in enumerate(cut.rows) if _filled_width(cells) >= cut.width)
    return next(whole, 0)


def _check_title(
    above: list[Row], header_line: int, columns: list[Column], options: ReadOptions
) -> None:
    """Rows above the header are passed over, so none of them may look like data."""
    typed = any(column.numeric or column.categorical for column in columns)
    if above and not typed and above[-1][0] < header_line - 1:
        return  # an empty line sets them apart
    for number, cells in above:
        if fits(columns, cells[: _filled_width(cells)]):
            raise InputError(
                f"{options.path}:{number}: this looks like data, but line {header_line} looks like "
                f"the header; pass --skip-lines {header_line - 1} or --no-header-row"
            )


def _headerless_layout(cut: Cut, options: ReadOptions) -> Layout:
    first_line, whole = cut.rows[0][0], _first_whole_row(cut)
    # Short rows are a title if an empty one sets them apart, and otherwise bad rows.
    if 0 < whole < 10 and cut.rows[whole - 1][0] < cut.rows[whole][0] - 1:
        first_line, cut = cut.rows[whole][0], replace(cut, rows=cut.rows[whole:])
        options.note(f"{options.path}: took the lines above line {first_line} for a title")
    columns = cut.columns
    for role, name in options.columns.items():
        if not (name.isdecimal() and 1 <= int(name) <= cut.width):
            raise InputError(
                f"{options.path} has no header, so {column_flag(role)} takes a number "
                f"from 1 to {cut.width}, not {name!r}"
            )
    chosen = {role: int(name) - 1 for role, name in options.columns.items()}
    if len(set(chosen.values())) < len(chosen):
        raise InputError(f"{options.path}: one column was named for two purposes")
    roles = guess_roles(columns, options.wanted, chosen)
    if missing := [
        role for role in options.wanted.required(bool(options.labels)) if role not in roles
    ]:
        raise InputError(
            f"{options.path} has {cut.width} column(s) and no header, and none is plainly the "
            f"{' or '.join(missing)}; give its number, from 1, with "
            f"{' and '.join(map(column_flag, missing))}, or set --separator"
        )
    if options.labels is False:
        roles.pop("label", None)
    return Layout(cut.separator, None, first_line, columns, roles)

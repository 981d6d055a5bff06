"""CSV and its kin, Excel workbooks, and any other grid of cells."""

from collections.abc import Iterable, Iterator
from zipfile import ZipFile

from fastnn_client._errors import require_extra
from fastnn_client._files.lines import Row, look_ahead, read_lines
from fastnn_client._files.options import ReadOptions, column_flag
from fastnn_client._files.records import Example, ExampleBuilder
from fastnn_client._files.table_layout import Head, Layout, best_split, find_layout
from fastnn_client._protocol import limits

_SHEET_ROWS = 2**20  # Excel's own limit


class _ErrorCell(str):
    """What a spreadsheet shows for a formula that failed, such as #N/A."""


def read_table(options: ReadOptions) -> Iterator[Example]:
    reader, head = best_split(options)
    if head.rows:
        layout = find_layout(head, options)
        build = ExampleBuilder(layout.roles, options, options.cell_reader(typed=False))
        lines = (line for line in read_lines(options) if line[0] >= layout.first_line)
        rows = reader.rows(lines, layout.width, len(layout.roles.names), build.exact)
        for number, cells in _data_rows(rows, layout, options, reader.separator):
            yield build(cells, f"{options.path}:{number}")


def read_grid(rows: Iterable[Row], options: ReadOptions) -> Iterator[Example]:
    """Read rows that are cut already, such as a spreadsheet's. They may lack empty last cells."""
    first, rows = look_ahead(rows)
    widest = max((len(cells) for _, cells in first), default=0)
    head = Head([(number, _padded(cells, widest)) for number, cells in first], options)
    if not head.rows:
        next((row for row in rows if any(row[1])), None)  # raises what looking ahead met
        return
    layout = find_layout(head, options)
    build = ExampleBuilder(layout.roles, options, options.cell_reader(typed=False))
    data = ((n, _padded(cells, layout.width)) for n, cells in rows if n >= layout.first_line)
    for number, cells in _data_rows(data, layout, options, None):
        if failed := [cells[at] for at in build.used if isinstance(cells[at], _ErrorCell)]:
            raise options.error(f"a cell holds Excel's error {failed[0]}; mend it there", number)
        yield build(cells, f"{options.path}:{number}")


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _data_rows(
    rows: Iterable[Row], layout: Layout, options: ReadOptions, separator: str | None
) -> Iterator[Row]:
    """The rows that are examples, each with a cell for every column."""
    names, width, gap, expected = layout.roles.names, layout.width, 0, layout.first_line
    for number, cells in rows:
        if width == 1 and not separator:  # a sheet leaves out the row of a lone empty cell
            gap, expected = gap or expected * (number > expected), number + 1
        if (first := cells[0].strip()) == names[0] or not first:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                gap = gap or number * (len(cells) > 1 or width == 1)  # else only an empty line
                continue
            if layout.has_header and stripped[:width] == names[:width]:
                options.note("skipped a repeat of the header, as in files that were joined", number)
                continue
        if gap:
            options.note("skipped the rows whose cells are all empty", gap)
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            _check_uneven(number, cells, layout, options, separator)
        yield number, cells if len(cells) >= len(names) else _padded(cells, len(names))


def _check_uneven(
    number: int, cells: list[str], layout: Layout, options: ReadOptions, separator: str | None
) -> None:
    """Refuse a row that lacks cells or has more, unless those lie in unnamed last columns."""
    width, roles = layout.width, {at: role for role, at in layout.roles.places.items()}
    problem = f"the row has {len(cells)} cell(s) where the table has {width}"
    if width < len(cells) == len(layout.roles.names) or (layout.has_header and not separator):
        last = roles.get(width - 1, "")
        may_go_on = last in options.wanted.inputs.keys() - options.columns and width not in roles
        if options.any_columns or not (may_go_on and cells[width].strip()):
            if not options.wanted.whole_row and max(roles, default=0) < width:
                options.note("left out the cells of the columns that have no name", number)
            return
        problem = f"the {last} may go on in the next column, which has no name"
        problem += f"; to leave that out, name the {last}'s column with {column_flag(last)}"
    if separator and len(cells) > width:
        problem += f"; a cell that holds {separator!r} needs double quotes around it"
    if not layout.has_header and number == layout.first_line:
        problem += "; pass over a title with --skip-lines N"
    if separator and not layout.has_header:
        problem += "; read whole lines with --format text, or set --separator"
    raise options.error(problem, number)


def read_workbook(options: ReadOptions) -> Iterator[Example]:
    require_extra("excel", "Reading an Excel workbook", "openpyxl")
    return read_grid(_sheet_rows(options), options)


def _sheet_rows(options: ReadOptions) -> Iterator[Row]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    with options.open("is no sound .xlsx workbook (unpack it, or save it as CSV)") as stream:
        with ZipFile(stream) as archive:  # openpyxl sets no limits
            options.measure(map(archive.open, archive.infolist()), b"<")
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if options.sheet not in (None, *book.sheetnames):
            raise options.error(f"it has no sheet {options.sheet!r}, only {names}")
        if options.sheet is None and len(names) > 1:
            options.note(f"read the first of the sheets {names}; --sheet names another")
        sheet = book[options.sheet or names[0]]
        sheet.reset_dimensions()  # some programs state too few rows
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > _SHEET_ROWS:
                raise options.error(f"it is past Excel's limit of {_SHEET_ROWS:,} rows")
            if row and number > options.skip_lines:
                texts = ["" if cell.value is None else str(cell.value) for cell in row]
                if sum(map(len, texts)) > limits.LINE_BYTES:  # many cells can share one text
                    problem = f"the row is longer than the limit of {limits.LINE_BYTES:,} bytes"
                    raise options.error(problem, number)
                kinds = (_ErrorCell if cell.data_type == "e" else unescape for cell in row)
                yield number, [kind(text) for kind, text in zip(kinds, texts, strict=True)]

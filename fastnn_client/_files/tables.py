"""CSV, TSV and their kin, and any other grid of cells."""

from collections.abc import Iterable, Iterator
from itertools import chain

from fastnn_client._files.lines import Row, read_lines, sample
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, example_builder
from fastnn_client._files.table_layout import Head, Layout, best_split, find_layout


def read_table(options: ReadOptions) -> Iterator[Example]:
    reader, head = best_split(options)
    if head.rows:
        layout = find_layout(head, options)
        lines = (line for line in read_lines(options) if line[0] >= layout.first_line)
        rows = reader.rows(lines, len(layout.names))
        yield from _examples(rows, layout, options, reader.separator)


def read_grid(rows: Iterator[Row], options: ReadOptions) -> Iterator[Example]:
    """Read rows that are cut already, such as a spreadsheet's. They may lack empty last cells."""
    first = sample(rows)
    if (head := Head(first, options)).rows:
        layout = find_layout(head, options)
        data = (row for row in chain(first, rows) if row[0] >= layout.first_line)
        whole = ((n, cells + [""] * (len(layout.names) - len(cells))) for n, cells in data)
        yield from _examples(whole, layout, options, None)


def _examples(
    rows: Iterable[Row], layout: Layout, options: ReadOptions, separator: str | None
) -> Iterator[Example]:
    names, width, path = layout.names, len(layout.names), str(options.path)
    build = example_builder(names, layout.roles, options, options.cell_reader(typed=False))
    for number, cells in rows:
        if (first := cells[0].strip()) == names[0] or not first:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                if len(cells) > 1:
                    options.note("skipped the rows whose cells are all empty", number)
                continue
            if layout.has_header and stripped[:width] == names:
                options.note("skipped a repeat of the header, as in files that were joined", number)
                continue
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            problem = f"the row has {len(cells)} cell(s) where the table has {width}"
            if separator and len(cells) > width:
                problem += f"; a cell that holds {separator!r} needs double quotes around it"
            if not layout.has_header and number == layout.first_line:
                problem += "; pass over a title with --skip-lines N"
            if separator and not layout.has_header:
                problem += "; read whole lines with --format text, or set --separator"
            raise options.error(problem, number)
        yield build(cells, f"{path}:{number}")

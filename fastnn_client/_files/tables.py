"""CSV, TSV and their kin."""

from collections.abc import Iterator
from functools import partial

from fastnn_client._files.column_kinds import is_number
from fastnn_client._files.lines import read_lines, sample_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, build_example
from fastnn_client._files.rows import RowReader
from fastnn_client._files.table_layout import Layout, best_cut, find_layout
from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold


def read_table(options: ReadOptions) -> Iterator[Example]:
    cut = best_cut(sample_lines(options), options)
    if not cut.rows:
        return
    layout = find_layout(cut, options)
    width = len(layout.columns)
    lines = (line for line in read_lines(options) if line[0] >= layout.first_line)
    for number, cells in RowReader(layout.separator, partial(_is_row, layout)).rows(lines, width):
        # The header comes again where files were joined.
        if not any(cells) or cells[:width] == layout.names:
            continue
        source = f"{options.path}:{number}"
        if len(cells) < width or any(cells[width:]):
            raise InputError(f"{source}: {_misfit(cells, number, layout)}")
        values = {role: cells[place] for role, place in layout.roles.items()}
        yield build_example(values, source, options, typed=False)


def _is_row(layout: Layout, cells: list[str]) -> bool:
    if layout.separator == "\t":  # prose has commas, but hardly ever a tab
        return len(cells) == len(layout.columns)
    if len(cells) != len(layout.columns):
        return False
    signs = [
        is_number(cells[place]) if column.numeric else fold(cells[place]) in column.counts
        for place, column in enumerate(layout.columns)
        if column.numeric
        or place == layout.roles.get("label")
        or (column.categorical and place not in layout.roles.values())
    ]
    return bool(signs) and all(signs)


def _misfit(cells: list[str], number: int, layout: Layout) -> str:
    problem = f"the row has {len(cells)} cell(s) where the table has {len(layout.columns)}"
    if len(cells) > len(layout.columns):
        problem += f"; a cell that holds {layout.separator!r} needs double quotes around it"
    if layout.names is None:
        if number == layout.first_line:
            problem += "; pass over a title with --skip-lines N"
        problem += "; read whole lines with --format text, or set --separator"
    return problem

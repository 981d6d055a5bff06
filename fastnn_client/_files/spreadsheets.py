"""Excel workbooks and pandas DataFrames."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fastnn_client._errors import require_extra
from fastnn_client._files.lines import Row
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, read_rows
from fastnn_client._files.tables import read_grid


def read_workbook(options: ReadOptions) -> Iterator[Example]:
    require_extra("excel", "Reading an Excel workbook", "openpyxl")
    return read_grid(_sheet_rows(options), options)


def _sheet_rows(options: ReadOptions) -> Iterator[Row]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    with options.open("is no sound .xlsx workbook (unpack it, or save it as CSV)") as stream:
        with warnings.catch_warnings():  # of styles and extensions, which hold no data
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if options.sheet not in (None, *book.sheetnames):
            raise options.error(f"it has no sheet {options.sheet!r}, only {names}")
        if options.sheet is None and len(names) > 1:
            options.note(f"read the first of the sheets {names}; --sheet names another")
        sheet = book[options.sheet or names[0]]
        sheet.reset_dimensions()  # some programs state too few rows
        for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            if row and number > options.skip_lines:
                yield number, ["" if cell is None else unescape(str(cell)) for cell in row]


def read_frame(options: ReadOptions) -> Iterator[Example]:
    frame = options.frame
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    names, options.stated_rows = [str(name) for name in frame.columns], len(frame)
    if len(set(names)) < len(names):
        raise options.error(f"it has several columns of one name: {names}")
    parts = (frame.iloc[start : start + 4096] for start in range(0, len(frame), 4096))
    cells = (part.astype(object).where(part.notna(), None).to_numpy() for part in parts)
    rows = chain.from_iterable(cells)
    return read_rows((dict(zip(names, map(_plain, row), strict=True)) for row in rows), options)


def _plain(cell: Any) -> Any:
    """A cell without numpy's types, as `pandas.read_parquet` gives arrays for lists."""
    if isinstance(cell, dict):
        return {key: _plain(value) for key, value in cell.items()}
    if getattr(cell, "dtype", None) == "O":
        return [_plain(item) for item in cell]
    return cell.tolist() if hasattr(cell, "tolist") else cell

"""What a table's columns hold, judged from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence

from fastnn_client._values.folding import fold
from fastnn_client.processors._shared.file_columns import FileColumns

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_NAME = re.compile(r"[\w\-/#():]{1,30}( [\w\-/#()]{1,30}){0,2}")


def is_number(cell: str) -> bool:
    return len(cell) < 40 and _NUMBER.fullmatch(cell) is not None


def is_name(cell: str) -> bool:
    """Whether the cell could be a column's name or a label, rather than a sentence."""
    return _NAME.fullmatch(cell) is not None and not is_number(cell)


class Column:
    """The filled cells of one column."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.cells = cells = [fold(cell[-200:]) for cell in cells if cell]
        self.counts, half = Counter(cells), len(cells) / 2
        self.numeric = sum(map(is_number, cells)) > half
        self.categorical = sum(map(is_name, cells)) > half and len(self.counts) <= 1.5 * half
        words = sum(" " in cell or not is_name(cell) for cell in cells) > half
        self.prose = words and not (self.numeric or self.categorical)

    def holds_input(self, suffixes: frozenset[str]) -> bool:
        files = sum(cell.endswith(tuple(suffixes)) for cell in self.cells)
        return files > len(self.cells) / 2 if suffixes else self.prose

    def could_hold(self, cell: str) -> bool:
        if self.numeric:
            return is_number(cell)
        return fold(cell) in self.counts if self.categorical else bool(cell)


def describe_columns(rows: Sequence[list[str]], width: int) -> list[Column]:
    rows = [row for row in rows if len(row) <= width]
    rows = [row for row in rows if len(row) == width] or rows
    return [Column([row[at] for row in rows if at < len(row)]) for at in range(width)]


def guess_roles(
    columns: Sequence[Column], wanted: FileColumns, chosen: dict[str, int]
) -> dict[str, int]:
    """Fill the roles of a table without a header, as far as its content leaves no doubt."""
    found = dict(chosen)
    free = [at for at, column in enumerate(columns) if column.cells and at not in chosen.values()]
    if len(wanted.missing((), labelled=False)) > 1:
        return found
    if not found.keys() & {wanted.main, *wanted.instead}:
        roles = [
            role for role in (wanted.main, "text_pair") if role in wanted.inputs.keys() - found
        ]
        inputs = [at for at in free if len(free) == 1 or columns[at].holds_input(wanted.suffixes)]
        inputs = inputs or [
            at for at in free if not (columns[at].numeric or columns[at].categorical)
        ]
        if not 0 < len(inputs) <= len(roles):
            return found
        found |= dict(zip(roles, inputs, strict=False))
        free = [at for at in free if at not in inputs]
    unique = len(columns[0].counts) == len(columns[0].cells)
    if len(free) == 2 and free[0] == 0 and unique and "id" not in found:
        found["id"] = free.pop(0)
    if len(free) == 1 and wanted.label and "label" not in found:
        found["label"] = free[0]
    return found

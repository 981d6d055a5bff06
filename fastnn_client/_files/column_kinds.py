"""What a table's columns hold, judged from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from fastnn_client._values.folding import fold
from fastnn_client._values.image_suffixes import IMAGE_SUFFIXES
from fastnn_client.processors._shared.file_columns import FileColumns

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_NAME = re.compile(r"[\w\-/#():]{1,30}( [\w\-/#()]{1,30}){0,2}")


def is_number(cell: str) -> bool:
    return len(cell) < 40 and _NUMBER.fullmatch(cell.strip()) is not None


def is_name(cell: str) -> bool:
    """Whether the cell could be a column's name or a label, rather than a sentence."""
    return _NAME.fullmatch(cell) is not None and not is_number(cell)


@dataclass(frozen=True)
class Column:
    """The filled cells of one column."""

    counts: Counter[str]
    numeric: bool
    categorical: bool
    prose: bool
    images: bool

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Column":
        cells = [fold(cell[:200]) for cell in cells if cell]
        counts, half = Counter(cells), len(cells) / 2
        numeric = sum(map(is_number, cells)) > half
        images = sum(PurePath(cell).suffix in IMAGE_SUFFIXES for cell in cells) > half
        names = sum(map(is_name, cells)) > half
        categorical = names and len(counts) <= 0.75 * len(cells)
        words = sum(" " in cell or not is_name(cell) for cell in cells) > half
        prose = words and not (numeric or categorical or images)
        return cls(counts, numeric, categorical, prose, images)

    @property
    def unique(self) -> bool:
        return all(count == 1 for count in self.counts.values())

    def could_hold(self, cell: str) -> bool:
        if self.numeric:
            return is_number(cell)
        return fold(cell) in self.counts if self.categorical else bool(cell.strip())


def describe_columns(rows: Sequence[list[str]], width: int) -> list[Column]:
    whole = [row for row in rows if len(row) >= width and not any(row[width:])]
    return [Column.of([row[place] for row in whole]) for place in range(width)]


def fits(columns: Sequence[Column], cells: Sequence[str]) -> bool:
    """Whether `cells` are like the rows from which `columns` were described."""
    return len(cells) == len(columns) and all(map(Column.could_hold, columns, cells))


def guess_roles(
    columns: Sequence[Column], takes: FileColumns, taken: dict[str, int]
) -> dict[str, int]:
    """Fill the roles of a table without a header, as far as its content leaves no doubt."""
    found = dict(taken)
    free = [place for place, column in enumerate(columns) if column.counts]
    free = [place for place in free if place not in taken.values()]
    wanted = list(takes.inputs)
    if len(takes.required(labelled=False)) > 1:
        return found
    if wanted[0] not in found:
        wanted = [role for role in wanted if role not in found]
        inputs = [
            at for at in free if (columns[at].images if takes.suffixes else columns[at].prose)
        ]
        if not inputs:
            inputs = [at for at in free if not (columns[at].numeric or columns[at].categorical)]
        if len(free) == 1:
            inputs = free
        if not 0 < len(inputs) <= len(wanted):
            return found
        found |= dict(zip(wanted, inputs, strict=False))
        free = [place for place in free if place not in inputs]
    if len(free) == 2 and free[0] == 0 and columns[0].unique and "id" not in found:
        found["id"] = free.pop(0)
    if len(free) == 1 and "label" not in found:
        found["label"] = free[0]
    return found

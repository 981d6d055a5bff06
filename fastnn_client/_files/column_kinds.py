"""What a table's columns hold, judged from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence

from fastnn_client._files.columns import Roles, chosen_columns, require_roles
from fastnn_client._files.options import ReadOptions
from fastnn_client.processors.cells import fold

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
        self.typed = self.numeric or self.categorical

    def holds_input(self, suffixes: frozenset[str]) -> bool:
        """Whether it names files with these endings or, given none, holds prose."""
        files = sum(cell.endswith(tuple(suffixes)) for cell in self.cells)
        words = 0 if self.typed else sum(" " in cell or not is_name(cell) for cell in self.cells)
        return (files if suffixes else words) > len(self.cells) / 2

    def could_hold(self, cell: str) -> bool:
        if self.numeric:
            return is_number(cell)
        return fold(cell) in self.counts if self.categorical else bool(cell)


def guess_roles(columns: Sequence[Column], options: ReadOptions) -> Roles:
    """Fill the roles of a table without a header, as far as its content leaves no doubt."""
    wanted, names = options.wanted, [str(at + 1) for at in range(len(columns))]
    found = dict(chosen := chosen_columns(names, options))
    free = [at for at, column in enumerate(columns) if column.cells and at not in chosen.values()]
    if options.any_columns or len(wanted.missing((), labelled=False)) > 1:
        return require_roles(found, names, options)
    if not found.keys() & {wanted.main, *wanted.instead}:
        roles = [own for own in (wanted.main, "text_pair") if own in wanted.inputs.keys() - found]
        inputs = [at for at in free if len(free) == 1 or columns[at].holds_input(wanted.suffixes)]
        inputs = inputs or [at for at in free if not columns[at].typed]
        if not 0 < len(inputs) <= len(roles):
            return require_roles(found, names, options)
        found |= dict(zip(roles, inputs, strict=False))
        free = [at for at in free if at not in inputs]
    unique = len(columns[0].counts) == len(columns[0].cells)
    if len(free) == 2 and free[0] == 0 and unique and "id" not in found:
        found["id"] = free.pop(0)
    if len(free) == 1 and wanted.label and "label" not in found:
        found["label"] = free[0]
    if require_roles(found, names, options) != chosen and len(columns) > 1:
        guess = ", ".join(f"{wanted.role_name(role)}={at + 1}" for role, at in found.items())
        options.note(f"no header, so took the columns {guess}; see --column and --format text")
    return found

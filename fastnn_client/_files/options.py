"""What a caller has said about a file, checked once."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fastnn_client._files.byte_sources import COMPRESSED_SUFFIXES, STDIN, open_bytes, save_stdin
from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold
from fastnn_client.processors._shared.file_columns import CellReader, FileColumns
from fastnn_client.processors._table import TASKS, processor_class

ROLES_WITH_FLAGS = ("text", "text_pair", "question", "context", "image", "label", "id")

# For a task that states no columns, these names only help to find a table's header.
_ANY_COLUMNS = FileColumns(
    inputs={"text": "text"}, label="label", optional=("text",), whole_row=True, keep_spaces=True
)


@dataclass(kw_only=True, eq=False)
class ReadOptions:
    """The arguments of `read_examples`, which describes them."""

    path: Path
    task: str
    labels: bool | None
    columns: Mapping[str, Any]
    label_map: Mapping[str, str]
    separator: str | None
    header: bool | None
    skip_lines: int
    encoding: str | None
    image_folder: Path | None
    keep: Sequence[str]
    quotes: bool | None
    sheet: str | None
    frame: Any = None  # a DataFrame, given in place of a file
    stated_rows: int = 0  # set by a reader whose format says how many there are

    def __post_init__(self) -> None:
        self._notes: set[str] = set()
        self.processor = processor_class(self.task)
        self.any_columns = self.processor.file_columns is None
        self.wanted = wanted = self.processor.file_columns or _ANY_COLUMNS
        optional = self.any_columns or "label" in wanted.optional
        self.needs_label = bool(self.labels and wanted.label) and not optional
        alias = {wanted.label_role: "label"}
        self.columns = {alias.get(role, role): str(name) for role, name in self.columns.items()}
        for role in self.columns:
            if role not in wanted.roles and not self.any_columns:
                raise self.error(
                    f"{self.task} reads no {role!r} column ({column_flag(role)}); "
                    f"its columns are {', '.join(map(wanted.role_name, wanted.roles))}"
                )
        if self.separator is not None:
            self.separator = "\t" if self.separator in ("tab", "\\t") else self.separator
            if len(self.separator) != 1 or self.separator in '"\r\n\0':
                raise InputError(f"the separator is one character or 'tab', not {self.separator!r}")
        if self.skip_lines < 0:
            raise InputError("the number of lines to skip cannot be negative")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"unknown encoding {self.encoding!r}") from None
        self.label_map = {fold(str(name)): to for name, to in self.label_map.items()}
        self.file = save_stdin(self) if self.path == STDIN else self.path
        self.path = Path("stdin") if self.path == STDIN else self.path
        packed = self.path.suffix.lower() in COMPRESSED_SUFFIXES
        self.suffix = Path(self.path.stem if packed else self.path).suffix.lower()

    def open(self) -> AbstractContextManager[BinaryIO]:
        return open_bytes(self.file, self.path)

    def cell_reader(self, typed: bool = True, *others: Path) -> CellReader:
        folders = [self.image_folder] if self.image_folder else [self.path.parent, *others]
        return CellReader(self.label_map, folders, typed)

    def require_layout(self, layout: str, problem: str) -> None:
        """Refuse a special layout that holds another task's examples."""
        if layout not in self.wanted.layouts and not self.any_columns:
            declared = {task: processor_class(task).file_columns for task in TASKS}
            suited = [task for task, its in declared.items() if its and layout in its.layouts]
            raise self.error(f"it {problem} for {' or '.join(suited)}, not for {self.task}")

    def error(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self.path}{f':{line}' if line else ''}: {problem}")

    def note(self, message: str, line: int | None = None) -> None:
        """Warn of a guess, the first time that it is made."""
        if message not in self._notes:
            self._notes.add(message)
            logging.getLogger(__name__).warning("%s", str(self.error(message, line)))

    def refuse_columns(self, kind: str) -> None:
        """Raise if columns were named for a format that has none, rather than ignore them."""
        if self.columns:
            flags = " and ".join(map(column_flag, self.columns))
            raise self.error(f"{flags} cannot apply to {kind}; for a table, pass --format csv")


def column_flag(role: str) -> str:
    own_flag = role in ROLES_WITH_FLAGS
    return f"--{role.replace('_', '-')}-column" if own_flag else f"--column {role}=NAME"


@contextmanager
def errors_at(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None

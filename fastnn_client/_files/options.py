"""What a caller has said about a file, checked once."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fastnn_client._errors import InputError
from fastnn_client._files.byte_sources import STDIN, existing_path, save_stdin, unpacked
from fastnn_client.processors._table import TASKS, processor_class
from fastnn_client.processors.cells import fold
from fastnn_client.processors.file_columns import CellReader, FileColumns

ROLES_WITH_FLAGS = ("text", "text_pair", "question", "context", "image", "label", "id")

# For a task that states no columns, these names only help to find a table's header.
_ANY_COLUMNS = FileColumns(
    inputs={"text": "text"}, label="label", optional=("text",), whole_row=True, keep_spaces=True
)


@dataclass(kw_only=True, eq=False)
class ReadOptions:
    """The arguments of `read_examples`, which describes them, in their normal form."""

    path: Path
    task: str
    labels: bool | None
    format: str | None
    columns: Mapping[str, str]
    label_map: Mapping[str, str]
    separator: str | None
    header_row: bool | None
    skip_lines: int
    encoding: str | None
    image_folder: Path | None
    keep: Sequence[str]
    quotes: bool | None
    sheet: str | None
    stated_rows: int = 0  # set by a reader whose format says how many there are

    def __post_init__(self) -> None:
        self._notes: set[str] = set()
        self.frame: Any = self.path if hasattr(self.path, "iloc") else None
        self.path = existing_path(self.path) if self.frame is None else Path("DataFrame")
        self.image_folder = None if self.image_folder is None else existing_path(self.image_folder)
        self.processor = processor_class(self.task)
        self.any_columns = self.processor.file_columns is None
        self.wanted = wanted = self.processor.file_columns or _ANY_COLUMNS
        optional = self.any_columns or "label" in wanted.optional
        self.needs_label = bool(self.labels and wanted.label) and not optional
        self.label_map = {fold(str(name)): to for name, to in (self.label_map or {}).items()}
        self.keep = [self.keep] if isinstance(self.keep, str) else list(map(str, self.keep))
        alias, given = {wanted.label_role: "label"}, self.columns or {}
        self.columns = {alias.get(role, role): str(name) for role, name in given.items()}
        self.separator = "\t" if self.separator in ("tab", "\\t") else self.separator
        self._check()
        self.file = save_stdin(self) if self.path == STDIN else self.path
        self.path = Path("stdin") if self.path == STDIN else self.path
        packed = self.path.suffix.lower() in (".gz", ".gzip", ".bz2", ".xz")
        self.suffix = Path(self.path.stem if packed else self.path).suffix.lower()

    def _check(self) -> None:
        for role in self.columns:
            if role not in self.wanted.roles and not self.any_columns:
                problem = f"{self.task} reads no {role!r} column ({column_flag(role)})"
                roles = ", ".join(map(self.wanted.role_name, self.wanted.roles))
                raise self.error(f"{problem}; its columns are {roles}")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n\0'):
            raise InputError(f"the separator is one character or 'tab', not {self.separator!r}")
        if self.skip_lines < 0:
            raise InputError("the number of lines to skip cannot be negative")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"unknown encoding {self.encoding!r}") from None

    @contextmanager
    def open(self, problem: str = "cannot be read", file: Path | None = None) -> Iterator[BinaryIO]:
        """Open the file, unpacked. What a library raises while it reads is a fault of the file."""
        try:
            with (file or self.file).open("rb") as raw, unpacked(raw) as stream:
                yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:  # openpyxl, for one, passes on any error of zip or XML parsing
            raise InputError(f"{self.path} {problem}: {error}") from None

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

"""What a caller has said about a file, checked once."""

import codecs
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fastnn_client._files.columns import column_flag
from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold
from fastnn_client.processors._shared.file_columns import CellReader
from fastnn_client.processors._table import TASKS, processor_class

FORMATS = ("json", "csv", "conll", "text", "parquet", "images")

_FORMAT_SYNONYMS = {"jsonl": "json", "squad": "json", "coco": "json", "tsv": "csv", "txt": "text"}
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t"}


@dataclass(kw_only=True)
class ReadOptions:
    """The arguments of `read_examples`, which describes them."""

    path: Path
    task: str
    labels: bool | None = None
    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    label_map: Mapping[str, str] = field(default_factory=dict)
    separator: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    image_folder: Path | None = None
    _notes: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.processor = processor_class(self.task)
        if self.processor.file_columns is None:
            raise InputError(f"{self.task} states no file_columns")
        self.wanted = self.processor.file_columns
        if self.format is not None:
            self.format = _FORMAT_SYNONYMS.get(self.format.lower(), self.format.lower())
            if self.format not in FORMATS:
                raise InputError(
                    f"unknown format {self.format!r}; the formats are {', '.join(FORMATS)}"
                )
        roles = self.wanted.roles
        for role in self.columns:
            if role not in roles:
                raise InputError(
                    f"{self.task} reads no {role!r} column ({column_flag(role)}); "
                    f"its columns are {', '.join(roles)}"
                )
        if self.separator is not None:
            self.separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(self.separator) != 1 or self.separator in '"\r\n':
                raise InputError(f"the separator is one character or 'tab', not {self.separator!r}")
        if self.skip_lines < 0:
            raise InputError("the number of lines to skip cannot be negative")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, ValueError):
                raise InputError(f"unknown encoding {self.encoding!r}") from None
            self.encoding = codecs.lookup(self.encoding).name
        self.label_map = {fold(name): to for name, to in self.label_map.items()}

    def cell_reader(self, typed: bool = True, *others: Path) -> CellReader:
        folders = [self.image_folder] if self.image_folder else [self.path.parent, *others]
        return CellReader(self.label_map, folders, typed)

    def require_layout(self, layout: str, problem: str) -> None:
        """Refuse a special layout that holds another task's examples."""
        if layout not in self.wanted.layouts:
            declared = {task: processor_class(task).file_columns for task in TASKS}
            suited = [task for task, its in declared.items() if its and layout in its.layouts]
            raise InputError(
                f"{self.path} {problem} for {' or '.join(suited)}, but the task is {self.task}"
            )

    def note(self, message: str) -> None:
        """Log what was passed over, once however often the file is read."""
        if message not in self._notes:
            self._notes.add(message)
            logging.getLogger(__name__).warning(message)

    def refuse_columns(self, kind: str) -> None:
        """Raise if columns were named for a format that has none, rather than ignore them."""
        if self.columns:
            flags = " and ".join(map(column_flag, self.columns))
            raise InputError(
                f"{self.path} was read as {kind}, where {flags} cannot apply; "
                "if it is a table, pass --format csv"
            )

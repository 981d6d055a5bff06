"""A file, and what the caller has said about it."""

import bz2
import gzip
import logging
import lzma
import os
import shutil
import sys
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from difflib import get_close_matches
from math import inf
from pathlib import Path
from typing import IO, Any, BinaryIO

from fastnn_client._errors import InputError
from fastnn_client._protocol import limits
from fastnn_client.processors._table import TASKS, processor_class
from fastnn_client.processors.cells import fold
from fastnn_client.processors.file_columns import CellReader, FileColumns

STDIN = Path("-")
ROLES_WITH_FLAGS = ("text", "text_pair", "question", "context", "image", "label", "id")
MOST_ITEMS = 2**22  # cells, values or tags that any packed file may have in memory at once

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open}
_OPENERS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}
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
    columns: Mapping[str, Any]
    label_map: Mapping[str, str]
    separator: str | None
    header_row: bool | None
    skip_lines: int
    encoding: str | None
    media_folder: Path | None
    image_folder: Path | None
    keep: Sequence[str]
    quotes: bool | None
    sheet: str | None
    stated_rows: int = 0  # set by a reader whose format says how many there are

    def __post_init__(self) -> None:
        self._notes: set[str] = set()
        self.frame: Any = self.path if hasattr(self.path, "iloc") else None
        self.path = existing_path(self.path) if self.frame is None else Path("DataFrame")
        folder = self.media_folder or self.image_folder
        self.media_folder = existing_path(folder) if folder else None
        self.processor = processor_class(self.task)
        self.any_columns = self.processor.file_columns is None
        self.wanted = wanted = self.processor.file_columns or _ANY_COLUMNS
        optional = self.any_columns or "label" in wanted.optional
        self.needs_label = bool(self.labels and wanted.label) and not optional
        self.label_map = {fold(str(name)): to for name, to in (self.label_map or {}).items()}
        self.keep = [self.keep] if isinstance(self.keep, str) else list(map(str, self.keep))
        self._name_columns(self.columns or {})
        self.separator = "\t" if self.separator in ("tab", "\\t") else self.separator
        self._check()
        self.input_path = None if self.frame is not None or self.path == STDIN else self.path
        self.file = self._save_stdin() if self.path == STDIN else self.path
        self.path = Path("stdin") if self.path == STDIN else self.path
        packed = self.path.suffix.lower() in (".gz", ".gzip", ".bz2", ".xz")
        self.suffix = Path(self.path.stem if packed else self.path).suffix.lower()

    def _name_columns(self, given: Mapping[str, Any]) -> None:
        wanted = self.wanted
        main = wanted.main if "text" in wanted.inputs[wanted.main].split() else "text"
        alias = {"text": "text" if "text" in wanted.roles else main, wanted.label_role: "label"}
        given = {alias.get(role, role): name for role, name in given.items()}
        self.columns = {role: str(name) for role, name in given.items()}
        self.label_columns: list[str] = []  # each holds 0 or 1 for the label of its name
        if isinstance(label := given.get("label"), list | tuple):
            if not (wanted.has_classes and label):
                raise self.error(f"{self.task} cannot take its label from the columns {label}")
            self.label_columns = list(map(str, label))
            self.columns = {**self.columns, "label": ",".join(self.label_columns)}
        elif wanted.has_classes and "," in str(label):
            self.label_columns = [name.strip() for name in str(label).split(",")]

    def _save_stdin(self) -> Path:
        """A copy that can be read twice, and lasts as long as these options."""
        with tempfile.NamedTemporaryFile(prefix="fastnn-", delete=False) as copy:
            weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
            shutil.copyfileobj(sys.stdin.buffer, copy)
        return Path(copy.name)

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
            with (file or self.file).open("rb") as raw:
                openers = (_OPENERS[key] for key in _OPENERS if raw.peek(10).startswith(key))
                with next(openers, nullcontext)(raw) as stream:
                    yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:  # openpyxl, for one, passes on any error of zip or XML parsing
            raise InputError(f"{self.path} {problem}: {error}") from None

    def most_unpacked(self, least: int = limits.LINE_BYTES) -> int:
        """How many bytes of the file may be in memory at once. Real data never packs so well."""
        return max(least, 100 * self.file.stat().st_size)

    def check_unpacked(self, size: int, items: int = 0, least: int = limits.LINE_BYTES) -> None:
        """Refuse to load at once what is out of all proportion to the file's size."""
        if size <= least and items <= MOST_ITEMS:
            return
        most, most_items = self.most_unpacked(least), max(MOST_ITEMS, 4 * self.file.stat().st_size)
        if size > most or items > most_items:
            limit = f"{most:,} bytes" if size > most else f"{most_items:,} values"
            problem = f"it unpacks past the limit of {limit} for a file of its size"
            raise self.error(f"{problem}; if you trust it, save it as plain CSV or JSON")

    def measure(self, parts: Iterable[IO[bytes]], marks: bytes, most: float = inf) -> int:
        """Check what a parser will load whole, in which `marks` start values. Gives its size."""
        size, counts = 0, Counter[int]()
        for part in parts:
            while size <= most and (block := part.read(2**20)):
                size += len(block)
                counts.update({mark: block.count(mark) for mark in marks})
                self.check_unpacked(size, max(counts.values()))
        return size

    def cell_reader(self, typed: bool = True, *others: Path) -> CellReader:
        own = [self.path.parent, *others, self.path.parent / "clips"]  # the last as Common Voice
        folders = [self.media_folder] if self.media_folder else own
        return CellReader(self.label_map, folders, typed)

    def require_layout(self, layout: str, problem: str) -> None:
        """Refuse a special layout that holds another task's examples."""
        if layout not in self.wanted.layouts and not self.any_columns:
            declared = {task: processor_class(task).file_columns for task in TASKS}
            suited = [task for task, its in declared.items() if its and layout in its.layouts]
            raise self.error(f"it {problem} for {' or '.join(suited)}, not for {self.task}")

    def error(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self.path}{f':{line}' if line else ''}: {problem}")

    def note(self, message: str, line: int | None = None, source: str = "") -> None:
        """Warn of a guess, the first time that it is made."""
        if message not in self._notes:
            self._notes.add(message)
            said = f"{source}: {message}" if source else str(self.error(message, line))
            logging.getLogger(__name__).warning("%s", said)

    def refuse_columns(self, kind: str) -> None:
        """Raise if columns were named for a format that has none, rather than ignore them."""
        if self.columns:
            flags = " and ".join(map(column_flag, self.columns))
            raise self.error(f"{flags} cannot apply to {kind}; for a table, pass --format csv")


def existing_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given)
    if path != STDIN and not path.exists():
        names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        close = get_close_matches(path.name, names, n=1, cutoff=0.75)
        advice = f"; did you mean {path.with_name(close[0])}?" if close else ""
        raise InputError(f"there is no file or folder {path}{advice}")
    if not (path == STDIN or path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device; save it to a file, or pipe it in as -")
    return path


def column_flag(role: str) -> str:
    own_flag = role in ROLES_WITH_FLAGS
    return f"--{role.replace('_', '-')}-column" if own_flag else f"--column {role}=NAME"


@contextmanager
def errors_at(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None

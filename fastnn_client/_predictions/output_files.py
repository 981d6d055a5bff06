"""Writing predictions in the format that the file's name asks for."""

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastnn_client._errors import FastNNError, InputError, require_extra
from fastnn_client._predictions.line_files import LineFile
from fastnn_client._predictions.prediction_lines import Record, encode_lines
from fastnn_client._predictions.saved import CONTINUES, SavedPredictions
from fastnn_client.processors.base import Attachment

_OTHER_FORMATS = (
    ".arrow .bz2 .csv .feather .h5 .html .npz .pickle .pkl .pt .safetensors .tsv .wav .xlsx .xz "
    ".zip .zst"
)
_NPY_HEADER_BYTES = 128
_ROW_GROUP = 8192


class LinesWriter:
    """JSON Lines. Every format has them, as they are what a run resumes from.

    Args:
        path: The output, or `None` for stdout.
        resume: Whether to keep what the file holds.

    Attributes:
        lines_path: The file of lines.
        saved: What the file held, if the run resumes.
    """

    takes_arrays = False

    def __init__(self, path: Path | None, resume: bool) -> None:
        self.path = path
        self.lines_path = lines = path and self._lines_path(path)
        self.saved: SavedPredictions | None = None
        if resume and lines and lines.is_file():
            self.saved = SavedPredictions(lines, "resume from")
        elif resume and path and path.is_file():
            raise InputError(f"cannot resume {path}: it is finished, or {lines} was deleted")
        self._lines = LineFile(lines, self.saved.size if self.saved else 0)
        self._count = self.saved.count if self.saved else 0
        self._run: Mapping[str, Any] = {}

    def begin(self, run: Mapping[str, Any]) -> None:
        """Say which run this is. The first line records it, and a resumed run must be the same."""
        self._run = json.loads(json.dumps(run))
        if self.saved:
            self.saved.require_run(self._run)

    def write(self, records: list[Record], arrays: Sequence[Any] = ()) -> None:
        if self.path and not self._count:
            first = records[0]
            mark = {CONTINUES: first.pop(CONTINUES)} if CONTINUES in first else {}
            first |= {"run": self._run, **mark}
        try:
            self._write(records, arrays)
        except OSError as error:
            if self.path is None:
                raise
            raise FastNNError(f"cannot write {self.path}: {error.strerror or error}") from error
        self._count += len(records)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Finish the file after the block. If that fails, say how to go on."""
        try:
            yield
        except FastNNError as error:
            if self.advice and not str(error).startswith("cannot resume"):
                error.args = (f"{str(error).rstrip('.')}. {self.advice}",)
            raise
        finally:
            self._close()
        self._finish()

    @property
    def advice(self) -> str:
        """How to go on, if there is anything to go on from."""
        if not (self.path and self._count):
            return ""
        return f"To go on from {self.lines_path}, run again with --resume (resume=True)"

    def _lines_path(self, path: Path) -> Path:
        return path

    def _write(self, records: list[Record], arrays: Sequence[Any]) -> None:
        for number, record in enumerate(records, self._count + 1):
            if Attachment in map(type, record.values()):
                self._save_attachments(record, number)
        self._lines.write(encode_lines(records))

    def _save_attachments(self, record: Record, number: int) -> None:
        if self.path is None:
            raise InputError("this task writes a file for each example: name a manifest with -o")
        folder = self.path.with_name(f"{self.path.name.partition('.')[0]}_files")
        folder.mkdir(exist_ok=True)
        attached = [key for key, value in record.items() if isinstance(value, Attachment)]
        for place, key in enumerate(attached):
            name = f"{number:06}{f'-{place + 1}' * bool(place)}{record[key].suffix}"
            (folder / name).write_bytes(record[key].content)
            record[key] = f"{folder.name}/{name}"

    def _close(self) -> None:
        self._lines.close()

    def _finish(self) -> None:
        pass


class _NpyWriter(LinesWriter):
    """One array, which is valid after each write, and beside it a line for each of its rows."""

    takes_arrays = True
    _file: BinaryIO | None = None

    def _lines_path(self, path: Path) -> Path:
        return path.with_name(f"{path.name}.jsonl")

    def begin(self, run: Mapping[str, Any]) -> None:
        super().begin(run)
        if self.saved and self._count and self.path:
            try:
                held = np.load(self.path, mmap_mode="r")
            except (OSError, ValueError, EOFError) as error:
                raise self.saved.refusal(f"{self.path} cannot be read ({error})") from None
            if len(held) < self._count or held.offset != _NPY_HEADER_BYTES:
                raise self.saved.refusal(f"{self.path} is not the array that it describes")
            self._row = held.dtype, held.shape[1:]
            self._file = self.path.open("r+b")
            self._append(held[:0])

    def _write(self, records: list[Record], arrays: Sequence[Any]) -> None:
        assert self.path is not None
        rows = [np.asarray(a.numpy(force=True) if hasattr(a, "numpy") else a) for a in arrays]
        if self._file is None:
            self._row = rows[0].dtype, rows[0].shape
        for record, row in zip(records, rows, strict=True):
            if (row.dtype, row.shape) != self._row or row.dtype.kind not in "biuf":
                raise InputError(
                    f"{next(iter(record.values()))} gives {row.dtype} {list(row.shape)}, but a "
                    f".npy holds numbers of one type and shape, here {list(self._row[1])}"
                )
        self._file = self._file or self.path.open("wb")
        self._append(np.stack(rows))
        super()._write(records, ())

    def _append(self, rows: Any) -> None:
        """Write after the rows that have their lines. The header comes last, so stays true."""
        assert self._file is not None
        dtype, shape = self._row
        self._file.seek(_NPY_HEADER_BYTES + self._count * dtype.itemsize * int(np.prod(shape)))
        end = self._file.tell() + self._file.write(rows.tobytes())
        header = {"descr": dtype.str, "fortran_order": False}
        text = repr({**header, "shape": (self._count + len(rows), *shape)})
        start = np.lib.format.magic(1, 0) + struct.pack("<H", _NPY_HEADER_BYTES - 10)
        self._file.seek(0)
        self._file.write((start + text.encode()).ljust(_NPY_HEADER_BYTES - 1) + b"\n")
        self._file.truncate(end)

    def _close(self) -> None:
        super()._close()
        if self._file:
            self._file.raw.close()  # type: ignore[attr-defined]


class _ParquetWriter(LinesWriter):
    """Parquet has one schema, and its index comes last, so it is made from the lines at the end."""

    def _lines_path(self, path: Path) -> Path:
        return path.with_name(f"{path.name}.partial.jsonl")

    def _finish(self) -> None:
        import pyarrow
        import pyarrow.parquet

        lines = self.lines_path
        assert self.path and lines
        try:
            schemas = (pyarrow.schema(pyarrow.array(some).type) for some in _row_groups(lines))
            schema = pyarrow.unify_schemas(list(schemas), promote_options="permissive")
            with pyarrow.parquet.ParquetWriter(self.path, schema) as file:
                for some in _row_groups(lines):
                    file.write_table(pyarrow.Table.from_pylist(some, schema))
        except (pyarrow.ArrowException, OSError, OverflowError) as error:
            raise FastNNError(
                f"cannot write {self.path}: {error}. The predictions are whole in {lines}"
            ) from error
        lines.unlink()


def _row_groups(path: Path) -> Iterator[list[Record]]:
    with path.open("rb") as file:
        while records := [json.loads(line) for line in islice(file, _ROW_GROUP)]:
            for record in records:
                del record["fingerprint"]
                record.pop("run", None)
            yield records


def open_writer(path: Path | None, resume: bool, *, lines_only: bool = False) -> LinesWriter:
    """The writer for the file's name. Nothing is written yet."""
    if resume and path is None:
        raise InputError("resuming needs the file of predictions to go on from")
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] if path else []
    packed = suffixes[-1:] == [".gz"]
    suffix = "".join(suffixes[:-1] if packed else suffixes[-1:])
    kinds = {".npy": _NpyWriter, ".parquet": _ParquetWriter, ".pq": _ParquetWriter}
    if suffix in _OTHER_FORMATS.split() or (suffix in kinds and (packed or lines_only)):
        formats = ".jsonl or .jsonl.gz" if lines_only else ".jsonl, .jsonl.gz, .parquet or .npy"
        raise InputError(f"cannot write predictions as {''.join(suffixes)}: name a {formats} file")
    if kinds.get(suffix) is _ParquetWriter:
        require_extra("parquet", "Writing Parquet", "pyarrow")
    return kinds.get(suffix, LinesWriter)(path, resume)

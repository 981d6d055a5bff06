"""Writing predictions in the format that the file's name asks for."""

import hashlib
import json
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastnn_client._errors import FastNNError, InputError, require_extra
from fastnn_client._predictions.destinations import (
    OVERWRITE,
    locked,
    refuse_input,
    refuse_unfinished,
)
from fastnn_client._predictions.line_files import LineFile
from fastnn_client._predictions.prediction_lines import Record, encode_lines, plain
from fastnn_client._predictions.run_record import RunRecord
from fastnn_client._predictions.saved import CONTINUES, SavedPredictions, first_record, is_ours
from fastnn_client.processors.dataset_rows import count
from fastnn_client.processors.file_hooks import Attachment

_OTHER_FORMATS = (
    ".arrow .bz2 .csv .feather .h5 .html .npz .pickle .pkl .pt .safetensors .tsv .wav .xlsx .xz "
    ".zip .zst"
)
_OUR_SUFFIX = re.compile(r"(\.(jsonl?|ndjson|parquet|pq))?(\.gz)?$", re.IGNORECASE)
_COMPANIONS = (".npy.jsonl", ".trec.jsonl", ".partial.jsonl")
_NPY_HEADER_BYTES = 128
_ROW_GROUP = 8192
_RUN, _DATA = b"fastnn_run", b"fastnn_data"  # keys of a Parquet file's metadata


class LinesWriter:
    """JSON Lines. Every format has them, as they are what a run resumes from.

    Args:
        path: The output, or `None` for stdout.
        resume: Whether to keep what the file holds.
        overwrite: Whether to replace an unfinished run.

    Attributes:
        lines_path: The file of lines.
        saved: What the file held, if the run resumes.
    """

    takes_arrays = False

    def __init__(self, path: Path | None, resume: bool, overwrite: bool) -> None:
        self.path, self._resume, self._overwrite = path, resume, overwrite
        self.lines_path = path and self._lines_path(path)
        self.saved: SavedPredictions | None = None
        self._count = 0
        self._run: Mapping[str, Any] = {}

    def check(self, data: Any, first_example: Any) -> None:
        """Refuse now what writing would destroy."""
        for path in filter(None, {self.path, self.lines_path}):
            refuse_input(path, data, first_example, self._overwrite or self._resume)
        if not (lines := self.lines_path) or self._overwrite or not lines.is_file():
            return
        if lines != self.path and not is_ours(lines):
            raise InputError(
                f"{self.path} needs {lines} beside it, which is another file: move it, "
                f"or replace it with {OVERWRITE}"
            )
        if not self._resume:
            refuse_unfinished(lines, count(data))

    @contextmanager
    def writing(
        self, run: RunRecord, data: Any, first_example: Any, *, reads_only: bool = False
    ) -> Iterator[None]:
        """Hold the file for this run, and finish it after the block, or else say how to go on."""
        with locked(self.path) if self.path and not reads_only else nullcontext():
            self.check(data, first_example)
            if self._resume:
                self.saved = self._read_saved()
            if self.saved:
                self.saved.require_run(run)
                self._count = self.saved.count
            self._run = run.as_saved() if self.path else {}
            self._lines = LineFile(self.lines_path, self.saved.size if self.saved else 0)
            try:
                self._begin()
                yield
                if not reads_only:
                    with self._naming_the_file():
                        self._finish()
            except FastNNError as error:
                if (
                    self.path
                    and self._count
                    and not str(error).startswith(("cannot resume", "cannot make"))
                ):
                    error.args = (f"{str(error).rstrip('.')}. {self.advice}",)
                raise
            finally:
                self._close()

    def write(self, records: list[Record], arrays: Sequence[Any] = ()) -> None:
        if self.path and not self._count:
            first = records[0]
            mark = {CONTINUES: first.pop(CONTINUES)} if CONTINUES in first else {}
            first |= {"run": self._run, **mark}
        with self._naming_the_file():
            self._write(records, arrays)
        self._count += len(records)

    def saved_values(self, index: int, lines: list[Record]) -> list[Record]:
        """A saved example's result, in the form in which `says_the_same` compares it."""
        return lines

    def finished_with(self) -> tuple[Record, str] | None:
        """The run and the digest of the data, of a file to resume that can take no more lines."""
        return None

    @property
    def advice(self) -> str:
        """How to go on from the file."""
        return f"To go on from {self.lines_path}, run again with --resume (resume=True)"

    def _lines_path(self, path: Path) -> Path:
        return path

    def _read_saved(self) -> SavedPredictions | None:
        assert self.path and self.lines_path
        if self.lines_path.is_file():
            return SavedPredictions(self.lines_path, "resume from")
        if self.path.is_file():
            raise InputError(f"cannot resume {self.path}: {self.lines_path} is missing")
        return None

    def _begin(self) -> None:
        pass

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.path is None:
                raise
            raise FastNNError(f"cannot write {self.path}: {error.strerror or error}") from error

    def _write(self, records: list[Record], arrays: Sequence[Any]) -> None:
        for number, record in enumerate(records, self._count + 1):
            if Attachment in map(type, record.values()):
                self._save_attachments(record, number)
        self._lines.write(encode_lines(records))

    def _save_attachments(self, record: Record, number: int) -> None:
        if self.path is None:
            raise InputError("this task writes a file for each example: name a manifest with -o")
        folder = self.path.with_name(f"{_OUR_SUFFIX.sub('', self.path.name)}_files")
        if number == 1 and folder.is_dir() and any(folder.iterdir()) and not self._owns(folder):
            raise InputError(
                f"{folder} holds the files of another run: choose another name, "
                f"or replace them with {OVERWRITE}"
            )
        folder.mkdir(exist_ok=True)
        attached = [key for key, value in record.items() if isinstance(value, Attachment)]
        for place, key in enumerate(attached):
            name = f"{number:06}{f'-{place + 1}' * bool(place)}{record[key].suffix}"
            (folder / name).write_bytes(record[key].content)
            record[key] = f"{folder.name}/{name}"

    def _owns(self, folder: Path) -> bool:
        """Whether the files there are those of the run that this one replaces."""
        assert self.path and self.lines_path
        if self._overwrite or (self._resume and self.lines_path.is_file()):
            return True
        values = self._earlier_record().values()
        return any(isinstance(own, str) and own.startswith(f"{folder.name}/") for own in values)

    def _earlier_record(self) -> Record:
        assert self.lines_path
        return first_record(self.lines_path) if self.lines_path.is_file() else {}

    def _close(self) -> None:
        self._lines.close()

    def _finish(self) -> None:
        self._lines.finish()


class _NpyWriter(LinesWriter):
    """One array, which is valid after each write, and beside it a line for each of its rows."""

    takes_arrays = True
    _file: BinaryIO | None = None

    def _lines_path(self, path: Path) -> Path:
        return path.with_name(f"{path.name}.jsonl")

    def saved_values(self, index: int, lines: list[Record]) -> list[Record]:
        assert self.path
        return [{"array": plain(np.load(self.path, mmap_mode="r")[index])}]

    def _begin(self) -> None:
        if self.saved and self._count and self.path:
            try:
                held = np.load(self.path, mmap_mode="r")
            except (OSError, ValueError, EOFError) as error:
                raise self.saved.refusal(f"{self.path} cannot be read ({error})") from None
            if len(held) < self._count or held.offset != _NPY_HEADER_BYTES:
                raise self.saved.refusal(f"{self.path} is not the array that it describes")
            self._row = held.dtype, held.shape[1:]
            del held  # Windows cuts no file that is mapped
            self._file = self.path.open("r+b")
            self._append(np.empty(0))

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

    def finished_with(self) -> tuple[Record, str] | None:
        assert self.lines_path
        if self._resume and not self.lines_path.is_file() and _RUN in (saved := self._metadata()):
            return json.loads(saved[_RUN]), saved[_DATA].decode()
        return None

    def _metadata(self) -> Mapping[bytes, bytes]:
        import pyarrow.parquet

        with suppress(pyarrow.ArrowException, OSError):
            return pyarrow.parquet.read_metadata(self.path).metadata or {}
        return {}

    def _earlier_record(self) -> Record:
        import pyarrow.parquet

        if _RUN not in self._metadata():
            return super()._earlier_record()
        return dict(next(pyarrow.parquet.ParquetFile(self.path).iter_batches(1)).to_pylist()[0])

    def _finish(self) -> None:
        import pyarrow
        import pyarrow.parquet

        lines = self.lines_path
        assert self.path and lines
        self._close()
        try:
            schemas = (pyarrow.schema(pyarrow.array(some).type) for some, _ in _row_groups(lines))
            schema = pyarrow.unify_schemas(list(schemas), promote_options="permissive")
            with pyarrow.parquet.ParquetWriter(self.path, schema) as file:
                data = hashlib.blake2b(digest_size=8)
                for some, own in _row_groups(lines):
                    file.write_table(pyarrow.Table.from_pylist(some, schema))
                    data.update(own.encode())
                run = json.dumps(first_record(lines)["run"])
                file.add_key_value_metadata({_RUN: run, _DATA: data.hexdigest()})
        except (pyarrow.ArrowException, OSError, OverflowError) as error:
            raise FastNNError(
                f"cannot make {self.path}: {error}. The predictions are whole in {lines}"
            ) from error
        lines.unlink()


def _row_groups(path: Path) -> Iterator[tuple[list[Record], str]]:
    """Rows, and their fingerprints in turn."""
    with path.open("rb") as file:
        while records := [json.loads(line) for line in islice(file, _ROW_GROUP)]:
            for record in records:
                record.pop("run", None)
                record.pop("input_fingerprint", None)
            yield records, "".join(record.pop("fingerprint") for record in records)


class _TrecWriter(LinesWriter):
    """A run for trec_eval, made at the end from the lines of rankings that stay beside it."""

    def _lines_path(self, path: Path) -> Path:
        return path.with_name(f"{path.name}.jsonl")

    def _write(self, records: list[Record], arrays: Sequence[Any]) -> None:
        for record in records:
            if not record.keys() >= {"documents", "scores"}:
                raise InputError("a .trec file holds rankings: use --task retrieval or reranking")
            names = [record.get("id", 0), *record["documents"]]
            if odd := [name for name in names if len(str(name).split()) != 1]:
                raise InputError(f"an id in a .trec file can hold no space, and one is {odd[0]!r}")
        super()._write(records, arrays)

    def _finish(self) -> None:
        assert self.path and self.lines_path
        with self.lines_path.open("rb") as lines, self.path.open("w", encoding="utf-8") as file:
            for position, record in enumerate(map(json.loads, lines)):
                query, ranked = (
                    record.get("id", position),
                    zip(record["documents"], record["scores"], strict=True),
                )
                file.writelines(
                    f"{query} Q0 {name} {rank} {score} fastnn\n"
                    for rank, (name, score) in enumerate(ranked, 1)
                )
        super()._finish()


def open_writer(
    path: Path | None, resume: bool, overwrite: bool, *, lines_only: bool = False
) -> LinesWriter:
    """The writer for the file's name. Nothing is written yet."""
    if resume and path is None:
        raise InputError("resuming needs the file of predictions to go on from")
    if resume and overwrite:
        raise InputError("--resume keeps what the file holds and --overwrite drops it: choose one")
    if path and path.name.lower().endswith(_COMPANIONS):
        raise InputError(f"a name such as {path.name} is for the lines beside an array or a table")
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] if path else []
    packed = suffixes[-1:] == [".gz"]
    suffix = "".join(suffixes[:-1] if packed else suffixes[-1:])
    kinds = {
        ".npy": _NpyWriter,
        ".parquet": _ParquetWriter,
        ".pq": _ParquetWriter,
        ".trec": _TrecWriter,
    }
    if suffix in _OTHER_FORMATS.split() or (suffix in kinds and (packed or lines_only)):
        formats = (
            ".jsonl or .jsonl.gz" if lines_only else ".jsonl, .jsonl.gz, .parquet, .npy or .trec"
        )
        raise InputError(f"cannot write predictions as {''.join(suffixes)}: name a {formats} file")
    if kinds.get(suffix) is _ParquetWriter:
        require_extra("parquet", "Writing Parquet", "pyarrow")
    return kinds.get(suffix, LinesWriter)(path, resume, overwrite)

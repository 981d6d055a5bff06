"""Files of lines, plain or gzipped, that hold only whole lines however a run ends.

A finished file has a mark that no reader of JSON sees: a space before its last line break, or
an empty gzip member.
"""

import gzip
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastnn_client._protocol.limits import LINE_BYTES

_READ_BYTES = 2**20
_GZIP = 31  # zlib's number for the format
_EMPTY_MEMBER = gzip.compress(b"", mtime=0)
_MARKED_END = b" \n"


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def whole_lines(path: Path) -> Iterator[tuple[bytes, int | None]]:
    """Each line that was written whole, with its end in the file if the file can be cut there."""
    with path.open("rb") as file:
        if is_gzip(path):
            yield from _gzip_lines(file)
            return
        end = 0
        for line in file:
            end += len(line)
            if line.endswith(b"\n"):
                yield line, end


def _gzip_lines(file: BinaryIO) -> Iterator[tuple[bytes, int | None]]:
    """Each write is a gzip member of its own, so the file can be cut after any member."""
    member, text, rest = zlib.decompressobj(_GZIP), b"", b""
    while packed := rest or file.read(_READ_BYTES // 16):
        *lines, text = (text + member.decompress(packed)).split(b"\n")
        rest = member.unused_data
        for line in lines[:-1] if member.eof else lines:
            yield line, None
        if member.eof:
            yield lines[-1] if lines else b"", file.tell() - len(rest)
            member = zlib.decompressobj(_GZIP)


def is_finished(path: Path) -> bool:
    """Whether the run that wrote the file came to its end."""
    mark = _EMPTY_MEMBER[-10:] if is_gzip(path) else _MARKED_END  # a header names its system
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(mark), 0))
        return file.read() == mark


def first_line(path: Path) -> bytes:
    """With its line break, if it has one. Of a torn gzip file, as much as can be read."""
    with path.open("rb") as file:
        if not is_gzip(path):
            return file.readline(LINE_BYTES)
        try:
            start = zlib.decompressobj(_GZIP).decompress(file.read(_READ_BYTES), LINE_BYTES)
        except zlib.error:
            return b"no gzip"
        return b"".join(start.partition(b"\n")[:2])


class LineFile:
    """Writes to `path`, or else to stdout. A file is left as it was until the first line comes.

    Args:
        path: The file.
        kept: How many of its bytes to keep.
    """

    def __init__(self, path: Path | None, kept: int = 0) -> None:
        self._path, self._size = path, kept
        self._is_packed = bool(path and is_gzip(path))
        self._file: BinaryIO | None = None

    def write(self, lines: bytes) -> None:
        if self._path is None:
            sys.stdout.buffer.write(lines)
            sys.stdout.buffer.flush()
        else:
            self._append(
                gzip.compress(lines, compresslevel=4, mtime=0) if self._is_packed else lines
            )

    def finish(self) -> None:
        """Mark the file as finished."""
        if self._path and self._size and self._path.is_file():
            file = self._open()
            file.seek(self._size - (0 if self._is_packed else 1))
            file.write(_EMPTY_MEMBER if self._is_packed else _MARKED_END)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> BinaryIO:
        assert self._path
        if self._file is None:
            self._file = self._path.open("r+b" if self._size else "wb", buffering=0)
            self._cut(self._size)
            if self._size and is_finished(self._path):
                self._size -= len(_EMPTY_MEMBER if self._is_packed else _MARKED_END)
                self._file.seek(self._size)
                self._size += 0 if self._is_packed else self._file.write(b"\n")
                self._cut(self._size)
        return self._file

    def _append(self, content: bytes) -> None:
        file, written = self._open(), 0
        try:
            while written < len(content):
                written += file.write(memoryview(content)[written:])
        except BaseException:  # a full disk takes a part, and Ctrl-C may come between two
            self._cut(self._size + (0 if self._is_packed else content.rfind(b"\n", 0, written) + 1))
            raise
        self._size += written

    def _cut(self, size: int) -> None:
        if self._file and self._path and self._path.is_file():
            self._file.seek(size)
            self._file.truncate()

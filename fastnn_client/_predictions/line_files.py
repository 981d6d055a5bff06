"""Files of lines, plain or gzipped, that hold only whole lines however a run ends."""

import gzip
import signal
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_READ_BYTES = 2**20
_GZIP = 31  # zlib's number for the format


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


class LineFile:
    """Writes to `path`, or else to stdout. A file is left as it was until the first line comes.

    Args:
        path: The file.
        kept: How many of its bytes to keep.
    """

    def __init__(self, path: Path | None, kept: int = 0) -> None:
        self._path, self._size = path, kept
        self._file: BinaryIO | None = None

    def write(self, lines: bytes) -> None:
        if self._path is None:
            with _interruptions_held():
                sys.stdout.buffer.write(lines)
                sys.stdout.buffer.flush()
            return
        if self._file is None:
            self._file = self._path.open("r+b" if self._size else "wb", buffering=0)
            self._cut(self._size)
        packed = is_gzip(self._path)
        content = gzip.compress(lines, compresslevel=4, mtime=0) if packed else lines
        written = 0
        try:
            with _interruptions_held():
                while written < len(content):
                    written += self._file.write(memoryview(content)[written:])
                self._size += written
        except OSError:  # a full disk takes a part
            self._cut(self._size + (0 if packed else content.rfind(b"\n", 0, written) + 1))
            raise

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _cut(self, size: int) -> None:
        if self._file and self._path and self._path.is_file():
            self._file.seek(size)
            self._file.truncate()


@contextmanager
def _interruptions_held() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block ends, unless a second one comes."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        if len(held) > 1:
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if in_main else []
    numbers = [n for n in numbers if signal.getsignal(n) is signal.default_int_handler]
    for number in numbers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    if held:
        raise KeyboardInterrupt

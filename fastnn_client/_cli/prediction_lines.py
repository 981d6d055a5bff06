"""A prediction as one line of JSON, and a writer that leaves only whole lines.

docs/cli.md gives the keys, as format 1. Keys may be added, but none changes its meaning.
"""

import json
import math
import re
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

# JSON allows these raw, but line readers split at some and terminals obey others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def prediction_line(example: Mapping[str, Any], result: Any, processor: Any) -> bytes:
    record = {key: example[key] for key in ("id" if "id" in example else "source",)}
    record |= _rounded(processor.prediction_fields(example, result))
    if record.get("image") == record.get("source", ""):
        del record["source"]
    line = json.dumps(record, ensure_ascii=False)
    line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
    return f"{line}\n".encode(errors="backslashreplace")


def _rounded(value: Any) -> Any:
    """Keep the seven digits that a float32 has. JSON has no infinity, so that becomes null."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


class LineWriter:
    """Writes to `path`, or else to stdout. A file is left as it was until the first line comes."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._size = 0

    def write(self, line: bytes) -> None:
        with _interruptions_held():
            if self._path is None:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
                return
            self._file = self._file or self._path.open("wb", buffering=0)
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:  # a full disk takes part of the line
                if self._file.seekable():
                    self._file.truncate(self._size)
                raise
            self._size += len(line)

    def close(self) -> None:
        if self._file:
            self._file.close()


@contextmanager
def _interruptions_held() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block ends, unless a second one comes."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        if len(held) > 1:
            raise KeyboardInterrupt

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if held:
        raise KeyboardInterrupt

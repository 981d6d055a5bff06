"""Finding a file, and opening its bytes."""

import bz2
import gzip
import lzma
import os
import shutil
import sys
import tempfile
import weakref
from difflib import get_close_matches
from io import BufferedReader
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError

STDIN = Path("-")
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open}
_OPENERS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}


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


def save_stdin(owner: object) -> Path:
    """A copy of standard input that can be read twice, and lasts as long as `owner`."""
    with tempfile.NamedTemporaryFile(prefix="fastnn-", delete=False) as copy:
        weakref.finalize(owner, Path(copy.name).unlink, missing_ok=True)
        shutil.copyfileobj(sys.stdin.buffer, copy)
    return Path(copy.name)


def unpacked(raw: BufferedReader) -> Any:
    """A file's bytes, through gzip, bz2 or xz if it starts with their signature."""
    start = raw.peek(10)
    return next((opener(raw) for key, opener in _OPENERS.items() if start.startswith(key)), raw)

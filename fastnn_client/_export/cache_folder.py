"""The cache folder, and folders that appear whole or not at all."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout


def announce(message: str) -> None:
    """Tell the user about a slow step. Results go to stdout, so this does not."""
    print(message, file=sys.stderr, flush=True)


def cache_folder() -> Path:
    if named := os.environ.get("FASTNN_CACHE"):
        return Path(named).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base).absolute() / "fastnn"


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """Return the cache's folder `key`, which `build` fills the first time.

    Only one process builds at once, and the remains of an interrupted build are never used.
    """
    folder = cache_folder() / key
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        announce(f"Waiting for another process to finish {folder}")
        lock.acquire()
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        if not folder.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
    return folder

"""The cache, whose folders appear whole or not at all, and pip, which fills some of them."""

import json
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastnn_client._errors import FastNNError

_FILE_LIST = ".files.json"
# Environments made by uv, or with --without-pip, have no pip. Their Python still bundles its wheel.
_NO_PIP = 86
_PIP = f"""
import sys
sys.path = [path for path in sys.path if path]
import glob, importlib.util, os, runpy, sysconfig
if not importlib.util.find_spec("pip"):
    folders = [sysconfig.get_config_var("WHEEL_PKG_DIR") or "",
               os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")]
    wheels = [w for f in folders if f for w in glob.glob(os.path.join(f, "pip-*.whl"))]
    if not wheels:
        sys.exit({_NO_PIP})
    sys.path.insert(0, wheels[0])
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


def announce(message: str) -> None:
    """Tell the user about a slow step. Results go to stdout, so this does not."""
    print(message, file=sys.stderr, flush=True)


def cache_folder() -> Path:
    if named := os.environ.get("FASTNN_CACHE"):
        return Path(named).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base).absolute() / "fastnn"


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """Return the cache's folder `key`, which `build` fills the first time, or if it is damaged.

    Only one process builds at once, and the remains of an interrupted build are never used.
    """
    folder = cache_folder() / key
    if folder.is_dir() and not _damage(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        announce(f"Waiting for another process to finish {folder}")
        lock.acquire()
    try:
        if not folder.exists():
            _build(folder, build)
        elif damage := _damage(folder):
            announce(f"The cache is damaged, as {damage}: making {folder} again")
            try:
                _build(folder, build)
            except FastNNError as error:
                raise FastNNError(
                    f"the cache is damaged, as {damage}, and could not be mended: {error}"
                ) from error
    finally:
        lock.release()
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    work = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(work, ignore_errors=True)
    try:
        (new := work / "new").mkdir(parents=True)
        build(new)
        _list_files(new)
        if folder.exists():
            folder.rename(work / "old")
        new.rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _list_files(folder: Path) -> None:
    # Python rewrites its bytecode, and cleaners remove it.
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    listed = {str(file.relative_to(folder)): _state(file) for file in files}
    (folder / _FILE_LIST).write_text(json.dumps(listed), encoding="utf-8")


def _state(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mode & stat.S_IXUSR]


def _damage(folder: Path) -> str | None:
    """What differs from when the folder was built. Contents are not read, which would be slow."""
    try:
        listed = json.loads((folder / _FILE_LIST).read_bytes())
        changed = (name for name, state in listed.items() if _state(folder / name) != state)
        return next((f"{folder / name} has changed" for name in changed), None)
    except OSError as error:
        return f"{error.filename} is missing"
    except (ValueError, AttributeError):
        return f"{folder / _FILE_LIST} has changed"


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keep `delete_unused` from a folder of the cache, until the block or the process ends."""
    import fcntl  # only the local Triton, which needs Linux, holds folders

    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be locked cannot be cleaned either
            fcntl.flock(stack.enter_context((folder / _FILE_LIST).open("rb")), fcntl.LOCK_SH)
        yield


def delete_unused(folder: Path) -> None:
    import fcntl

    with suppress(OSError), (folder / _FILE_LIST).open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def pip(python: str, *arguments: str) -> None:
    """Run pip for `python`, so that the user's index, proxy and certificate settings apply."""
    options = [*arguments, "--disable-pip-version-check", "--no-input", "--only-binary=:all:"]
    commands = [[python, "-c", _PIP, *options]]
    if other := shutil.which("pip3") or shutil.which("pip"):
        commands.append([other, "--python", python, *options])
    for command in commands:
        done = subprocess.run(
            command,
            stdout=2 if sys.stderr.isatty() else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "PIP_REQUIRE_VIRTUALENV": "0"},  # only the cache is written to
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode == 0:
            return
        if done.returncode != _NO_PIP:
            raise FastNNError(f"pip could not fetch what Triton needs: {done.stderr[-1500:]}")
    raise FastNNError(f"what Triton needs is fetched with pip, and {python} has none: install pip")

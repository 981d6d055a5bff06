"""Making sure that writing predictions destroys nothing."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._predictions.line_files import is_finished
from fastnn_client._predictions.run_record import FINGERPRINTS
from fastnn_client._predictions.saved import SavedPredictions, first_record
from fastnn_client.processors.examples import Place

OVERWRITE = "--overwrite (overwrite=True)"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from the file. The lock ends with its process, however that ends."""
    if path.exists() and not path.is_file():  # a pipe or a device
        yield
        return
    real = path.resolve()
    if not real.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    lock = FileLock(real.with_name(f".{real.name}.lock"), timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another run is writing {path}: wait for it, or name another file"
        ) from None
    except OSError as error:
        raise FastNNError(f"cannot write {path}: {error.strerror or error}") from error
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def refuse_unfinished(path: Path, total: int | None) -> None:
    """Refuse to replace a run that can be resumed. `total` is the number of examples, if known."""
    run = first_record(path).get("run") if path.is_file() else None
    if not isinstance(run, dict) or is_finished(path):
        return
    count = SavedPredictions(path, "replace").count
    if FINGERPRINTS in run or total is None or count < total:  # release 0.2 marked no end
        raise InputError(
            f"{path} holds {count:,} results of an unfinished run. Go on from them with --resume "
            f"(resume=True), or replace them with {OVERWRITE}"
        )


def refuse_input(path: Path, data: Any, example: Any, overwrite: bool) -> None:
    """Refuse to write over the file that the data, and this first example of it, came from."""
    if not path.is_file():
        return
    fields = example if isinstance(example, Mapping) else {}
    places = [value.rpartition(":")[0] for value in fields.values() if isinstance(value, Place)]
    for source in (getattr(data, "path", None), *places):
        if isinstance(source, str | os.PathLike) and _is_same_file(path, source):
            raise InputError(f"{path} is the input: write the predictions to another file")
    # The caller may have read the file in a way of their own.
    line = first_record(path)
    if not overwrite and ("run" not in line or "fingerprint" in fields):
        texts = {value for value in (example, *fields.values()) if isinstance(value, str)}
        if any(isinstance(value, str) and value in texts for value in line.values()):
            raise InputError(
                f"{path} seems to be the input: write the predictions to another file, or "
                f"replace it with {OVERWRITE}"
            )


def _is_same_file(path: Path, other: str | os.PathLike[str]) -> bool:
    with suppress(OSError, ValueError):
        return path.samefile(other)
    return False

"""Checkpoints exported on first use. A hit imports neither torch nor transformers."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastnn_client._export.cache_folder import cache_folder, cached, delete_unused, in_use
from fastnn_client._export.origin import Origin

_RECIPE = 2  # raise it when the exporter changes what it writes


@contextmanager
def cached_export(origin: Origin, task: str, *, trust_remote_code: bool = False) -> Iterator[Path]:
    """Yield the model's folder. No other process deletes it before the block ends."""

    def build(repository: Path) -> None:
        from fastnn_client._export.exporter import export_model

        export_model(origin.checkpoint, repository, task=task, trust_remote_code=trust_remote_code)

    repository = cached(_key(origin, task), build)
    with in_use(repository):
        # Each save of a training run would otherwise leave another copy of the weights.
        for other in repository.parent.glob("[!.]*"):
            if other != repository:
                delete_unused(other)
        yield repository / origin.model_name


def is_exported(origin: Origin, task: str) -> bool:
    return (cache_folder() / _key(origin, task)).is_dir()


def _key(origin: Origin, task: str) -> str:
    identity = hashlib.sha256(f"{origin.checkpoint} {task} {_RECIPE}".encode()).hexdigest()
    return f"exports/{origin.model_name}-{identity[:12]}/{origin.revision}"

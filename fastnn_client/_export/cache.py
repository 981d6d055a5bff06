"""Checkpoints exported on first use. A hit imports neither torch nor transformers."""

import hashlib
import shutil
from pathlib import Path

from fastnn_client._export.cache_folder import cache_folder, cached
from fastnn_client._export.origin import Origin

_RECIPE = 1  # raise it when the exporter changes what it writes


def cached_export(origin: Origin, *, task: str | None, trust_remote_code: bool = False) -> Path:
    """Return the model's folder, inside a repository that holds it alone."""
    task = task or origin.export_task()

    def build(repository: Path) -> None:
        from fastnn_client._export.exporter import export_model

        export_model(origin.checkpoint, repository, task=task, trust_remote_code=trust_remote_code)
        # Each save of a training run would otherwise leave another copy of the weights.
        for outdated in repository.parent.glob("[!.]*"):
            shutil.rmtree(outdated, ignore_errors=True)

    return cached(_key(origin, task), build) / origin.model_name


def is_exported(origin: Origin, task: str) -> bool:
    return (cache_folder() / _key(origin, task)).is_dir()


def _key(origin: Origin, task: str) -> str:
    identity = hashlib.sha256(f"{origin.checkpoint} {task}".encode()).hexdigest()
    return f"exports/{origin.model_name}-{identity[:12]}/{origin.revision}.{_RECIPE}"

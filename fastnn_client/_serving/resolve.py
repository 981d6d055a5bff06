"""Serves whatever `--model` names, on a private server."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fastnn_client._export.cache import cached_export
from fastnn_client._export.config import read_config, write_config
from fastnn_client._export.origin import UnknownCheckpoint, find_origin
from fastnn_client._serving.distribution import check_platform
from fastnn_client._serving.interpreters import find_interpreter
from fastnn_client._serving.local import COMPLETE_CONFIGS, LocalTriton
from fastnn_client._serving.repository import BUNDLED, model_names
from fastnn_client._values.config_keys import CHECKPOINT_PARAMETER
from fastnn_client._values.errors import InputError


@contextmanager
def serve_model(
    name: str,
    *,
    task: str | None = None,
    trust_remote_code: bool = False,
    allow_image_urls: bool = False,
) -> Iterator[tuple[LocalTriton, str]]:
    """Serve a bundled model, a Hub id or a checkpoint folder. Yields the server and model name."""
    # An export is not worth its wait on a machine where the server cannot run.
    check_platform()
    find_interpreter(None)
    with ExitStack() as stack:
        bundled = model_names(BUNDLED)
        if name in bundled:
            folder = BUNDLED / name
        else:
            try:
                origin = find_origin(name)
            except UnknownCheckpoint as error:
                raise InputError(f"{error}. The bundled models are {', '.join(bundled)}.") from None
            if task is None and origin.generates_text:
                repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                folder = repository / origin.model_name
                template = "vlm" if "vision_config" in origin.config else "llm"
                _copy_with_checkpoint(BUNDLED / template, folder, origin.checkpoint)
            else:
                folder = cached_export(origin, task=task, trust_remote_code=trust_remote_code)
        server = LocalTriton(
            folder.parent,
            models=[folder.name],
            allow_image_urls=allow_image_urls,
            server_args=[COMPLETE_CONFIGS],
        )
        yield stack.enter_context(server), folder.name


def _copy_with_checkpoint(template: Path, folder: Path, checkpoint: str) -> None:
    shutil.copytree(template, folder)
    config = read_config(folder)
    config.parameters[CHECKPOINT_PARAMETER].string_value = checkpoint
    write_config(folder, config)

"""Reads a model repository, and lays out the view of it that the server gets."""

import ast
import difflib
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastnn_client._export.cache import cached_export
from fastnn_client._export.cache_folder import announce
from fastnn_client._export.config import (
    ModelConfig,
    check_format,
    parameters_of,
    read_config,
    write_config,
)
from fastnn_client._export.origin import find_origin
from fastnn_client._values.config_keys import CHECKPOINT_PARAMETER, TASK_PARAMETER
from fastnn_client._values.errors import InputError

BUNDLED = (Path(__file__).parents[1] / "model_repository").resolve()
_BUNDLED_DEFAULTS = ("simple", "distilbert-squad")  # the others take a gigabyte of memory each
_WEIGHTS_PARAMETER = "fastnn_weights"
_IMAGE_URLS_PARAMETER = "allow_image_urls"


@dataclass(frozen=True)
class Model:
    folder: Path

    @property
    def parameters(self) -> dict[str, str]:
        return parameters_of(read_config(self.folder))

    @property
    def imports(self) -> set[str]:
        """The top-level modules that serving it imports."""
        config = read_config(self.folder)
        kind = config.backend or config.platform
        if kind.startswith("onnxruntime") or (not kind and any(self.folder.glob("*/model.onnx"))):
            return {"onnxruntime"}
        if kind.startswith("pytorch"):
            return {"torch"}
        return {name for file in self.folder.glob("*/*.py") for name in _imports_of(file)}

    @property
    def awaits_export(self) -> bool:
        """Whether it names a checkpoint to export and has no version yet."""
        names_origin = {CHECKPOINT_PARAMETER, TASK_PARAMETER} <= self.parameters.keys()
        has_version = any(entry.name.isdigit() for entry in self.folder.iterdir())
        return names_origin and not has_version and self.imports == {"onnxruntime"}

    def fetch_weights(self) -> None:
        """Download here, where progress shows, what the model would download as it loads."""
        checkpoint, weights = map(self.parameters.get, (CHECKPOINT_PARAMETER, _WEIGHTS_PARAMETER))
        if not checkpoint or not weights or Path(checkpoint).is_dir():
            return
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        with suppress(Exception):  # if the file matters, the model fails to load and says why
            if try_to_load_from_cache(checkpoint, weights) is None:
                announce(f"Downloading {checkpoint}, once")
                hf_hub_download(checkpoint, weights)


def model_names(repository: Path) -> list[str]:
    folders = (entry for entry in repository.iterdir() if entry.is_dir())
    return sorted(folder.name for folder in folders if not folder.name.startswith((".", "__")))


def select_models(repository: Path, names: Sequence[str] | None) -> list[Model]:
    if not repository.is_dir():
        raise InputError(f"the model repository {repository} is not a folder")
    if (repository / "config.pbtxt").is_file():
        raise InputError(f"{repository} is one model's folder: give the folder that holds it")
    present = model_names(repository)
    if names is None:
        names = _BUNDLED_DEFAULTS if repository == BUNDLED else present
    for name in names:
        if name not in present:
            close = difflib.get_close_matches(name, present, n=1)
            hint = f" Did you mean '{close[0]}'?" if close else ""
            raise InputError(
                f"{repository} has no model '{name}'. It has: {', '.join(present) or 'none'}.{hint}"
            )
        # Triton starts a model through a shell, and does not quote its path.
        if re.search(r"[^\w.+@=,:%-]", name):
            raise InputError(
                f"the model folder '{name}' has a space or a shell character: rename it"
            )
        check_format(repository / name)
    return [Model(repository / name) for name in dict.fromkeys(names)]


def lay_out(view: Path, repository: Path, models: Sequence[Model], allow_image_urls: bool) -> None:
    """Make `view` show `repository`, with weights filled in."""
    exports = [model for model in models if model.awaits_export]
    if not exports and not allow_image_urls and repository != BUNDLED:
        view.symlink_to(repository)
        return
    view.mkdir()
    for name in model_names(repository):
        model, shown = Model(repository / name), view / name
        fetches = allow_image_urls and _IMAGE_URLS_PARAMETER in model.parameters
        if model not in exports and not fetches:
            shown.symlink_to(model.folder)
            continue
        shutil.copytree(model.folder, shown, copy_function=os.symlink)
        if fetches:
            config = read_config(model.folder)
            config.parameters[_IMAGE_URLS_PARAMETER].string_value = "true"
            (shown / "config.pbtxt").unlink()
            write_config(shown, config)
        else:
            origin = model.parameters
            exported = cached_export(
                find_origin(origin[CHECKPOINT_PARAMETER]), task=origin[TASK_PARAMETER]
            )
            (shown / "1").symlink_to(exported / "1")


def link_model(folder: Path, link: Path, config: ModelConfig | None = None) -> None:
    """Make `link` show the model in `folder`, with another config if one is given."""
    if config is None:
        link.symlink_to(folder)
        return
    link.mkdir()
    for entry in folder.iterdir():
        if entry.name != "config.pbtxt":
            (link / entry.name).symlink_to(entry)
    write_config(link, config)


def _imports_of(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return set()  # Triton reports it, with the line
    names = [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}

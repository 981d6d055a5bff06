"""Reads a model repository, and lays out the view of it that the server gets."""

import ast
import difflib
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._export.cache import announce, cache_folder, cached, delete_unused, in_use
from fastnn_client._export.config import (
    ModelConfig,
    check_format,
    parameters_of,
    read_config,
    set_records,
    version_records,
    write_config,
)
from fastnn_client._export.origin import Origin, find_origin, fingerprint, plain_name
from fastnn_client._protocol.served_model import (
    CHECKPOINT_PARAMETER,
    FORMAT_PARAMETER,
    TASK_PARAMETER,
    VersionRecord,
    read_record,
)
from fastnn_client._serving.devices import STAND_INS, Device

BUNDLED = (Path(__file__).parents[1] / "model_repository").resolve()
_BUNDLED_DEFAULTS = ("simple", "distilbert-squad")  # the others take a gigabyte of memory each
_WEIGHTS_PARAMETER = "fastnn_weights"
_RECIPE = 3  # raise it when the exporter changes what it writes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    folder: Path

    @property
    def parameters(self) -> dict[str, str]:
        return parameters_of(read_config(self.folder))

    @property
    def backend(self) -> str:
        config = read_config(self.folder)
        kind: str = config.backend or config.platform.partition("_")[0]
        return kind or ("onnxruntime" if any(self.folder.glob("*/model.onnx")) else "python")

    @property
    def imports(self) -> set[str]:
        """The top-level modules that serving it imports."""
        if (backend := self.backend) in STAND_INS:
            return set(STAND_INS[backend])
        return {name for file in self.folder.glob("*/*.py") for name in _imports_of(file)}

    @property
    def awaits_export(self) -> bool:
        """Whether it names a checkpoint to export and has no version yet."""
        names_origin = {CHECKPOINT_PARAMETER, TASK_PARAMETER} <= self.parameters.keys()
        has_version = any(entry.name.isdigit() for entry in self.folder.iterdir())
        return names_origin and not has_version and self.backend == "onnxruntime"

    def warn_of_old_format(self) -> None:
        config = read_config(self.folder)
        records = list(version_records(self.folder, config).values())
        served = records if config.HasField("version_policy") else records[-1:]
        if any(record.format == 1 for record in served):
            logger.warning(
                "model %r was exported in format 1. It loads here, but may not in Triton's native "
                "backends, and keeps no labels or tokenizer of its own: export it again",
                self.folder.name,
            )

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
    wanted = list(names)
    for name in wanted:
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
        steps = read_config(repository / name).ensemble_scheduling.step  # Triton loads them too
        wanted += sorted({step.model_name for step in steps}.intersection(present) - set(wanted))
    return [Model(repository / name) for name in dict.fromkeys(wanted)]


def lay_out(
    view: Path,
    repository: Path,
    models: Sequence[Model],
    device: Device,
    allow_image_urls: bool,
    held: ExitStack,
) -> None:
    """Make `view` show `repository`, with weights filled in, which `held` keeps in the cache."""
    view.mkdir(parents=True)
    for name in model_names(repository):
        model, shown = Model(repository / name), view / name
        if model in models and model.awaits_export:
            _link_with_export(model, shown, device, held)
            continue
        config = None
        try:
            config = _config_to_show(model, device, allow_image_urls)
        except InputError:
            if model in models:  # a broken model that is not asked for stops no other
                raise
        link_model(model.folder, shown, config)
    if repository != BUNDLED and all(shown.is_symlink() for shown in view.iterdir()):
        shutil.rmtree(view)
        view.symlink_to(repository)  # so that models which are added later can be loaded


def _config_to_show(model: Model, device: Device, allow_image_urls: bool) -> ModelConfig | None:
    """`None` where the model's own config will do."""
    config = read_config(model.folder)
    if allow_image_urls and "allow_image_urls" in config.parameters:
        config.parameters["allow_image_urls"].string_value = "true"
    if os.path.isdir(named := model.parameters.get(CHECKPOINT_PARAMETER, "")):  # noqa: PTH112
        from fastnn_client._generation.prompts import TEMPLATE_PARAMETER, template_digest

        if config.model_transaction_policy.decoupled:
            config.parameters[TEMPLATE_PARAMETER].string_value = template_digest(named)
    device.place(model.folder.name, config, model.backend, model.imports)
    if FORMAT_PARAMETER in config.parameters:
        records, parameters = version_records(model.folder, config), parameters_of(config)
        if not all(_leads_to(read_record(parameters, n), own) for n, own in records.items()):
            set_records(config, records, model.folder)
    return None if config == read_config(model.folder) else config


def _leads_to(shown: VersionRecord, own: VersionRecord) -> bool:
    """False once a version's folder has been moved or renumbered."""
    is_same = replace(shown, folder=own.folder) == own
    return is_same and (shown.folder == own.folder or shown.find_files() is not None)


def _link_with_export(model: Model, shown: Path, device: Device, held: ExitStack) -> None:
    config, recorded = read_config(model.folder), model.parameters
    origin = find_origin(recorded[CHECKPOINT_PARAMETER])
    exported = held.enter_context(cached_export(origin, recorded[TASK_PARAMETER], device))
    config.backend = read_config(exported).backend
    device.place(model.folder.name, config, config.backend, Model(exported).imports)
    config.parameters.MergeFrom(read_config(exported).parameters)
    set_records(config, version_records(exported, config), exported)
    link_model(model.folder, shown, config)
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


@contextmanager
def cached_export(
    origin: Origin, task: str, device: Device, *, trust_remote_code: bool = False
) -> Iterator[Path]:
    """Yield the model's folder. No other process deletes it before the block ends."""

    def build(repository: Path) -> None:
        from fastnn_client._export.conversion import Unfaithful
        from fastnn_client._export.exporter import export_model

        options: dict[str, Any] = {"task": task, "trust_remote_code": trust_remote_code}
        try:
            export_model(origin.checkpoint, repository, format=device.format, **options)
        except Unfaithful:
            announce("No export answers as the checkpoint does, so transformers will run it")
            export_model(origin.checkpoint, repository, format="transformers", **options)

    repository = cached(_key(origin, task, device), build)
    with in_use(repository):
        _delete_others(repository)
        yield repository / origin.model_name


def cached_merge(adapter: Path, trust_remote_code: bool) -> Path:
    """The checkpoint that a LoRA adapter's folder stands for."""
    from fastnn_client._export.adapters import base_of, save_merged

    name, place = plain_name(adapter.name), hashlib.sha256(bytes(adapter)).hexdigest()[:12]
    state = f"{fingerprint(adapter.rglob('*'))}-{base_of(adapter)[1].revision[:12]}"
    folder = cached(
        f"merged/{name}-{place}/{state}",
        lambda new: save_merged(adapter, new / name, trust_remote_code),
    )
    _delete_others(folder)
    return folder / name


def _delete_others(folder: Path) -> None:
    """Each save of a training run would otherwise leave another copy of the weights."""
    for other in folder.parent.glob("[!.]*"):
        if other != folder:
            delete_unused(other)


def is_exported(origin: Origin, task: str, device: Device) -> bool:
    return (cache_folder() / _key(origin, task, device)).is_dir()


def _key(origin: Origin, task: str, device: Device) -> str:
    wanted = f"{origin.checkpoint} {task} {device.format} {_RECIPE}"
    identity = hashlib.sha256(wanted.encode()).hexdigest()
    return f"exports/{origin.model_name}-{identity[:12]}/{origin.revision}"

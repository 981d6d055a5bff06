"""What `--model` means without `--url`, and a private server for such models."""

import difflib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError, require_extra
from fastnn_client._export.config import (
    ModelConfig,
    parameters_of,
    read_config,
    set_records,
    version_numbers,
    version_records,
    write_config,
)
from fastnn_client._export.origin import (
    Origin,
    UnknownCheckpoint,
    find_origin,
    fingerprint,
    hint_in,
    is_adapter,
    plain_name,
    tasks_of,
)
from fastnn_client._protocol.served_model import (
    CHECKPOINT_FOLDER,
    CHECKPOINT_PARAMETER,
    read_record,
)
from fastnn_client._serving.devices import Device
from fastnn_client._serving.distribution import check_platform
from fastnn_client._serving.interpreters import find_interpreter
from fastnn_client._serving.local import COMPLETE_CONFIGS, LocalTriton
from fastnn_client._serving.repository import (
    BUNDLED,
    cached_export,
    cached_merge,
    is_exported,
    link_model,
    model_names,
)
from fastnn_client.processors._table import EXPORTED_AS


@dataclass(frozen=True)
class LocalModel:
    """A model that a private server can run.

    Attributes:
        name: Its name on that server.
        task: The task that it records or that its checkpoint is for, if known.
        checkpoint: The Hub id or folder that it comes from, if known.
        source: A Triton model folder, an ONNX file, or a checkpoint.
        version: The version to serve, of a Triton model folder.
    """

    name: str
    task: str | None
    checkpoint: str | None
    source: Path | Origin
    version: int | None = None


def find_model(
    name: str,
    task: str | None = None,
    *,
    version: str | int | None = None,
    prefer_bundled: bool = False,
    trust_remote_code: bool = False,
) -> LocalModel:
    """Look up a bundled name, a Hub id, a checkpoint folder, a Triton model folder or an ONNX file.

    `task` chooses what a checkpoint is served for. Without it, a checkpoint that suits several
    tasks is an error, unless `prefer_bundled` lets the one that needs no export win.
    """
    bundled = model_names(BUNDLED)
    path = BUNDLED / name if name in bundled else Path(name).expanduser().absolute()
    if is_adapter(path):
        name = str(path := cached_merge(path.resolve(), trust_remote_code))
    if _is_model_folder(path):
        return _from_model_folder(path, version)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return _from_onnx_file(path, task and EXPORTED_AS.get(task, task))
    if path.is_file():
        raise InputError(f"{name} is a file, and not a .onnx one: give the model's folder")
    if path.is_dir() and not (path / "config.json").is_file():
        if inside := [one for one in model_names(path) if _is_model_folder(path / one)]:
            raise InputError(f"{name} is a repository: name a model, as in {Path(name, inside[0])}")
        raise InputError(
            f"{name} has no config.json, as a checkpoint has, and no config.pbtxt or version, as "
            f"a Triton model folder has{hint_in(path)}"
        )
    try:
        origin = find_origin(name)
    except UnknownCheckpoint as error:
        close = difflib.get_close_matches(name, bundled, n=1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        raise InputError(
            f"{error}.{hint} The bundled models are {', '.join(bundled)}; a model on a running "
            "server needs --url"
        ) from None
    task = EXPORTED_AS.get(task, task) if task else _choose_task(origin, prefer_bundled)
    return LocalModel(origin.model_name, task, origin.checkpoint, origin)


def _is_model_folder(path: Path) -> bool:
    has_version = bool(version_numbers(path)) and not (path / "config.json").is_file()
    return has_version or (path / "config.pbtxt").is_file()


def _from_model_folder(folder: Path, asked: str | int | None) -> LocalModel:
    config, versions = read_config(folder), version_numbers(folder)
    version = None
    if asked and versions:
        if str(asked) not in map(str, versions):
            listed = ", ".join(map(str, versions))
            raise InputError(f"{folder} has no version {asked}. It has: {listed}")
        version = int(asked)
    records = version_records(folder, config)
    record = records.get(version or max(versions, default=0)) or read_record(
        parameters_of(config), ""
    )
    name = plain_name(folder.resolve().name)
    return LocalModel(name, record.task, record.checkpoint, folder, version)


def _from_onnx_file(file: Path, task: str | None) -> LocalModel:
    """Optimum writes the file into its checkpoint's folder, and the Hub keeps it in `onnx/`."""
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    folders = [file.parent / CHECKPOINT_FOLDER, file.parent]
    folders += [file.parents[1]] if file.parent.name == "onnx" else []
    for folder in folders:
        if (folder / "config.json").is_file():
            origin = find_origin(folder)
            suited = [] if task else tasks_of(origin.facts)
            task = suited[0] if len(suited) == 1 else task
            return LocalModel(plain_name(file.stem), task, origin.checkpoint, file)
    return LocalModel(plain_name(file.stem), task, None, file)


def _choose_task(origin: Origin, prefer_bundled: bool) -> str:
    tasks = origin.tasks()
    if prefer_bundled:
        return next(filter(origin.bundled_model, tasks), tasks[0])
    if len(tasks) > 1:
        raise InputError(f"{origin.checkpoint} suits {' and '.join(tasks)}: choose one with --task")
    return tasks[0]


@contextmanager
def serve_model(
    model: str | LocalModel,
    *,
    task: str | None = None,
    version: str | int | None = None,
    **options: Any,
) -> Iterator[tuple[LocalTriton, str]]:
    """Serve whatever `find_model` knows. Yields the server and the model's name there."""
    if isinstance(model, str):
        model = find_model(model, task, version=version, prefer_bundled=True)
    with serve_models([model], **options) as (server, names):
        yield server, names[0]


@contextmanager
def serve_models(
    models: Sequence[LocalModel], *, trust_remote_code: bool = False, **options: Any
) -> Iterator[tuple[LocalTriton, list[str]]]:
    """Serve several on one server, which takes `options`. Yields it and their names there."""
    # An export is not worth its wait on a machine where the server cannot run.
    check_platform()
    find_interpreter(options.get("python"))
    device, names = Device.find(options.get("device", "cpu")), [model.name for model in models]
    if len(set(names)) == len(names) and all(m.source == BUNDLED / m.name for m in models):
        with LocalTriton(models=names, **options) as server:
            yield server, names
        return
    with tempfile.TemporaryDirectory(prefix="fastnn-models-") as temporary, ExitStack() as held:
        repository, names = Path(temporary), []
        for model in models:
            name = model.name
            while (repository / name).exists():
                name += "-2"
            source, link = model.source, repository / name
            if isinstance(source, Origin):
                assert model.task is not None
                _add_checkpoint(source, model.task, link, device, trust_remote_code, held)
            elif source.is_file():
                _add_onnx_file(source, link)
            else:
                _add_model_folder(source, link, model.version)
            names.append(name)
        if all(isinstance(model.source, Origin) for model in models):
            options["server_args"] = [COMPLETE_CONFIGS]
        with LocalTriton(repository, **options) as server:
            yield server, names


def _add_checkpoint(
    origin: Origin, task: str, link: Path, device: Device, trust_remote_code: bool, held: ExitStack
) -> None:
    # The cache is asked first, as the task's recipe imports torch.
    bundled = None if is_exported(origin, task, device) else origin.bundled_model(task)
    if bundled:
        config = read_config(BUNDLED / bundled)
        config.parameters[CHECKPOINT_PARAMETER].string_value = origin.checkpoint
        record = replace(read_record(parameters_of(config), 1), revision=origin.commit)
        set_records(config, {1: replace(record, weights=origin.revision)}, link)
        link_model(BUNDLED / bundled, link, config)
    else:
        export = cached_export(origin, task, device, trust_remote_code=trust_remote_code)
        link_model(held.enter_context(export), link)


def _add_model_folder(folder: Path, link: Path, version: int | None) -> None:
    config = read_config(folder)
    if config.name:
        config.name = link.name
    if version:
        config.version_policy.specific.versions[:] = [version]
    if not folder.is_relative_to(BUNDLED):
        _record_weights(config, folder)
    link_model(folder, link, None if config == read_config(folder) else config)
    for step in config.ensemble_scheduling.step:
        needed = folder.resolve().parent / step.model_name
        if needed.is_dir() and not (link.parent / needed.name).exists():
            _add_model_folder(needed, link.parent / needed.name, None)


def _add_onnx_file(file: Path, link: Path) -> None:
    require_extra("serve", "serving an ONNX file", "onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(file, format="protobuf", load_external_data=False).graph
    except DecodeError as error:
        raise InputError(f"{file} is not an ONNX model: {error}") from None
    (version := link / "1").mkdir(parents=True)
    (version / "model.onnx").symlink_to(file)
    entries = (entry for weights in graph.initializer for entry in weights.external_data)
    for name in {entry.value.partition("/")[0] for entry in entries if entry.key == "location"}:
        if not (version / name).exists():
            (version / name).symlink_to(file.parent / name)
    config = read_config(link)
    config.backend = "onnxruntime"
    _record_weights(config, link)
    write_config(link, config)


def _record_weights(config: ModelConfig, folder: Path) -> None:
    """A resumed run must notice other weights under the same name and version."""
    records = version_records(folder, config)
    for number, record in records.items():
        weights = record.weights or fingerprint((folder / str(number)).iterdir())
        records[number] = replace(record, weights=weights)
    set_records(config, records, folder)

"""Describes an exported model to Triton, and moves it into a repository in one step."""

import copy
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import SoftFileLock, Timeout
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._export.cache import announce
from fastnn_client._export.config import (
    ModelConfig,
    check_format,
    read_config,
    set_records,
    version_numbers,
    version_records,
    write_config,
)
from fastnn_client._export.conversion import Converted
from fastnn_client._protocol.served_model import (
    CHECKPOINT_PARAMETER,
    FORMAT_PARAMETER,
    FORMAT_VERSION,
    TASK_PARAMETER,
    TOKENIZER_PARAMETER_PREFIX,
    VersionRecord,
)

_SECONDS_FOR_LOCK = 30
_LABELS_FILE = "labels.txt"
_SERVED_VERSIONS = 2  # so that a new one can be compared with the last
_CPU = model_config_pb2.ModelInstanceGroup.KIND_CPU
_OUR_PARAMETER = re.compile(
    r'^parameters \{\n  key: "fastnn_\w+"\n  value \{\n    string_value: .*\n  \}\n\}\n', re.M
)


def describe(
    backend: str,
    converted: Converted,
    max_batch_size: int,
    record: VersionRecord,
    packed: str | None,
) -> ModelConfig:
    # No name, so that the folder can be renamed.
    config = model_config_pb2.ModelConfig(backend=backend, max_batch_size=max_batch_size)
    # No kind, so each GPU gets one. On a CPU, the default of two would fight for the same cores.
    group = config.instance_group.add(count=1)
    if converted.needs_cpu:
        group.kind = _CPU
        announce("The trace needs some tensors on the CPU, so its config says KIND_CPU")
    for entries, ports in ((config.input, converted.inputs), (config.output, converted.outputs)):
        for port in ports:
            if "__" in port.name and backend == "pytorch":
                raise InputError(f"Triton reads the __ in {port.name} as a position: rename it")
            dims = port.shape[1:] if max_batch_size else port.shape
            entry = entries.add(name=port.name, data_type=f"TYPE_{port.datatype}", dims=dims or [1])
            if record.labels and (port.name, dims) == ("logits", (len(record.labels),)):
                entry.label_filename = _LABELS_FILE
            if not dims:  # Triton's way to say one number per row
                entry.reshape.SetInParent()
    if max_batch_size:
        config.dynamic_batching.SetInParent()
    config.version_policy.latest.num_versions = _SERVED_VERSIONS
    if packed:
        key = f"{TOKENIZER_PARAMETER_PREFIX}{record.tokenizer_files}"
        config.parameters[key].string_value = packed
    return config


def next_version(folder: Path, asked: int | None) -> int:
    check_format(folder)
    taken = version_numbers(folder)
    if asked is None:
        return max(taken, default=0) + 1
    if asked < 1:
        raise InputError(f"a version is a number from 1 up, not {asked}")
    if asked in taken:
        raise InputError(f"{folder} already has version {asked}, which is never overwritten")
    return asked


def publish(
    files: Path, config: ModelConfig, record: VersionRecord, folder: Path, version: int | None
) -> int:
    """Move `files` in as a version of the model `folder`, and give its number."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as temporary:
        (staged := Path(temporary, "model")).mkdir()
        moved = Path(shutil.move(files, temporary))  # perhaps a slow copy, so not under the lock
        with _locked(folder):
            version = next_version(folder, version)
            is_first = not folder.exists() or not any(folder.iterdir())
            old = config if is_first else read_config(folder)
            new = _with_version(folder, old, config, version, record)
            if is_first and _names_labels_file(new):
                lines = (" ".join(label.splitlines()) + "\n" for label in record.labels or ())
                target = folder if folder.exists() else staged
                (target / _LABELS_FILE).write_text("".join(lines), encoding="utf-8")
            if not folder.exists():
                write_config(staged, new)
                moved.rename(staged / str(version))
                staged.rename(folder)
                return version
            if is_first or new != old:  # first, so that no version is served without its record
                _write_keeping_comments(staged, new, old, folder)
                (staged / "config.pbtxt").replace(folder / "config.pbtxt")
            if _names_labels_file(old) and not _names_labels_file(new):
                announce(
                    f"Its versions differ in their labels, so {_LABELS_FILE} is no longer used"
                )
            moved.rename(folder / str(version))
            return version


def _names_labels_file(config: ModelConfig) -> bool:
    return any(port.label_filename == _LABELS_FILE for port in config.output)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two exports would take one number, and each would drop the other's record from the config."""
    file = folder.with_name(f".{folder.name}.lock")
    try:
        with SoftFileLock(file, timeout=_SECONDS_FOR_LOCK):  # this kind leaves no file behind
            yield
    except Timeout:
        raise FastNNError(f"another export holds {file}: if none is running, delete it") from None


def _with_version(
    folder: Path, old: ModelConfig, described: ModelConfig, version: int, record: VersionRecord
) -> ModelConfig:
    """All versions share one config, whose edits are kept."""
    if _signature(old) != _signature(described):
        raise InputError(
            f"{folder} holds a model with another format, inputs or outputs, and its versions "
            "share one config: export under another name"
        )
    records, new = version_records(folder, old), copy.deepcopy(old)
    if not new.HasField("version_policy") and records and records[max(records)].format == 2:
        new.version_policy.CopyFrom(described.version_policy)
    if any(other.labels not in (None, record.labels) for other in records.values()):
        for port in new.output:  # Triton has one such file for all versions
            if port.label_filename == _LABELS_FILE:
                port.ClearField("label_filename")
    # Only format 2 names a folder of this machine.
    records = {n: x if x.format == 2 else replace(x, folder=None) for n, x in records.items()}
    records[version] = record
    if described.HasField("ensemble_scheduling"):
        new.ensemble_scheduling.CopyFrom(described.ensemble_scheduling)
        new.max_batch_size = min(new.max_batch_size, described.max_batch_size)
    if version == max(records):
        for key, value in (
            (TASK_PARAMETER, record.task),
            (CHECKPOINT_PARAMETER, record.checkpoint),
        ):
            new.parameters.pop(key, None)
            if value:
                new.parameters[key].string_value = value
    new.parameters[FORMAT_PARAMETER].string_value = str(FORMAT_VERSION)
    new.parameters.MergeFrom(described.parameters)
    set_records(new, records, folder)
    if any(group.kind == _CPU for group in described.instance_group):
        for group in new.instance_group or [new.instance_group.add(count=1)]:
            group.kind = _CPU
            group.ClearField("gpus")
    return new


def _write_keeping_comments(
    staged: Path, config: ModelConfig, old: ModelConfig, folder: Path
) -> None:
    """Change only our own lines in the user's text, where that gives the right config."""
    if (current := folder / "config.pbtxt").is_file():
        ours = {key: value for key, value in config.parameters.items() if key.startswith("fastnn_")}
        text = _OUR_PARAMETER.sub("", current.read_text(encoding="utf-8")).rstrip() + "\n"
        if not _names_labels_file(config):
            text = re.sub(rf' *label_filename: "{_LABELS_FILE}"\n', "", text)
        added = model_config_pb2.ModelConfig(parameters=ours)
        if config.version_policy != old.version_policy:
            added.version_policy.CopyFrom(config.version_policy)
        text += text_format.MessageToString(added)
        (staged / "config.pbtxt").write_text(text, encoding="utf-8")
        if read_config(staged) == config:
            return
    write_config(staged, config)


def _signature(config: ModelConfig) -> object:
    ports = [
        (port.name, port.data_type, list(port.dims)) for port in (*config.input, *config.output)
    ]
    return config.backend, config.max_batch_size > 0, ports

"""Describes an exported model to Triton, and moves it into a repository in one step."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tritonclient.grpc import model_config_pb2

from fastnn_client._export.config import (
    FORMAT_VERSION,
    ModelConfig,
    check_format,
    parameters_of,
    read_config,
    write_config,
)
from fastnn_client._export.conversion import Port
from fastnn_client._values.config_keys import CHECKPOINT_PARAMETER, FORMAT_PARAMETER, TASK_PARAMETER
from fastnn_client._values.errors import InputError

_ORIGIN = (CHECKPOINT_PARAMETER, TASK_PARAMETER)


def describe(
    backend: str,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    max_batch_size: int,
    origin: Mapping[str, str | None],
) -> ModelConfig:
    # No name, so that the folder can be renamed.
    config = model_config_pb2.ModelConfig(backend=backend, max_batch_size=max_batch_size)
    # No kind, so each GPU gets one. On a CPU, the default of two would fight for the same cores.
    config.instance_group.add(count=1)
    for entries, ports in ((config.input, inputs), (config.output, outputs)):
        for port in ports:
            if "__" in port.name and backend == "pytorch":
                raise InputError(f"Triton reads the __ in {port.name} as a position: rename it")
            dims = port.shape[1:] if max_batch_size else port.shape
            entry = entries.add(name=port.name, data_type=_datatype(port), dims=dims or [1])
            if not dims:  # Triton's way to say one number per row
                entry.reshape.SetInParent()
    if max_batch_size:
        config.dynamic_batching.SetInParent()
    for key, value in {**origin, FORMAT_PARAMETER: str(FORMAT_VERSION)}.items():
        if value:
            config.parameters[key].string_value = value
    return config


def _datatype(port: Port) -> str:
    name = "BF16" if port.dtype == torch.bfloat16 else str(port.dtype).removeprefix("torch.")
    datatype = "TYPE_" + name.replace("float", "fp").upper()
    if datatype not in model_config_pb2.DataType.keys():  # noqa: SIM118 - not a dict
        raise InputError(f"{port.name} is {port.dtype}, for which Triton has no type")
    return datatype


def next_version(folder: Path, asked: int | None) -> int:
    check_format(folder)
    taken = [int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()]
    if asked is None:
        return max(taken, default=0) + 1
    if asked < 1:
        raise InputError(f"a version is a number from 1 up, not {asked}")
    if asked in taken:
        raise InputError(f"{folder} already has version {asked}, which is never overwritten")
    return asked


def publish(files: Path, config: ModelConfig, folder: Path, version: int | None) -> None:
    """Move `files` in as a version of the model `folder`. A rename cannot replace a version."""
    version = next_version(folder, version)
    updated = _for_new_version(folder, config, version)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as temporary:
        staged = Path(temporary, "model")
        staged.mkdir()
        shutil.move(files, staged / str(version))
        if updated is not None:
            write_config(staged, updated)
        if not folder.exists():
            staged.rename(folder)
            return
        (staged / str(version)).rename(folder / str(version))
        if updated is not None:
            (staged / "config.pbtxt").replace(folder / "config.pbtxt")


def _for_new_version(folder: Path, new: ModelConfig, version: int) -> ModelConfig | None:
    """All versions share one config, whose edits are kept. `None` if it can stay as it is."""
    if not folder.exists() or not any(folder.iterdir()):
        return new
    old = read_config(folder)
    if _signature(old) != _signature(new):
        raise InputError(
            f"{folder} holds a model with another format, inputs or outputs, and its versions "
            "share one config: export under another name"
        )
    before, after = parameters_of(old), parameters_of(new)
    if all(before.get(key) == after.get(key) for key in _ORIGIN):
        return None
    # Clients take the tokenizer and labels from the config, for every version that is served.
    if old.HasField("version_policy") or version < next_version(folder, None):
        raise InputError(
            f"{folder} would serve versions from different checkpoints, and its config can record "
            "only one: export under another name"
        )
    for key in _ORIGIN:
        old.parameters.pop(key, None)
        if key in after:
            old.parameters[key].string_value = after[key]
    return old


def _signature(config: ModelConfig) -> object:
    ports = [
        (port.name, port.data_type, list(port.dims)) for port in (*config.input, *config.output)
    ]
    return config.backend, config.max_batch_size > 0, ports

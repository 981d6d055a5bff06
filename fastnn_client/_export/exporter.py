"""A checkpoint or a module in, a model folder that Triton serves out."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from fastnn_client._errors import InputError, require_extra
from fastnn_client._export import in_memory
from fastnn_client._export.cache import announce
from fastnn_client._export.config import read_config
from fastnn_client._export.conversion import convert
from fastnn_client._export.origin import Origin, find_origin
from fastnn_client._export.pretrained import load_weights, without_load_report
from fastnn_client._export.publishing import describe, next_version, publish
from fastnn_client._export.signature import Flattened
from fastnn_client._export.task_outputs import flatten_for_task
from fastnn_client._export.version_folder import keep_checkpoint, save_record
from fastnn_client._export.writers import FORMATS, quietly
from fastnn_client._protocol.served_model import CHECKPOINT_FOLDER, FORMAT_VERSION, VersionRecord
from fastnn_client.processors._table import check_task, processor_class
from fastnn_client.processors.checkpoints import fetch_without_weights
from fastnn_client.processors.dummy_inputs import dummy_main_input
from fastnn_client.processors.heads import Head


def export_model(
    model: torch.nn.Module | str | os.PathLike[str],
    repository: str | os.PathLike[str],
    *,
    name: str | None = None,
    example: object = None,
    task: str | None = None,
    format: Literal["onnx", "torchscript"] = "onnx",
    version: int | None = None,
    max_batch_size: int | None = None,
    output_names: Sequence[str] | None = None,
    free_axes: Mapping[str, Sequence[int]] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a complete model folder for Triton, checked against the original.

    The folder appears whole or not at all, and no version is ever overwritten. Each version of a
    transformers model keeps its own labels, and its own tokenizer or image settings.

    Args:
        model: A Hub id, a checkpoint folder, or any module. A module is left as it was.
        repository: The model repository, which is created if need be.
        name: The model's name on the server. Left out, that of the checkpoint or of the class.
        example: A batch that the module takes: a tensor, a tuple or a mapping. A transformers
            model needs none.
        task: What the model is for. Left out, a transformers model's class tells.
        format: ONNX, or a TorchScript trace.
        version: The version to write. Left out, the next one.
        max_batch_size: The most rows in one forward pass. Left out, the task's usual number,
            mostly 32. 0 is for a model whose first axis is not a batch of independent rows.
        output_names: The outputs to keep, of those that the module names; or a name for each.
        free_axes: For each input, the axes after the first whose size may vary. Left out, every
            axis at which the module takes another size.
        trust_remote_code: Run the Python code that comes with the checkpoint.

    Returns:
        The model's folder.

    Raises:
        InputError: The checkpoint, the example or an option is wrong.
        FastNNError: The model cannot be converted, or its export gives other answers.
    """
    if format not in FORMATS:
        raise InputError(f"'{format}' is not a format: choose {' or '.join(FORMATS)}")
    if format == "onnx":
        require_extra("serve", "exporting to ONNX", "onnx", "onnxruntime", "onnxscript")
    if max_batch_size is not None and max_batch_size < 0:
        raise InputError(f"max_batch_size is 0 or more, not {max_batch_size}")
    # A model in memory that has other labels by now takes only its tokenizer from its origin.
    origin: Origin | None
    saved_as: Origin | None
    if isinstance(model, torch.nn.Module):
        model = in_memory.unwrapped(model)
        if example is None and not in_memory.is_transformers(model):
            raise InputError("exporting a module needs a batch that it takes: pass example=")
        origin = in_memory.origin_of(model)
        saved_as = origin if origin and in_memory.has_labels_of(model, origin) else None
        task = check_task(task) if task else in_memory.task_of(model, origin, example)
    elif isinstance(model, str | os.PathLike):
        origin = saved_as = find_origin(model)
        task = origin.export_task(task)
    else:
        raise InputError(f"a {type(model).__name__} is neither a torch module nor a checkpoint")
    if name is None:
        name = saved_as.model_name if saved_as else type(model).__name__.strip("_").lower()
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a model: use letters, digits, '_', '-' and '.'")
    folder = Path(repository).expanduser() / name
    next_version(folder, version)  # refuse before the slow part
    recipe = processor_class(task).head if task else Head()
    if max_batch_size is None:
        max_batch_size = recipe.max_batch_size
    record = VersionRecord(
        format=FORMAT_VERSION,
        task=task and (processor_class(task).task or task),
        checkpoint=saved_as.checkpoint if saved_as else None,
        revision=saved_as.commit if saved_as else None,
    )

    announce(f"Exporting {record.checkpoint or name} as {FORMATS[format].file} and checking it")
    config = None
    if not isinstance(model, torch.nn.Module):
        assert origin is not None and task is not None
        model = _load(origin, task, format, trust_remote_code)
    elif in_memory.is_transformers(model):
        config = in_memory.config_of(model)
    with in_memory.for_inference(model) as module, tempfile.TemporaryDirectory() as temporary:
        (files := Path(temporary, "version")).mkdir()
        if in_memory.is_transformers(module):
            record = replace(record, architecture=type(module).__name__)
            record = _keep_checkpoint(files, record, origin, config, trust_remote_code)
            checkpoint = str(files / CHECKPOINT_FOLDER) if origin else None
            if example is None:
                make_example = recipe.dummy_inputs if recipe.auto_class else dummy_main_input
                example, usual_axes = make_example(module, checkpoint)
                free_axes = usual_axes if free_axes is None else free_axes
            flattened = _flatten(module, recipe, checkpoint, example, output_names, folder)
        else:
            flattened = Flattened(module, example).keep(output_names)
        converted = convert(
            flattened, FORMATS[format], files, batched=max_batch_size > 0, free_axes=free_axes
        )
        if record.settings:
            record = save_record(files, record)
        described = describe(FORMATS[format].backend, converted, max_batch_size)
        publish(files, described, record, folder, version)
    return folder


def _flatten(
    model: torch.nn.Module,
    recipe: Head,
    checkpoint: str | None,
    example: object,
    asked: Sequence[str] | None,
    folder: Path,
) -> Flattened:
    if not recipe.auto_class:
        flattened = Flattened(model, example)
        return flattened.keep(asked or flattened.tensor_outputs)
    wrapper = recipe.wrap(model, checkpoint).eval()
    earlier = [port.name for port in read_config(folder).output]
    return flatten_for_task(
        model, wrapper, example, usual=recipe.outputs, asked=asked, earlier=earlier
    )


def _load(origin: Origin, task: str, format: str, trust_remote_code: bool) -> torch.nn.Module:
    model: Any = load_weights(origin, task, trust_remote_code)
    if format == "onnx":  # the fused kernel is spelt out with extra steps, which only cost time
        with quietly():
            model.set_attn_implementation("eager")
    module: torch.nn.Module = model
    return module


def _keep_checkpoint(
    files: Path,
    record: VersionRecord,
    origin: Origin | None,
    config: Mapping[str, Any] | None,
    trust_remote_code: bool,
) -> VersionRecord:
    with without_load_report():
        source = None
        if origin:
            source = fetch_without_weights(origin.checkpoint, origin.commit, trust_remote_code)
        record = keep_checkpoint(files, record, source, config, trust_remote_code)
    if origin and find_origin(origin.checkpoint, origin.commit).revision != origin.revision:
        raise InputError(
            f"{origin.checkpoint} was written to while it was read, so its weights and labels may "
            "not belong together: export it again"
        )
    return record

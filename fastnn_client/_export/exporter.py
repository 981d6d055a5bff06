"""A checkpoint or a module in, a model folder that Triton serves out."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch

from fastnn_client._export.cache_folder import announce
from fastnn_client._export.conversion import convert
from fastnn_client._export.formats import FORMATS, quietly
from fastnn_client._export.origin import Origin, find_origin, tasks_of
from fastnn_client._export.pretrained import load_model
from fastnn_client._export.publishing import describe, next_version, publish
from fastnn_client._export.signature import Flattened
from fastnn_client._values.config_keys import CHECKPOINT_PARAMETER, TASK_PARAMETER
from fastnn_client._values.errors import InputError
from fastnn_client._values.extras import require_extra
from fastnn_client.processors._shared.export_recipe import CheckpointFacts, ExportRecipe
from fastnn_client.processors._table import check_task, processor_class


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

    The folder appears whole or not at all, and no version is ever overwritten.

    Args:
        model: A Hub id, a checkpoint folder, or any module. A module is left as it was.
        repository: The model repository, which is created if need be.
        name: The model's name on the server. Left out, that of the checkpoint or of the class.
        example: A batch that the module takes: a tensor, a tuple or a mapping. A transformers
            model needs none.
        task: What the model is for. Left out, a transformers model's class tells.
        format: ONNX, or a TorchScript trace.
        version: The version to write. Left out, the next one.
        max_batch_size: The most rows in one forward pass. Left out, 32, or 4 for object
            detection. 0 is for a model whose first axis is not a batch of independent rows.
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
    origin: Origin | None
    if isinstance(model, torch.nn.Module):
        origin, task = _origin_of(model), check_task(task) if task else _task_of(model)
        if example is None and not (task and _is_transformers(model)):
            raise InputError("exporting a module needs a batch that it takes: pass example=")
    elif isinstance(model, str | os.PathLike):
        origin = find_origin(model)
        task = origin.export_task(task)
    else:
        raise InputError(f"a {type(model).__name__} is neither a torch module nor a checkpoint")
    checkpoint = origin.checkpoint if origin else None
    if name is None:
        name = origin.model_name if origin else type(model).__name__.strip("_").lower()
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a model: use letters, digits, '_', '-' and '.'")
    folder = Path(repository).expanduser() / name
    next_version(folder, version)  # refuse before the slow part
    recipe = processor_class(task).export_recipe if task else ExportRecipe()
    if max_batch_size is None:
        max_batch_size = recipe.max_batch_size

    announce(f"Exporting {checkpoint or name} as {FORMATS[format].file} and checking it")
    if not isinstance(model, torch.nn.Module):
        loaded: Any = load_model(model, task, trust_remote_code)
        if format == "onnx":  # the fused kernel is spelt out with extra steps, which only cost time
            with quietly():
                loaded.set_attn_implementation("eager")
        model = loaded
    with _for_inference(model) as module, tempfile.TemporaryDirectory() as temporary:
        exported = module
        if task and _is_transformers(module):
            output_names = output_names or recipe.outputs
            if example is None:
                example, usual_axes = recipe.dummy_inputs(module, checkpoint)
                free_axes = usual_axes if free_axes is None else free_axes
            exported = recipe.wrap(module, checkpoint).eval()
        files = Path(temporary, "version")
        files.mkdir()
        inputs, outputs = convert(
            Flattened(exported, example, output_names),
            FORMATS[format],
            files,
            batched=max_batch_size > 0,
            free_axes=free_axes,
        )
        parameters = {TASK_PARAMETER: task, CHECKPOINT_PARAMETER: checkpoint}
        config = describe(FORMATS[format].backend, inputs, outputs, max_batch_size, parameters)
        publish(files, config, folder, version)
    return folder


def _is_transformers(model: torch.nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def _task_of(model: Any) -> str | None:
    if not _is_transformers(model):
        return None
    facts = CheckpointFacts(type(model).__name__, model.config.to_dict(), lambda _: False)
    recipes = {task: processor_class(task).export_recipe for task in tasks_of(facts)}
    return next((task for task in recipes if not recipes[task].bundled_model(facts)), None)


def _origin_of(model: Any) -> Origin | None:
    """The checkpoint that a model was loaded from, unless its head has other labels by now."""
    if _is_transformers(model) and model.name_or_path:
        with suppress(InputError):
            origin = find_origin(model.name_or_path)
            labels = {str(index): label for index, label in model.config.id2label.items()}
            if origin.config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"}) == labels:
                return origin
    return None


@contextmanager
def _for_inference(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    while isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    if any(tensor.device.type != "cpu" for tensor in (*model.parameters(), *model.buffers())):
        model = copy.deepcopy(model).cpu()
    modes = {part: part.training for part in model.modules()}
    try:
        yield model.eval()
    finally:
        for part, training in modes.items():
            part.training = training

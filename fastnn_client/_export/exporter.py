"""A checkpoint or a module in, a model folder that Triton serves out."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from fastnn_client._errors import InputError, require_extra
from fastnn_client._export import end_to_end, in_memory, raw_text, sources, version_files
from fastnn_client._export.cache import announce
from fastnn_client._export.config import read_config, version_numbers
from fastnn_client._export.conversion import Converted, Unfaithful, convert, make_smaller
from fastnn_client._export.precision import chosen_precision
from fastnn_client._export.publishing import describe, next_version, publish
from fastnn_client._export.shapes import longest_input
from fastnn_client._export.signature import Flattened, is_transformers
from fastnn_client._export.task_outputs import Teaching, flatten_for_task
from fastnn_client._export.writers import FORMATS, without_load_report
from fastnn_client._protocol.served_model import CHECKPOINT_FOLDER, FORMAT_VERSION, VersionRecord
from fastnn_client.processors._table import EXPORTED_AS, TASKS, processor_class
from fastnn_client.processors.dummy_inputs import dummy_main_input
from fastnn_client.processors.heads import Head


def export_model(
    model: torch.nn.Module | str | os.PathLike[str],
    repository: str | os.PathLike[str],
    *,
    name: str | None = None,
    example: object = None,
    task: str | None = None,
    format: Literal["onnx", "torchscript", "transformers"] = "onnx",
    version: int | None = None,
    max_batch_size: int | None = None,
    output_names: Sequence[str] | None = None,
    free_axes: Mapping[str, Sequence[int]] | None = None,
    trust_remote_code: bool = False,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    with_tokenizer: bool = False,
    top_k: int | None = None,
    hidden_states: Sequence[int] = (),
) -> Path:
    """Write a complete model folder for Triton, checked against the original.

    The folder appears whole or not at all, and no version is ever overwritten. Each version of a
    transformers model keeps its own labels, and its own tokenizer or image settings.

    Args:
        model: A Hub id, the folder of a checkpoint or a LoRA adapter, or any module, such as a
            `SentenceTransformer` or a `PeftModel`. A module is left as it was.
        repository: The model repository, which is created if need be.
        name: The model's name on the server. Left out, that of the checkpoint or of the class.
        example: A batch that the module takes: a tensor, a tuple or a mapping. A transformers
            model needs none.
        task: What the model is for. Left out, a transformers model's class tells.
        format: ONNX, or a TorchScript trace. `transformers` keeps a checkpoint as it is, which
            only the local Triton can serve.
        version: The version to write. Left out, the next one.
        max_batch_size: The most rows in one forward pass. Left out, the task's usual number,
            mostly 32. 0 is for a model whose first axis is not a batch of independent rows.
        output_names: The outputs to keep, of those that the module names; or a name for each.
        free_axes: For each input, the axes after the first whose size may vary. Left out, every
            axis at which the module takes another size.
        trust_remote_code: Run the Python code that comes with the checkpoint.
        dtype: `fp16` halves the weights. Inputs and outputs keep their types.
        quantize: `int8` makes linear layers and embeddings a quarter of their size.
        with_tokenizer: Add the model `NAME-text`, which takes raw text and gives answers.
        top_k: Give `top_ids` and `top_logprobs`, this many of each, in place of `logits`.
        hidden_states: Also give these layers' states, as `hidden_state_N`. -1 is the last.

    Returns:
        The model's folder.

    Raises:
        InputError: The checkpoint, the example or an option is wrong.
        FastNNError: The model cannot be converted, or its export gives other answers.

    Examples:
        >>> from fastnn_client import export_model
        >>> export_model(torch.nn.Linear(4, 2), "models", example=torch.rand(3, 4)).as_posix()
        'models/linear'
    """
    if format not in FORMATS:
        raise InputError(f"'{format}' is not a format: choose {' or '.join(FORMATS)}")
    if format == "onnx":
        require_extra("serve", "exporting to ONNX", "onnx", "onnxruntime", "onnxscript")
    if max_batch_size is not None and max_batch_size < 0:
        raise InputError(f"max_batch_size is 0 or more, not {max_batch_size}")
    precision, teaching = chosen_precision(dtype, quantize, format), Teaching(top_k, hidden_states)
    is_usual = example is None and not (output_names or teaching) and free_axes is None
    with tempfile.TemporaryDirectory() as temporary:
        task = task and EXPORTED_AS.get(task, task)
        source = sources.find_source(model, Path(temporary, "in"), task, example, trust_remote_code)
        if format == "transformers" and not (is_usual and source.module is None):
            raise InputError("the format transformers is for a checkpoint with its usual outputs")
        folder = Path(repository).expanduser() / _checked_name(name or source.name)
        is_newest = next_version(folder, version) > max(version_numbers(folder), default=0)
        if with_tokenizer and not is_newest:
            raise InputError("only a model's newest version can take raw text")
        kind = processor_class(source.task) if source.task else None
        head = kind.head if kind else Head()
        if max_batch_size is None:
            # What cannot be traced often reads its padding too.
            max_batch_size = 1 if format == "transformers" else head.max_batch_size

        announce(f"Exporting {source.shown or folder.name} as {format} and checking it")
        (files := Path(temporary, "version")).mkdir()
        with without_load_report():
            saved = source.origin.files(trust_remote_code) if source.origin else None
        checkpoint = str(saved) if saved else None
        with source.opened(format, trust_remote_code) as module:
            record, packed = _keep_checkpoint(source, module, head, saved, files, trust_remote_code)
            if record.architecture and example is None:
                make_example = head.dummy_inputs if head.auto_class else dummy_main_input
                kept = str(files / CHECKPOINT_FOLDER) if saved else None
                example, usual_axes = make_example(module, kept)
                free_axes = usual_axes if free_axes is None else free_axes
            earlier = [port.name for port in read_config(folder).output]
            flattened = flatten_for_task(
                module, head, checkpoint, example, output_names, earlier, teaching
            )
            longest = longest_input(module)
            try:
                converted = convert(
                    flattened, FORMATS[format], files, max_batch_size > 0, free_axes, longest
                )
            except Unfaithful as error:
                raise Unfaithful(f"{error}. {_way_out(source, format)}") from error.__cause__
            record = _with_signature(record, module, flattened, converted, max_batch_size > 0)
            processor, batches = None, converted.batches
            if kind and checkpoint and source.task in TASKS and is_usual and max_batch_size:
                with without_load_report():
                    own = replace(record, folder=str(files))
                    if processor := end_to_end.processor_of(kind, converted, own, packed):
                        batches = end_to_end.check_answers(
                            processor, flattened, converted, checkpoint
                        )
        if precision:
            moved = make_smaller(files / FORMATS[format].file, precision, converted, batches)
            record = replace(record, precision=precision, difference=moved)
        if saved and format == "transformers":
            version_files.keep_weights(files, saved)
            settings = {"task": source.task, "trust_remote_code": trust_remote_code}
            (files / FORMATS[format].file).write_text(json.dumps(settings), encoding="utf-8")
        source.require_unchanged()
        ensemble = None
        if with_tokenizer or (is_newest and raw_text.has_ensemble(folder)):
            ensemble = raw_text.Ensemble.prepare(processor, Path(temporary, "text"))
        record = version_files.save_record(files, record)
        described = describe(FORMATS[format].backend, converted, max_batch_size, record, packed)
        number = publish(files, described, record, folder, version)
        if ensemble:
            ensemble.publish(folder, number, record)
    return folder


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a model: use letters, digits, '_', '-' and '.'")
    return name


def _keep_checkpoint(
    source: sources.Source,
    module: Any,
    head: Head,
    saved: Path | None,
    files: Path,
    trust_remote_code: bool,
) -> tuple[VersionRecord, str | None]:
    commit = source.saved_as.commit if source.saved_as else None
    record = VersionRecord(
        format=FORMAT_VERSION,
        task=source.task and (head.name or processor_class(source.task).task or source.task),
        checkpoint=source.saved_as.checkpoint if source.saved_as and commit else None,
        revision=commit,
    )
    if not is_transformers(module):
        return record, None
    record = replace(record, architecture=type(module).__name__)
    config = None if source.module is None else in_memory.config_of(module)
    with without_load_report():
        return version_files.keep_checkpoint(files, record, saved, config, trust_remote_code)


def _with_signature(
    record: VersionRecord, original: Any, module: Flattened, converted: Converted, batched: bool
) -> VersionRecord:
    """Record where the served model is called, or answers, otherwise than the original."""
    flat = [port.name for port in converted.outputs if batched and len(port.shape) == 1]
    return replace(
        record,
        absent_inputs=module.absent_inputs(original),
        returns=None if record.architecture else module.returns,
        added_axis=[*flat, *module.scalars],
    )


def _way_out(source: sources.Source, format: str) -> str:
    if source.module is None:
        return (
            "The local Triton can run it with transformers: give the checkpoint as --model, or "
            "export it with --format transformers"
        )
    other = "torchscript" if format == "onnx" else "onnx"
    return f"Try the format {other}, or fix its sizes with free_axes, or serve it as a Python model"

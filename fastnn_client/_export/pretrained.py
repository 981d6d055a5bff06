"""Loads a transformers checkpoint as the module that is exported."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._export.adapters import as_origin
from fastnn_client._export.origin import IN_PYTHON, NEEDS_CODE, Origin, require_known_class
from fastnn_client._export.writers import without_load_report
from fastnn_client.processors._table import processor_class

# What stock classes leave unread in checkpoints of their own: pretraining's heads, and buffers.
_LEFT_OVER = re.compile(
    r"(^|\.)(pooler|lm_head|cls|quantizer|project_q|project_hid|mtp)\."
    r"|(num_batches_tracked|position_ids|inv_freq|masked_bias|attn\.bias|masked_spec_embed)$"
)


def load_model(
    checkpoint: str | os.PathLike[str], task: str | None = None, trust_remote_code: bool = False
) -> torch.nn.Module:
    """The module that an export of a checkpoint or an adapter holds."""
    with tempfile.TemporaryDirectory() as scratch:
        origin = as_origin(checkpoint, Path(scratch), trust_remote_code)
        task = origin.export_task(task)
        model = load_weights(origin, task, trust_remote_code)
        return processor_class(task).head.wrap(model, str(origin.files(trust_remote_code))).eval()


def load_weights(origin: Origin, task: str, trust_remote_code: bool) -> torch.nn.Module:
    """Load a checkpoint in FP32 and eval mode. It must have just the weights that the class has."""
    require_known_class(origin, trust_remote_code)
    checkpoint, head = origin.checkpoint, processor_class(task).head
    try:
        with without_load_report():
            model, report = _load(origin, task, trust_remote_code)
    except Exception as error:  # each architecture and file format raises its own
        if "trust_remote_code" in str(error):
            raise InputError(f"{checkpoint} {NEEDS_CODE}") from None
        reason = str(error).strip().partition("\nModel type should be")[0]
        if reason.startswith("Unrecognized configuration class"):
            if head.suits(origin.facts):  # only by its name, as a classifier of audio does
                raise origin.without_task() from error
            reason = f"it is a {origin.architecture}, which is not supported for that task"
        raise InputError(f"{checkpoint} could not be loaded for {task}: {reason}") from error
    unused = head.unused_weights
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(
            f"{checkpoint}, a {origin.architecture}, was not trained for {task}: "
            f"it lacks the weights {', '.join(missing[:4])}"
        )
    is_own_class = type(model).__name__ == origin.architecture
    # An encoder is taken from under any head, also by sentence-transformers.
    loses_head = head.unused_heads and (not is_own_class or origin.has_file("modules.json"))
    is_other = origin.config.get("architectures") and head.classes and not head.suits(origin.facts)
    if is_other and not is_own_class:
        head.wrap(model, None)  # which may know better why not
        raise InputError(f"{checkpoint}, a {origin.architecture}, was not trained for {task}")
    extra = sorted(key for key in report["unexpected_keys"] if not _LEFT_OVER.search(key))
    if extra and not loses_head:
        raise InputError(
            f"{checkpoint} has the weights {', '.join(extra[:4])}, which a {type(model).__name__} "
            f"does not use, so the export would be another model. {IN_PYTHON}"
        )
    module: torch.nn.Module = model.eval()
    return module


def _load(origin: Origin, task: str, trust_remote_code: bool) -> Any:
    import transformers

    loader, options = processor_class(task).head.loader(origin.facts)
    with torch.random.fork_rng(devices=[]):  # the caller may be training
        return getattr(transformers, loader).from_pretrained(
            origin.checkpoint,
            revision=origin.commit or "main",
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )

"""Loads a transformers checkpoint as the module that is exported."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._export.origin import Origin, find_origin
from fastnn_client._export.writers import quietly
from fastnn_client.processors._table import processor_class


def load_model(
    checkpoint: str | os.PathLike[str], task: str | None = None, trust_remote_code: bool = False
) -> torch.nn.Module:
    """The module that an export of the checkpoint holds."""
    origin = find_origin(checkpoint)
    task = origin.export_task(task)
    model = load_weights(origin, task, trust_remote_code)
    return processor_class(task).head.wrap(model, origin.checkpoint).eval()


def load_weights(origin: Origin, task: str, trust_remote_code: bool) -> torch.nn.Module:
    """Load a checkpoint in FP32 and eval mode. Weights that it lacks are an error, not random."""
    checkpoint = origin.checkpoint
    try:
        with without_load_report():
            model, report = _load(origin, task, trust_remote_code)
    except Exception as error:  # each architecture and file format raises its own
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{checkpoint} needs its own Python code to load. Read that code, and if you "
                "trust it, pass --trust-remote-code (trust_remote_code=True)"
            ) from None
        reason = str(error).strip().partition("\nModel type should be")[0]
        if reason.startswith("Unrecognized configuration class"):
            reason = f"it is a {origin.architecture}, which is not supported for that task"
        raise InputError(f"{checkpoint} could not be loaded for {task}: {reason}") from error
    unused = processor_class(task).head.unused_weights
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(
            f"{checkpoint}, a {origin.architecture}, was not trained for {task}: "
            f"it lacks the weights {', '.join(missing[:4])}"
        )
    module: torch.nn.Module = model.eval()
    return module


def _load(origin: Origin, task: str, trust_remote_code: bool) -> Any:
    import transformers

    loader, options = processor_class(task).head.loader(origin.facts)
    return getattr(transformers, loader).from_pretrained(
        origin.checkpoint,
        revision=origin.commit or "main",
        dtype=torch.float32,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **options,
    )


@contextmanager
def without_load_report() -> Iterator[None]:
    """What transformers would report is checked here."""
    from transformers.utils import logging

    # Downloads keep their progress bars; mapping weights takes a moment and needs none.
    set_hook = getattr(
        logging, "set_tqdm_hook", lambda hook: None
    )  # transformers 4 has no such bar
    with quietly():
        hook = set_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
        try:
            yield
        finally:
            set_hook(hook)

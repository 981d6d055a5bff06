"""What is to be exported: a checkpoint or a module in memory, its task, and its files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._export import adapters, in_memory
from fastnn_client._export.origin import Origin, find_origin
from fastnn_client._export.pretrained import load_weights
from fastnn_client._export.signature import is_transformers, twin
from fastnn_client._export.writers import quietly, without_load_report
from fastnn_client.processors._table import check_task


@dataclass(frozen=True)
class Source:
    """A model to export.

    Attributes:
        module: The model, if it is in memory.
        origin: The checkpoint that has its tokenizer.
        saved_as: The same, unless the model has other labels by now.
        shown: What the user called it, if it is a checkpoint.
    """

    module: torch.nn.Module | None
    task: str | None
    origin: Origin | None
    saved_as: Origin | None
    shown: str = ""

    @property
    def name(self) -> str:
        own = type(self.module).__name__.strip("_").lower()
        return self.saved_as.model_name if self.saved_as else own

    @contextmanager
    def opened(self, format: str, trust_remote_code: bool) -> Iterator[torch.nn.Module]:
        """The model on the CPU in eval mode. One in memory is left as it was."""
        if self.module is not None:
            with in_memory.for_inference(self.module) as module:
                yield twin(module)
            return
        assert self.origin and self.task
        model: Any = load_weights(self.origin, self.task, trust_remote_code)
        if format == "onnx":  # the fused kernel is spelt out with extra steps, which only cost time
            with quietly():
                model.set_attn_implementation("eager")
        yield model

    def require_unchanged(self) -> None:
        origin = self.origin
        if origin and find_origin(origin.checkpoint, origin.commit).revision != origin.revision:
            raise InputError(
                f"{origin.checkpoint} was written to while it was read, so its weights and labels "
                "may not belong together: export it again"
            )


def find_source(
    model: Any, scratch: Path, task: str | None, example: object, trust_remote_code: bool
) -> Source:
    """What has no checkpoint of its own yet gets one in `scratch`."""
    if isinstance(model, str | os.PathLike):
        origin = adapters.as_origin(model, scratch, trust_remote_code)
        return Source(None, origin.export_task(task), origin, origin, os.fspath(model))
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"a {type(model).__name__} is neither a torch module nor a checkpoint")
    model = in_memory.unwrapped(model)
    # A subclass with a `forward` of its own is a module like any other.
    maker = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    library = maker.__module__.partition(".")[0]
    if library == "sentence_transformers" and hasattr(model, "prompts"):
        with without_load_report():
            model.save(
                str(saved := scratch / type(model).__name__.lower()), create_model_card=False
            )
        origin = adapters.as_origin(saved, scratch / "merged", trust_remote_code)
        return Source(None, origin.export_task(task), origin, origin)
    if library == "peft" and is_transformers(model.get_base_model()):
        model = adapters.merged(model)
    if example is None and not is_transformers(model):
        raise InputError("exporting a module needs a batch that it takes: pass example=")
    loaded = in_memory.origin_of(model)
    saved_as = loaded if loaded and in_memory.has_labels_of(model, loaded) else None
    task = check_task(task) if task else in_memory.task_of(model, loaded, example)
    return Source(model, task, loaded, saved_as)

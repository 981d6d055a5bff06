"""What a module in memory tells of its task and its checkpoint, and running it unharmed."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._export.origin import Origin, find_origin, tasks_of
from fastnn_client._export.signature import Flattened
from fastnn_client._export.signature import is_transformers as is_transformers
from fastnn_client.processors._table import processor_class
from fastnn_client.processors.dummy_inputs import dummy_tokens
from fastnn_client.processors.heads import CheckpointFacts

_UNNAMED = {"0": "LABEL_0", "1": "LABEL_1"}  # the default, which a saved config leaves out


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)  # what torch.compile wraps
    return model if compiled is None else unwrapped(compiled)


def config_of(model: Any) -> dict[str, Any]:
    return {**json.loads(model.config.to_json_string()), "architectures": [type(model).__name__]}


def task_of(model: Any, origin: Origin | None, example: object) -> str | None:
    if not is_transformers(model):
        return None
    has_file = origin.has_file if origin else lambda _: False
    facts = CheckpointFacts(type(model).__name__, model.config.to_dict(), has_file)
    for task in tasks_of(facts):
        recipe = processor_class(task).head
        if recipe.bundled_model(facts):
            continue
        if example is None and recipe.dummy_inputs is not dummy_tokens:
            return task
        with for_inference(model) as module, suppress(InputError):
            # By its name, a class that needs more than tokens may pass for a text encoder.
            batch = dummy_tokens(module, None)[0] if example is None else example
            # Unless a task is named, the model's own outputs are not replaced by others.
            own = Flattened(module, batch).available
            if set(recipe.outputs) & set(own) or recipe.wrap(module, None) is module:
                return task
    return None


def origin_of(model: Any) -> Origin | None:
    """The checkpoint that a model was loaded from, unless it has other tokens by now."""
    if is_transformers(model) and model.name_or_path:
        with suppress(InputError):
            origin = find_origin(model.name_or_path, getattr(model.config, "_commit_hash", None))
            size = getattr(model.config, "vocab_size", None)
            if origin.config.get("vocab_size", size) == size:
                return origin
    return None


def has_labels_of(model: Any, origin: Origin) -> bool:
    saved = origin.config.get("id2label", _UNNAMED)
    return bool(saved == config_of(model).get("id2label", _UNNAMED))


@contextmanager
def for_inference(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if any(tensor.device.type != "cpu" for tensor in (*model.parameters(), *model.buffers())):
        model = copy.deepcopy(model).cpu()
    modes = {part: part.training for part in model.modules()}
    try:
        yield model.eval()
    finally:
        for part, training in modes.items():
            part.training = training

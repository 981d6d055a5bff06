"""Chooses what a model's export gives: its own outputs, its task's, or those of a teacher."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._export.cache import announce
from fastnn_client._export.signature import Flattened, is_transformers
from fastnn_client.processors.heads import Head

_TOP = ("top_ids", "top_logprobs")
_STATE = "hidden_state_"


@dataclass(frozen=True)
class Teaching:
    """What a student needs of a teacher, made from the teacher's own outputs."""

    top_k: int | None
    layers: Sequence[int]

    def __bool__(self) -> bool:
        return self.top_k is not None or bool(self.layers)

    def __call__(self, outputs: dict[str, Any]) -> dict[str, Any]:
        outputs = dict(outputs)
        if self.top_k is not None:
            if (logits := outputs.pop("logits", None)) is None:
                raise InputError(f"top_k needs logits, and the model gives {', '.join(outputs)}")
            if not 0 < self.top_k <= logits.shape[-1]:
                raise InputError(f"top_k runs from 1 to {logits.shape[-1]} here, not {self.top_k}")
            top = logits.float().log_softmax(logits.dim() - 1).topk(self.top_k)
            outputs |= dict(zip(_TOP, (top.indices, top.values), strict=True))
        if self.layers and not (states := outputs.pop("hidden_states", None)):
            raise InputError("the model gives no hidden_states, as a transformers model does")
        for layer in self.layers:
            if not -len(states) <= layer < len(states):
                raise InputError(f"the hidden states run from 0 to {len(states) - 1}, not {layer}")
            # A copy, as ONNX gives a tensor only one name.
            outputs[f"{_STATE}{layer % len(states)}"] = states[layer] * 1
        return outputs


def flatten_for_task(
    model: Any,
    head: Head,
    checkpoint: str | None,
    example: object,
    asked: Sequence[str] | None,
    earlier: Sequence[str],
    teaching: Teaching,
) -> Flattened:
    """The module to export.

    Args:
        model: The model itself, which is exported where its head adds nothing that is wanted.
        head: That of its task.
        checkpoint: The folder with its settings.
        example: A batch. A head's wrapper that does not take all of it is not used.
        asked: The user's `output_names`.
        earlier: The outputs of the model's other versions, with which this one shares a config.
        teaching: What to derive from its outputs.
    """
    if not is_transformers(model):
        return Flattened(model, example, derive=teaching).keep(asked)
    if teaching.layers:
        model.config.output_hidden_states = True
    if not head.auto_class:
        flattened = Flattened(model, example, derive=teaching)
        return flattened.keep(asked or flattened.tensor_outputs)
    wrapper = head.wrap(model, checkpoint).eval()
    usual = getattr(wrapper, "usual_outputs", head.outputs)
    modules = _candidates(model, wrapper, example, teaching)
    if teaching:
        taught = [name for name in modules[-1].available if name.startswith((*_TOP, _STATE))]
        usual, earlier = (*dict.fromkeys([*usual, "logits"]), *taught), ()
    if asked:
        for module in modules:
            if set(asked) <= set(module.available):
                return module.keep(asked)
        given = list(dict.fromkeys(name for module in modules for name in module.available))
        # Renaming would pass one output off as another that the processor knows.
        if absent := [name for name in asked if name in head.outputs and name not in given]:
            raise InputError(f"the model gives {given}, and no {absent[0]}")
        if set(asked) & (set(given) - set(modules[0].available)):
            return modules[-1].keep(asked)
        return next((m for m in modules if len(m.available) == len(asked)), modules[-1]).keep(asked)
    names = [name for name in usual if name in modules[-1].available]
    for module in modules:
        if earlier and set(earlier) <= set(module.available):
            if left_out := [name for name in names if name not in earlier]:
                announce(f"Leaving out {', '.join(left_out)}, which the other versions lack")
            return module.keep(earlier)
    if not names:  # a subclass that returns a tuple, or has names of its own
        fits = wrapper is model and len(modules[0].available) == len(usual)
        return modules[0].keep(usual if fits else None)
    return modules[-1].keep(names)


def _candidates(
    model: torch.nn.Module, wrapper: torch.nn.Module, example: object, teaching: Teaching
) -> list[Flattened]:
    try:
        bare = Flattened(model, example, derive=teaching)
    except InputError:
        if wrapper is model:
            raise
        return [Flattened(wrapper, example, derive=teaching)]
    if wrapper is not model:
        with suppress(InputError):
            wrapped = Flattened(wrapper, example, list(bare.example), teaching)
            if list(wrapped.example) == list(bare.example):
                return [bare, wrapped]
    return [bare]

"""Chooses between a transformers model's own outputs and those that its task's wrapper gives."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fastnn_client._errors import InputError
from fastnn_client._export.cache import announce
from fastnn_client._export.signature import Flattened


def flatten_for_task(
    model: torch.nn.Module,
    wrapper: torch.nn.Module,
    example: object,
    *,
    usual: Sequence[str],
    asked: Sequence[str] | None,
    earlier: Sequence[str],
) -> Flattened:
    """The module to export.

    Args:
        model: The model itself, which is exported where the wrapper adds nothing that is wanted.
        wrapper: What the task's recipe made of it.
        example: A batch. A wrapper that does not take all of it is not used.
        usual: The outputs that the task reads, of which the model may give only some.
        asked: The user's `output_names`.
        earlier: The outputs of the model's other versions, with which this one shares a config.
    """
    modules = _candidates(model, wrapper, example)
    if asked:
        for module in modules:
            if set(asked) <= set(module.available):
                return module.keep(asked)
        given = list(dict.fromkeys(name for module in modules for name in module.available))
        # Renaming would pass one output off as another that the processor knows.
        if absent := [name for name in asked if name in usual and name not in given]:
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
    model: torch.nn.Module, wrapper: torch.nn.Module, example: object
) -> list[Flattened]:
    try:
        bare = Flattened(model, example)
    except InputError:
        if wrapper is model:
            raise
        return [Flattened(wrapper, example)]
    if wrapper is not model:
        with suppress(InputError):
            wrapped = Flattened(wrapper, example, order=list(bare.example))
            if list(wrapped.example) == list(bare.example):
                return [bare, wrapped]
    return [bare]

"""Finds the axes that a module leaves free, and makes batches of other shapes to check it on."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._export.signature import Batch, Flattened, is_transformers
from fastnn_client.processors.checkpoints import position_limit

_LONG = 300
_UNSTATED_LENGTH = 2048
# Just past the window of Mistral and Phi-3; and further while attention takes under a gigabyte.
_AT_LEAST, _AT_MOST, _ATTENTION_SCORES = 4200, 8192, 2**28
Sizes = dict[tuple[str, int], int]  # for each free axis of an input, another size that works


def resized(batch: Batch, sizes: Sizes) -> Batch:
    """Repeat or cut the example's own values, as only those are known to be valid."""
    result = dict(batch)
    for (name, axis), size in sizes.items():
        result[name] = result[name].index_select(axis, torch.arange(size) % batch[name].shape[axis])
    return result


def with_rows(batch: Batch, rows: int) -> Batch:
    return resized(batch, {(name, 0): rows for name in batch})


def padded(batch: Batch) -> Batch:
    """Mask the end of the last row. A model may skip a mask of all ones, and its export with it."""
    result = dict(batch)
    for name in batch.keys() & {"attention_mask", "pixel_mask"}:
        mask = result[name] = batch[name].clone()
        mask[-1, ..., (mask.shape[-1] + 1) // 2 :] = 0
    return result


def mirrored(batch: Batch) -> Batch:
    """Other values, to reach the other side of a branch that a trace would have dropped."""
    return {k: -x if x.is_floating_point() and "mask" not in k else x for k, x in batch.items()}


def longest_input(model: Any) -> int | None:
    """The tokens at which a transformers model is checked: all that it takes, if memory allows."""
    if not is_transformers(model) or model.main_input_name != "input_ids":
        return None
    config = model.config.get_text_config()
    affordable = math.isqrt(_ATTENTION_SCORES // (getattr(config, "num_attention_heads", 1) or 1))
    return min(position_limit(config) or _UNSTATED_LENGTH, max(affordable, _AT_LEAST), _AT_MOST)


def lengthened(batch: Batch, sizes: Sizes, longest: int | None, batched: bool) -> list[Batch]:
    """Long sequences, as a model may change its ways past some window. Images would be huge."""
    names = [name for name, _ in sizes]
    if not names or len(set(names)) < len(names) or max(sizes.values()) > _LONG:
        return []
    batches = [padded(resized(batch, dict.fromkeys(sizes, _LONG)))]
    if longest:
        row = with_rows(batch, 1) if batched else batch
        batches.append(resized(row, dict.fromkeys(sizes, longest)))
    return batches


def runs(module: Flattened, batch: Batch) -> bool:
    try:
        module.run(batch)
    except Exception:  # a module may refuse a shape in any way
        return False
    return True


def free_sizes(
    module: Flattened, batch: Batch, first_axis: int, asked: Mapping[str, Sequence[int]] | None
) -> Sizes:
    """Try each axis at other sizes: first with its like in other inputs, then all of its size."""
    axes = [(name, axis) for name, x in batch.items() for axis in range(first_axis, x.dim())]
    if asked is not None:
        wanted = [(name, axis) for name in asked for axis in asked[name] if axis >= first_axis]
        if unknown := [axis for axis in wanted if axis not in axes]:
            raise InputError(f"free_axes has {unknown[0]}, but the inputs are {_shapes(batch)}")
        axes = wanted
    sizes: Sizes = {}
    for by_position in (True, False):
        groups = defaultdict(list)
        for name, axis in axes:
            size = batch[name].shape[axis]
            if size > 1 and (name, axis) not in sizes:
                groups[size, axis if by_position else None].append((name, axis))
        for (size, _), group in groups.items():
            for other in (2 * size + 1, 2 * size, size + 1, max(size // 2, 1)):
                trial = sizes | dict.fromkeys(group, other)
                if runs(module, resized(batch, trial)):
                    sizes = trial
                    break
    if asked is not None and (fixed := [axis for axis in axes if axis not in sizes]):
        name, axis = fixed[0]
        raise InputError(
            f"axis {axis} of {name} cannot be free: the model fails at other sizes, "
            "or the example's size is 1"
        )
    return sizes


def _shapes(batch: Batch) -> str:
    return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.items())

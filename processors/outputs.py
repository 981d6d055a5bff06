"""Finding a model's outputs by name, and dealing them out to rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastnn_client import InputError
from fastnn_client.processors.rows import Array


def add_batch_axis(value: Any) -> Any:
    """One row's output as a batch of that row alone."""
    return (
        value[None]
        if hasattr(value, "ndim") and not isinstance(value, str | bytes)
        else np.array([value], dtype=object)
    )


def require_batch_axis(outputs: Mapping[str, Any], rows: int) -> None:
    """Refuse outputs that cannot be dealt out to the rows."""
    for name, value in outputs.items():
        if value.shape[:1] != (rows,):
            raise InputError(
                f"output {name!r} has shape {list(value.shape)}, but the batch has {rows} rows"
            )


def split_outputs(outputs: Mapping[str, Any], rows: int) -> list[dict[str, Any]]:
    """Give each row its own slice of every output."""
    require_batch_axis(outputs, rows)
    return [{name: value[row] for name, value in outputs.items()} for row in range(rows)]


def output_name(available: Collection[str], *names: str, or_only: bool = False) -> str | None:
    """The model's name for the first of `names` that it has, TorchScript's `name__0` included.

    With `or_only`, a model's only output is taken whatever its name.
    """
    for name in names:
        for key in available:
            if name in (key, key.rpartition("__")[0]):
                return key
    return next(iter(available)) if or_only and len(available) == 1 else None


def outputs_named(available: Sequence[str], *names: str) -> Sequence[str]:
    """The model's names for all of `names`. If it lacks one, all, for an error to list."""
    found = [key for name in names if (key := output_name(available, name))]
    return found if len(found) == len(names) else available


def find_output(outputs: Mapping[str, Any], *names: str, or_only: bool = False) -> Any:
    """The output that `output_name` chooses."""
    if (key := output_name(outputs, *names, or_only=or_only)) is not None:
        return outputs[key]
    raise InputError(
        f"expected an output named {' or '.join(map(repr, names))}, but the model gives "
        f"{', '.join(outputs)}; name the right one with FastNNClient(..., "
        f"output_names={{{names[0]!r}: ...}}) or --output-name {names[0]}=NAME"
    )


def as_floats(output: Any) -> torch.Tensor:
    """The output as float32 on the CPU."""
    if not isinstance(output, torch.Tensor):
        raise InputError(f"expected numbers from the model, but it gives {output.dtype} values")
    return output.detach().to("cpu", torch.float32)


def require_numbers(output: torch.Tensor) -> torch.Tensor:
    """The output as float32 on the CPU. NaN is refused, as it would decode to some answer."""
    output = as_floats(output)
    refuse_nan(output.numpy())
    return output


def refuse_nan(values: Array) -> None:
    if np.isnan(values).any():
        raise InputError("the model gave NaN for it")


def has_token_axis(name: str, output: Any, width: int) -> bool:
    """Whether one row's output has an entry for each token. Class scores may be as many."""
    shape = getattr(output, "shape", ())
    per_token = len(shape) > 1 or name.startswith(("start_logits", "end_logits"))
    return per_token and shape[:1] == (width,)


def as_one_row(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs for a single row, which some models give without a batch axis."""
    return {name: v if v.shape[:1] == (1,) else v[None] for name, v in outputs.items()}


def same_outputs(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether class scores choose the same classes, and other numbers are close."""

    def same(name: str, ours: Any, theirs: Any) -> bool:
        if ours.shape != theirs.shape or not isinstance(ours, torch.Tensor):
            return bool(np.array_equal(ours, theirs))
        if "logits" in name and ours.shape[-1:] > (1,):
            return torch.equal(ours.argmax(-1).cpu(), theirs.argmax(-1).cpu())
        return torch.allclose(as_floats(ours), as_floats(theirs), 1e-3, 1e-3)

    return all(name in first and same(name, first[name], second[name]) for name in second)


def largest_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> float | None:
    """Over the numbers that both have. A NaN counts as infinite."""
    gaps = []
    for name in first.keys() & second.keys():
        ours, theirs = first[name], second[name]
        if isinstance(ours, torch.Tensor) and ours.shape == theirs.shape and ours.numel():
            ours, theirs = ours.cpu().double(), theirs.cpu().double()
            own = torch.where(ours == theirs, 0, ours - theirs).abs()
            gaps.append(float(own.nan_to_num(math.inf, math.inf).max()))
    return max(gaps, default=None)

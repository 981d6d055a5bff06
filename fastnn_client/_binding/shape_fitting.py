"""Fitting arrays to the shapes that a model declares."""

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client._protocol.messages import Tensor
from fastnn_client._protocol.spec import ModelSpec, TensorSpec

Shape = tuple[int, ...]


def fits(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (-1, size) for size, wanted in zip(shape, declared, strict=True)
    )


def fit_shapes(
    spec: ModelSpec, given: list[tuple[TensorSpec, Shape]]
) -> tuple[list[Shape], int | None, bool]:
    """The shape to send each input in, the number of rows, and whether a batch axis was added.

    A model without batching has `None` rows.
    """
    fitted = [_fit(spec, declared, shape) for declared, shape in given]
    if not spec.max_batch_size:
        return fitted, None, False

    batched = [
        (declared, shape, new)
        for (declared, shape), new in zip(given, fitted, strict=True)
        if shape and not declared.is_shape_tensor
    ]
    counts = {declared.name: new[0] for declared, _, new in batched}
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"the inputs differ in their number of rows: {listing}")
    rows = next(iter(counts.values()), 1)
    fitted = [
        new if shape or declared.is_shape_tensor else (rows, *new[1:])
        for (declared, shape), new in zip(given, fitted, strict=True)
    ]
    whole = any(len(shape) == len(new) for _, shape, new in batched)
    lifted = any(new == (1, *shape) and not _trails(d, shape) for d, shape, new in batched)
    return fitted, rows, not batched or (lifted and not whole)


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """Give a tensor the shape that `fit_shapes` chose. A scalar is repeated."""
    array = tensor.array
    if array.shape == shape:
        return tensor
    array = array.reshape(shape) if array.ndim else np.broadcast_to(array, shape)
    return Tensor(tensor.name, tensor.datatype, array)


def _trails(declared: TensorSpec, shape: Shape) -> bool:
    return declared.shape[-1:] == (1,) and fits((*shape, 1), declared.shape)


def _fit(spec: ModelSpec, declared: TensorSpec, shape: Shape) -> Shape:
    wanted = declared.shape
    if not spec.config_known and shape[:1] == (0,):
        # A batching model would never answer, and only the config tells whether this is one.
        raise InputError(f"input {declared} has no rows, and the model's config is not known")
    if fits(shape, wanted):
        return shape
    if not shape and fits(ones := (1,) * len(wanted), wanted):
        return ones
    if _trails(declared, shape):
        return (*shape, 1)
    if spec.max_batch_size and not declared.is_shape_tensor:
        if shape == (0,):
            return (0, *(max(size, 0) for size in wanted[1:]))
        if shape and fits((1, *shape), wanted):
            return (1, *shape)
    raise InputError(f"input {declared.name!r} must have shape {list(wanted)}, got {list(shape)}")

"""Rows, and the padded batches that are made of them."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate, pairwise
from operator import iadd
from typing import Any, TypeVar

import numpy as np
import torch

from fastnn_client._errors import InputError

T = TypeVar("T")
Array = np.ndarray[Any, Any]


class Row(dict[str, Any]):
    """One row of a batch: the model's inputs by name, without a batch axis.

    Args:
        inputs: Arrays, tensors, lists, numbers or strings.
        context: What decoding needs, such as offsets or an image's size. It is never sent.
        length: The row's tokens, for grouping. Left out, it is the length of `input_ids`, if any.
        truncated: Whether some of the example was cut off to fit the model.

    Attributes:
        index: The position of the row's example, which the processor sets.
    """

    # Slots make a row cheaper to build. A caller may still set attributes of its own.
    __slots__ = ("__dict__", "context", "index", "length", "truncated")

    def __init__(
        self,
        inputs: Mapping[str, Any],
        *,
        context: Any = None,
        length: int | None = None,
        truncated: bool = False,
    ) -> None:
        self.update(inputs)
        self.context = context
        self.length = len(self.get("input_ids", ())) if length is None else length
        self.truncated = truncated
        self.index = 0


class Batch(dict[str, Any]):
    """A dict of padded tensors, for `client.request(batch)` or `model(**batch)`.

    Attributes:
        rows: The unpadded rows, with their context. They are no key, so they are never sent.
    """

    rows: Sequence[Row] = ()

    @property
    def indices(self) -> torch.Tensor:
        """For each row, the position of its example. An example's windows repeat it."""
        return torch.tensor([row.index for row in self.rows], dtype=torch.int64)

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "indices":
            raise KeyError(key)
        return self.indices


def stack(
    name: str, values: Sequence[Any], pad_value: float | None, shape: Sequence[int], left: bool
) -> Any:
    """Join one input of several rows, padded to `shape` or, on a free axis, to the longest."""
    if isinstance(values[0], str | bytes):
        strings = np.array(values, dtype=object)
        return strings[:, None] if tuple(shape) in ((1,), (-1,)) else strings
    arrays = [value if type(value) is np.ndarray else as_array(name, value) for value in values]
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1 and (pad_value is None or len({len(each) for each in shapes}) > 1):
        raise InputError(
            f"rows differ in the shape of {name!r} ({min(shapes)} and {max(shapes)}); to pad it, "
            "give it a value in the processor's `pad_values` and the same rank in each row"
        )
    sizes = [max(axis) for axis in zip(*shapes, strict=True)]
    if pad_value is not None and len(shape) == len(sizes):
        # A row wider than the model stays whole, and the client's shape check names it.
        sizes = [max(pair) for pair in zip(sizes, shape, strict=True)]
    if shapes == {tuple(sizes)}:
        joined = np.concatenate(arrays).reshape(len(arrays), *sizes) if sizes else np.array(arrays)
    else:
        joined = _pad(arrays, sizes, pad_value, left)
    return torch.from_numpy(joined) if joined.dtype.kind in "biuf" else joined


def _pad(arrays: Sequence[Array], sizes: Sequence[int], filler: Any, left: bool) -> Array:
    if len(sizes) == 1:
        flat = np.concatenate(arrays)
        real = np.arange(sizes[0]) < np.fromiter(map(len, arrays), np.intp, len(arrays))[:, None]
        padded = np.full(real.shape, filler, flat.dtype)
        padded[real[:, ::-1] if left else real] = flat
        return padded
    padded = np.full((len(arrays), *sizes), filler, np.result_type(*{a.dtype for a in arrays}))
    for own, array in zip(padded, arrays, strict=True):
        spans = zip(array.shape, sizes, strict=True)
        own[tuple(slice(size - n, size) if left else slice(n) for n, size in spans)] = array
    return padded


def as_array(name: str, value: Any) -> Array:
    """A tensor, a list or a number as an array."""
    try:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name!r} is not a rectangular array: {error}") from error
    # As torch does, so that a batch also fits a local model.
    python_floats = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if python_floats else array


def as_arrays(name: str, values: Sequence[Any]) -> list[Any]:
    """A new array for each value but None. Rows wait, and a source may reuse a buffer."""
    if all(type(value) is list and value and type(value[0]) is int for value in values):
        flat: list[Any] = reduce(iadd, values, [])
        # struct refuses what is no integer, in a quarter of the time that numpy takes to convert.
        with suppress(struct.error, TypeError):
            packed = bytearray(struct.pack(f"{len(flat)}q", *flat))
            return split_flat(np.frombuffer(packed, np.int64), map(len, values))
    return [None if value is None else as_array(name, value).copy() for value in values]


def split_flat(flat: Array, lengths: Iterable[int]) -> list[Array]:
    """Views of `flat`, one after another. They cost far less than an array each."""
    return [flat[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def pack(items: Iterable[T], fits: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """Cut `items` into runs, each as long as `fits` allows. An item too large alone goes alone."""
    run: list[T] = []
    for item in items:
        run.append(item)
        if len(run) > 1 and not fits(run):
            yield run[:-1]
            run = [item]
    if run:
        yield run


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

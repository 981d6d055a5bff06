"""Cutting a batch into requests that the server accepts, and joining their replies."""

import numpy as np
import torch

from fastnn_client._binding.binding import Bound
from fastnn_client._errors import InputError
from fastnn_client._protocol import limits
from fastnn_client._protocol.datatypes import NUMPY_TYPES, Array
from fastnn_client._protocol.messages import Reply, Tensor
from fastnn_client._protocol.outputs import to_torch
from fastnn_client._protocol.spec import ModelSpec

_HEADER_ROOM = 2**16
_LENGTH_PREFIX = 4


def split(bound: Bound, spec: ModelSpec, *, allowed: bool = True) -> list[tuple[Tensor, ...]]:
    """The inputs of each request, in order. Zero rows make no request."""
    rows, room = bound.rows, limits.MESSAGE_BYTES - _HEADER_ROOM
    if rows == 0:
        return []
    size = sum([wire_size(tensor) for tensor in bound.inputs])
    most = spec.max_batch_size or 1
    if size <= room and (rows is None or rows <= most):
        return [bound.inputs]

    excess = f"{size} bytes, where a message holds {room}"
    if rows is None:
        raise InputError(f"the batch has {excess}, and the model has no batch axis to split")
    if size <= room:
        excess = f"{rows} rows, where model {spec.name!r} takes {most}"
    if not allowed or spec.stateful or any(t.is_shape_tensor for t in spec.inputs + spec.outputs):
        raise InputError(
            f"the batch has {excess}, and a stream, a sequence or a shape tensor cannot be split"
        )

    ends = np.cumsum(np.sum([_row_sizes(tensor) for tensor in bound.inputs], axis=0))
    pieces, start = [], 0
    while start < rows:
        used = ends[start - 1] if start else 0
        stop = min(start + most, int(np.searchsorted(ends, used + room, side="right")))
        if stop == start:
            raise InputError(f"row {start} alone is larger than a message ({room} bytes)")
        pieces.append(tuple(t._replace(array=t.array[start:stop]) for t in bound.inputs))
        start = stop
    return pieces


def join(replies: list[Reply], pieces: list[tuple[Tensor, ...]]) -> Reply:
    """The reply that one request for all `pieces` would have had."""
    first = replies[0]
    found = [{tensor.name: tensor for tensor in reply.outputs} for reply in replies]
    advice = "Send at most max_batch_size rows at a time"
    if any(piece.keys() != found[0].keys() for piece in found):
        raise InputError(f"the batch was split, and its pieces gave different outputs. {advice}")
    joined = []
    for name, datatype, array in first.outputs:
        for piece, outputs in zip(pieces, found, strict=True):
            got, wanted = outputs[name], (len(piece[0].array), *array.shape[1:])
            if got.array.shape != wanted or got.datatype != datatype:
                raise InputError(
                    f"the batch was split, and output {name!r} cannot be joined: a piece gave "
                    f"{list(got.array.shape)} where {list(wanted)} was needed. {advice}"
                )
        joined.append(Tensor(name, datatype, _concatenate([f[name] for f in found])))
    return first._replace(outputs=tuple(joined))


def empty_reply(spec: ModelSpec, version: str, wanted: tuple[str, ...]) -> Reply:
    """The answer to a batch of zero rows."""
    outputs = tuple(
        Tensor(o.name, o.datatype, np.empty([max(n, 0) for n in o.shape], NUMPY_TYPES[o.datatype]))
        for o in spec.outputs
        if not wanted or o.name in wanted
    )
    return Reply(spec.name, version, outputs)


def without_batch_axis(reply: Reply, spec: ModelSpec) -> Reply:
    """Take off the axis that was added to a single example."""
    # Some backends answer with fewer axes than they declare; those have none to take off.
    ranks = {o.name: len(o.shape) for o in spec.outputs if not o.is_shape_tensor}
    outputs = tuple(
        tensor._replace(array=tensor.array[0, ...])
        if tensor.array.shape[:1] == (1,) and tensor.array.ndim == ranks.get(tensor.name)
        else tensor
        for tensor in reply.outputs
    )
    return reply._replace(outputs=outputs)


def wire_size(tensor: Tensor) -> int:
    array: Array = tensor.array
    if tensor.datatype == "BYTES":
        return _LENGTH_PREFIX * array.size + sum(map(len, array.ravel().tolist()))
    return array.nbytes


def _concatenate(tensors: list[Tensor]) -> Array | torch.Tensor:
    gpu = next((t.array.device for t in tensors if isinstance(t.array, torch.Tensor)), None)
    if gpu is None:
        return np.concatenate([tensor.array for tensor in tensors])
    return torch.cat([to_torch(tensor).to(gpu) for tensor in tensors])


def _row_sizes(tensor: Tensor) -> Array:
    rows = len(tensor.array)
    if tensor.datatype != "BYTES":
        return np.full(rows, tensor.array.nbytes // rows)
    return np.array(
        [wire_size(tensor._replace(array=tensor.array[i : i + 1])) for i in range(rows)]
    )

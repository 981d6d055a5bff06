"""The containers that a batch comes in."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fastnn_client._binding.arrays import to_host
from fastnn_client._binding.devices import finish_copies, lies_on
from fastnn_client._protocol.limits import NESTING_DEPTH


def unpack(batch: Any) -> Mapping[Any, Any] | tuple[Any, ...]:
    """A batch as values by name, or by position."""
    if isinstance(batch, (dict, Mapping)):
        return batch
    if isinstance(batch, (tuple, list)):
        return tuple(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return (batch,)


def is_data_frame(batch: Any) -> bool:
    """Whether it is one of pandas or polars, neither of which need be installed."""
    return any(kind.__name__ == "DataFrame" for kind in type(batch).__mro__)


def snapshot(batch: Any, gpu: torch.device | None = None) -> Any:
    """A copy for sending later, as the caller may refill its buffers in the meantime.

    Tensors on `gpu` stay there. Others come to the host.
    """
    if not isinstance(batch, dict | tuple) and is_data_frame(batch):
        return copy.deepcopy(batch)
    values = unpack(batch)
    if isinstance(values, tuple):
        return tuple(_copy(value, gpu) for value in values)
    return {name: _copy(value, gpu) for name, value in values.items()}


def _copy(value: Any, gpu: torch.device | None, depth: int = 0) -> Any:
    if gpu is not None and lies_on(value, gpu):
        value = value.detach().clone()
        finish_copies(gpu)
        return value
    if isinstance(value, torch.Tensor):
        return value if value.is_quantized else to_host(value)
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if isinstance(value, memoryview):
        return value.tobytes()
    if isinstance(value, list | tuple) and depth < NESTING_DEPTH:
        if set(map(type, value)) <= {bool, int, float, str, bytes}:
            return list(value)
        return [_copy(item, None, depth + 1) for item in value]
    return value

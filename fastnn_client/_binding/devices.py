"""Putting outputs on the client's device, and leaving tensors on a GPU that the server shares."""

from typing import Any

import torch

from fastnn_client._binding.arrays import to_array
from fastnn_client._errors import InputError
from fastnn_client._protocol.datatypes import TORCH_TYPES
from fastnn_client._protocol.messages import Tensor
from fastnn_client._protocol.outputs import Outputs

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def check_device(device: torch.device | str | int) -> torch.device:
    """The device, with its index. CUDA is not started, as a forked worker could then not use it."""
    try:
        wanted = torch.device(device)
        if wanted.type != "cuda" or torch.cuda.is_initialized():
            return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device {device!r} cannot be used here: {error}") from None
    index, count = wanted.index or 0, torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device {device!r} cannot be used here: torch sees {count} CUDA devices")
    return torch.device("cuda", index)


def lies_on(value: Any, gpu: torch.device | None) -> bool:
    """Whether it is an ordinary tensor there, with axes and elements."""
    if not (isinstance(value, torch.Tensor) and value.device == gpu):
        return False
    is_ordinary = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    return is_ordinary and value.dim() > 0 and value.numel() > 0


def cast_on_device(tensor: torch.Tensor, datatype: str) -> torch.Tensor | None:
    """The usual casts. `None` leaves it to the host, which knows the rest and the errors."""
    source, target = tensor.detach(), TORCH_TYPES.get(datatype)
    if source.dtype == target:
        return source
    if source.dtype in (torch.bool, *_SIGNED) and target in _SIGNED:
        cast = source.to(target)
        return cast if torch.equal(cast.to(source.dtype), source) else None
    if source.dtype in _FLOATS and target in (*_FLOATS, torch.float64):
        cast = source.to(target)
        return cast if torch.equal(cast.isinf(), source.isinf()) else None
    return None


def on_host(tensor: Tensor) -> Tensor:
    if isinstance(tensor.array, torch.Tensor):
        return tensor._replace(array=to_array(tensor.array, tensor.datatype))
    return tensor


def finish_copies(device: torch.device) -> None:
    """Wait for this thread's work there, which another thread or the server will read."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def move_to(outputs: Outputs, device: torch.device) -> None:
    for name, value in outputs.items():
        if isinstance(value, torch.Tensor):
            outputs._tensors[name] = value.to(device)
            finish_copies(value.device)


def hand_over(outputs: Outputs) -> Outputs:
    """Tell CUDA that the calling thread's stream will use outputs that a worker allocated.

    Otherwise a freed output could be given to the next reply while that stream still reads it.
    """
    for value in outputs.values():
        if isinstance(value, torch.Tensor) and value.is_cuda:
            value.record_stream(torch.cuda.current_stream(value.device))
    return outputs

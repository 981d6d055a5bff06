"""Putting outputs on the client's device."""

import torch

from fastnn_client._errors import InputError
from fastnn_client._protocol.outputs import Outputs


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


def move_to(outputs: Outputs, device: torch.device) -> None:
    for name, value in outputs.items():
        if isinstance(value, torch.Tensor):
            outputs._tensors[name] = value.to(device)


def hand_over(outputs: Outputs) -> Outputs:
    """Tell CUDA that the calling thread's stream will use outputs that a worker allocated.

    Otherwise a freed output could be given to the next reply while that stream still reads it.
    """
    for value in outputs.values():
        if isinstance(value, torch.Tensor) and value.is_cuda:
            value.record_stream(torch.cuda.current_stream(value.device))
    return outputs

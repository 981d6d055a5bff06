"""Regions of system or CUDA shared memory, named so that their owner can be found."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from fastnn_client._binding.devices import finish_copies
from fastnn_client._codecs.tensors import encode_tensor
from fastnn_client._protocol.messages import Placement, Tensor
from fastnn_client._protocol.outputs import to_torch

_FOLDER = Path("/dev/shm")
_RESERVED_BYTES = 256 * 2**20
_RESERVED_COPIES = 4
_HANDLE_BYTES = 64
_UNWRITTEN = 0xA5

_disowned: set[str] = set()


class Region:
    """Memory that a server can attach to.

    Attributes:
        memory: Its bytes: a `memoryview`, or a tensor on the GPU.
        fields: What the server needs to attach to it.
        is_proven: Whether the server is known to see this very memory.
    """

    def __init__(self, size: int) -> None:
        self.name = f"{_prefix()}{os.getpid()}_{secrets.token_hex(8)}"
        self.size, self.is_proven = size, True
        self.memory: Any = None
        self.fields: dict[str, Any] = {"name": self.name, "byte_size": size}

    def fill(
        self, inputs: Iterable[tuple[Tensor, Placement]], outputs: Iterable[Placement]
    ) -> None:
        """Make it ready for a request."""
        raise NotImplementedError

    def finish(self, outputs: Iterable[Placement]) -> None:
        """Make it ready for the next, once the outputs have been copied out."""

    def offered(self) -> None:
        """The server has attached to it by now, or never will."""


class Memory(Protocol):
    """A kind of shared memory.

    Attributes:
        service: How the names of its calls begin.
        fall_back_warning: With places for the server and the cause.
        is_on_gpu: If so it holds only numbers, and may not be freed while the server has it.
    """

    service: str
    fall_back_warning: str
    is_on_gpu: bool

    def allocate(self, size: int) -> Region | None:
        """`None` if there is no room now. Raises `OSError` if it cannot be used at all."""

    def free(self, name: str) -> None: ...


class SystemMemory:
    service, is_on_gpu = "SystemSharedMemory", False
    fall_back_warning = "no shared memory with %s, so using the socket: %s"

    def allocate(self, size: int) -> Region | None:
        """It leaves enough to the server, whose Python models copy tensors there."""
        total, _, free = shutil.disk_usage(_FOLDER)
        has_room = free - size >= max(_RESERVED_COPIES * size, min(total // 2, _RESERVED_BYTES))
        return _SystemRegion(size) if has_room else None

    def free(self, name: str) -> None:
        pass  # the system does, when its last holder lets go


class _SystemRegion(Region):
    """A file that only its owner can open, mapped into this process."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.fields |= {"key": f"/{self.name}", "offset": 0}
        descriptor = os.open(_FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Reserved now: a full /dev/shm would otherwise kill the process at a later write.
            os.posix_fallocate(descriptor, 0, size)
            self.memory = memoryview(mmap.mmap(descriptor, size))
        except BaseException:
            self.offered()
            raise
        finally:
            os.close(descriptor)

    def fill(
        self, inputs: Iterable[tuple[Tensor, Placement]], outputs: Iterable[Placement]
    ) -> None:
        for tensor, (_, _, memory) in inputs:
            if tensor.datatype == "BYTES":
                memory[:] = encode_tensor(tensor)
            else:  # one copy, whatever the strides
                np.ndarray(tensor.array.shape, tensor.array.dtype, memory)[...] = tensor.array

    def offered(self) -> None:
        """Once the server has it open, the file is not needed, and a crash must not leave it."""
        (_FOLDER / self.name).unlink(missing_ok=True)


class CudaMemory:
    """Allocated outside torch, whose own handles lead to a whole segment of its cache, or to none.

    Args:
        gpu: The GPU, as this process numbers it.
        servers_number: The same GPU, as the server does.
    """

    service, is_on_gpu = "CudaSharedMemory", True
    fall_back_warning = "no CUDA shared memory with %s, so using system shared memory: %s"

    def __init__(self, gpu: torch.device, servers_number: int) -> None:
        self._gpu, self._servers_number = gpu, servers_number
        self._pointers: dict[str, int] = {}

    def allocate(self, size: int) -> Region:
        region = _CudaRegion(size)
        self._pointers[region.name] = pointer = self._call("cudaMalloc", size)
        try:
            handle = self._call("cudaIpcGetMemHandle", pointer)
            layout = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
            region.memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))
        except (OSError, RuntimeError) as error:
            self.free(region.name)
            raise OSError(error) from None
        raw_handle = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)
        region.fields |= {"raw_handle": raw_handle, "device_id": self._servers_number}
        return region

    def free(self, name: str) -> None:
        if (pointer := self._pointers.pop(name, None)) is not None:  # else it is an orphan
            with contextlib.suppress(OSError):
                self._call("cudaFree", pointer)

    def _call(self, function: str, argument: int) -> Any:
        if not torch.cuda.is_available():
            raise OSError("torch sees no GPU")
        try:
            from cuda.bindings import runtime

            with torch.cuda.device(self._gpu):  # which puts the caller's own device back
                status, *results = runtime.cudaSetDevice(self._gpu.index)
                if not status:
                    status, *results = getattr(runtime, function)(argument)
        except (ImportError, RuntimeError) as error:
            raise OSError(f"{error} (it needs the package cuda-bindings)") from None
        if status:
            raise OSError(f"{function} gave {status.name}")
        return results[0] if results else None


class _CudaRegion(Region):
    """No CUDA event crosses the protocol, so each copy is finished before the other side begins."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.is_proven = False  # a handle can open without an error, and on other memory

    def fill(
        self, inputs: Iterable[tuple[Tensor, Placement]], outputs: Iterable[Placement]
    ) -> None:
        for tensor, (_, _, memory) in inputs:
            values = to_torch(tensor, copy=True)
            memory.view(values.dtype).view(values.shape).copy_(values)
        if not self.is_proven:
            for output in outputs:
                output.memory.fill_(_UNWRITTEN)
        finish_copies(self.memory.device)

    def finish(self, outputs: Iterable[Placement]) -> None:
        finish_copies(self.memory.device)
        self.is_proven = self.is_proven or any((o.memory != _UNWRITTEN).any() for o in outputs)


def disown(names: Iterable[str]) -> None:
    """Note the regions that a client could not unregister as it closed."""
    _disowned.update(names)


def is_orphan(name: str) -> bool:
    """Whether a region belongs to a client of this machine that is closed or no longer runs."""
    if name in _disowned:
        return True
    match = re.fullmatch(rf"{_prefix()}([0-9]+)_[0-9a-f]+", name)
    if match is None:
        return False
    try:
        os.kill(int(match[1]), 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def remove_orphan_files() -> None:
    """Clear what clients left that were killed between making a region and registering it."""
    for path in _FOLDER.glob(f"{_prefix()}*"):
        if is_orphan(path.name):
            with contextlib.suppress(OSError):
                path.unlink()


@cache
def _prefix() -> str:
    """Process ids mean something only within one boot and one container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespace = Path("/proc/self/ns/pid").stat().st_ino
    return f"fastnn_{hashlib.sha256(f'{boot}{namespace}'.encode()).hexdigest()[:10]}_"

"""A transport that passes tensors through shared memory, where the server can attach to it."""

import contextlib
import logging
import math
import re
import threading

import numpy as np

from fastnn_client._binding.splitting import wire_size
from fastnn_client._codecs.tensors import encode_tensor
from fastnn_client._errors import FastNNError, ServerError, TransportError, Unavailable
from fastnn_client._protocol.datatypes import NUMPY_TYPES
from fastnn_client._protocol.messages import Answer, Placement, Query, Reply, Request, Tensor
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.interface import Replies, Transport
from fastnn_client._transports.regions import (
    Region,
    disown,
    has_room_for,
    is_orphan,
    remove_orphan_files,
)
from fastnn_client._transports.waiting import IOMode

_log = logging.getLogger("fastnn_client")

_ALIGNMENT = 64
_SMALLEST_REGION = 2**16
_MOST_REGIONS = 64  # each holds a descriptor; more requests than this take the socket
_SECONDS_TO_CLEAN_UP = 2.0
_FORGOTTEN = re.compile(r"Unable to find (system )?shared memory region", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"not supported", re.IGNORECASE)  # by a Triton started from Python
_TOO_SMALL = re.compile(r"shared memory size specified .* should be at least", re.IGNORECASE)
_STARVED = re.compile(r"Failed to increase the shared memory pool size", re.IGNORECASE)


class SharedMemoryTransport:
    """Each request in flight holds one region, for its inputs and its outputs."""

    def __init__(self, inner: Transport, server: str, io: IOMode, may_repeat: bool) -> None:
        self._inner, self._server, self._io, self._may_repeat = inner, server, io, may_repeat
        self._free: list[Region] = []
        self._registered: set[str] = set()
        self._retired: set[str] = set()
        self._seen_sizes: dict[str, int] = {}
        self._warnings: set[str] = set()
        self._lock = threading.Lock()
        self._usable, self._orphans_removed = True, False

    @property
    def connections_made(self) -> int:
        return self._inner.connections_made

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        # Outputs that might not fit take the socket where the request must not run twice.
        may_repeat = self._may_repeat and "sequence_id" not in request.call.parameters
        sizes = self._output_sizes(request, guess=may_repeat)
        for _ in range(2):
            try:
                reply = await self._infer_placed(request, sizes, deadline)
                break
            except ServerError as error:
                if _FORGOTTEN.search(str(error)):  # the server has restarted
                    self._retire(*(region.name for region in self._take_free()))
                elif _TOO_SMALL.search(str(error)) and may_repeat:
                    sizes = {}
                elif _STARVED.search(str(error)) and self._registered:
                    self._fall_back("its Python backend needs the room in /dev/shm")
                    await self._unregister_retired(deadline)
                    if not may_repeat:
                        raise
                else:
                    raise
        else:
            reply = await self._inner.infer(request, deadline)
        for tensor in reply.outputs:
            self._seen_sizes[tensor.name] = max(
                wire_size(tensor), self._seen_sizes.get(tensor.name, 0)
            )
        return reply

    async def stream(self, request: Request, deadline: Deadline) -> Replies:
        return await self._inner.stream(request, deadline)  # chunks would overwrite each other

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        return await self._inner.ask(query, deadline)

    async def close(self) -> None:
        self._usable = False
        self._take_free()
        deadline = Deadline(_SECONDS_TO_CLEAN_UP)
        try:
            with contextlib.suppress(FastNNError):
                while self._registered:  # a request that was given up holds one until it ends
                    self._retire(*self._registered.copy())
                    await self._unregister_retired(deadline)
                    if self._registered:
                        await self._io.sleep(min(0.05, deadline.remaining()), None)
        finally:
            disown(self._registered)  # the next client clears them
            await self._inner.close()

    async def _infer_placed(
        self, request: Request, outputs: dict[str, int], deadline: Deadline
    ) -> Reply:
        inputs = {tensor.name: size for tensor in request.inputs if (size := wire_size(tensor))}
        needed = sum(map(_aligned, (*inputs.values(), *outputs.values())))
        region = (
            await self._acquire_region(needed, deadline)
            if self._usable and request.call.binary
            else None
        )
        if region is None:
            if self._retired:
                await self._unregister_retired(deadline)
            return await self._inner.infer(request, deadline)

        finished = False
        try:
            placed_inputs, end = _place(region, inputs, 0)
            placed_outputs, _ = _place(region, outputs, end)
            for tensor in request.inputs:
                if tensor.name in placed_inputs:
                    _write(tensor, placed_inputs[tensor.name].memory)
            placed = request._replace(placed_inputs=placed_inputs, placed_outputs=placed_outputs)
            reply = await self._inner.infer(placed, deadline)
            finished = True
            return reply
        finally:
            if finished and self._usable:
                with self._lock:
                    self._free.append(region)
            else:  # the server may still write there, over another request's answer
                self._retire(region.name)

    def _output_sizes(self, request: Request, *, guess: bool) -> dict[str, int]:
        """The room for each output. One of unknown size takes the socket until it has been seen."""
        sizes = {}
        for output in request.spec.outputs:
            if request.call.outputs and output.name not in request.call.outputs:
                continue
            shape = output.shape
            if request.spec.max_batch_size and request.inputs and not output.is_shape_tensor:
                shape = (request.inputs[0].array.shape[0], *shape[1:])
            size = 0
            if -1 not in shape and output.datatype != "BYTES":
                size = math.prod(shape) * NUMPY_TYPES[output.datatype].itemsize
            elif guess:
                size = self._seen_sizes.get(output.name, 0) * 3 // 2
            if size:
                sizes[output.name] = size
        return sizes

    async def _acquire_region(self, size: int, deadline: Deadline) -> Region | None:
        with self._lock:
            region = self._free.pop() if self._free else None
        if region is not None:
            if region.size >= size:
                return region
            self._retire(region.name)
            del region  # its memory counts as free below
        size = max(size + size // 4, _SMALLEST_REGION)
        try:
            if not self._orphans_removed:
                await self._remove_orphans(deadline)
            await self._unregister_retired(deadline)
            if len(self._registered) >= _MOST_REGIONS:
                return None
            if has_room_for(size):
                return await self._register(size, deadline)
            self._warn_once("/dev/shm is too small for some requests to %s, which take the socket")
        except TransportError:
            raise
        except Unavailable as error:  # if it is an outage, the request will meet it too
            if _UNSUPPORTED.search(str(error)):
                self._fall_back(error)
        except (ServerError, OSError) as error:
            self._fall_back(error)
        return None

    def _fall_back(self, cause: object) -> None:
        self._usable = False
        self._retire(*(region.name for region in self._take_free()))
        self._warn_once("no shared memory with %s, so using the socket: %s", cause)

    def _warn_once(self, message: str, *details: object) -> None:
        with self._lock:
            is_first = message not in self._warnings
            self._warnings.add(message)
        if is_first:
            _log.warning(message, self._server, *details)

    async def _register(self, size: int, deadline: Deadline) -> Region:
        region = Region(size)
        self._registered.add(region.name)
        fields = {"name": region.name, "key": f"/{region.name}", "offset": 0, "byte_size": size}
        try:
            await self._inner.ask(Query("SystemSharedMemoryRegister", fields), deadline)
        except ServerError:
            self._registered.discard(region.name)
            raise
        except BaseException:  # it may have been registered all the same
            self._retire(region.name)
            raise
        finally:
            region.unlink()
        return region

    async def _remove_orphans(self, deadline: Deadline) -> None:
        self._orphans_removed = True
        remove_orphan_files()
        status = await self._inner.ask(Query("SystemSharedMemoryStatus"), deadline)
        names = [str(region.get("name")) for region in status.plain["regions"]]
        self._retire(*filter(is_orphan, names))

    async def _unregister_retired(self, deadline: Deadline) -> None:
        with self._lock:
            names, self._retired = self._retired, set()
        try:
            for name in list(names):
                query = Query("SystemSharedMemoryUnregister", {"name": name})
                # It is refused while a request still uses the region.
                with contextlib.suppress(ServerError):
                    await self._inner.ask(query, deadline)
                    names.remove(name)
                    self._registered.discard(name)
        finally:
            self._retire(*names)

    def _retire(self, *names: str) -> None:
        with self._lock:
            self._retired.update(names)

    def _take_free(self) -> list[Region]:
        with self._lock:
            regions, self._free = self._free, []
        return regions


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _place(region: Region, sizes: dict[str, int], offset: int) -> tuple[dict[str, Placement], int]:
    placed = {}
    for name, size in sizes.items():
        placed[name] = Placement(region.name, offset, region.memory[offset : offset + size])
        offset += _aligned(size)
    return placed, offset


def _write(tensor: Tensor, memory: memoryview) -> None:
    if tensor.datatype == "BYTES":
        memory[:] = encode_tensor(tensor)
    else:  # one copy, whatever the strides
        np.ndarray(tensor.array.shape, tensor.array.dtype, memory)[...] = tensor.array

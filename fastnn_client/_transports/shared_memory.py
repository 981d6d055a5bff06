"""A transport that passes tensors through shared memory, where the server can attach to it."""

import contextlib
import logging
import math
import re
import threading
from typing import Any

from fastnn_client._binding.devices import on_host
from fastnn_client._binding.splitting import wire_size
from fastnn_client._errors import FastNNError, ServerError, TransportError, Unavailable
from fastnn_client._protocol.datatypes import NUMPY_TYPES
from fastnn_client._protocol.messages import Answer, Placement, Query, Reply, Request
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.interface import Replies, Transport
from fastnn_client._transports.regions import (
    Memory,
    Region,
    disown,
    is_orphan,
    remove_orphan_files,
)
from fastnn_client._transports.retrying import outcome_unknown
from fastnn_client._transports.waiting import IOMode

_log = logging.getLogger("fastnn_client")

_ALIGNMENT = 64
_SMALLEST_REGION = 2**16
_MOST_REGIONS = 64  # each holds a descriptor; more requests than this take the socket
_SECONDS_TO_CLEAN_UP = 2.0
_FORGOTTEN = re.compile(r"Unable to find (system |cuda )?shared memory region", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"not supported", re.IGNORECASE)  # by a Triton started from Python
_GPU_FAULT = re.compile(r"\b(cuda|gpu)", re.IGNORECASE)
_TOO_SMALL = re.compile(r"shared memory size specified .* should be at least", re.IGNORECASE)
_STARVED = re.compile(r"Failed to increase the shared memory pool size", re.IGNORECASE)


class _Unproven(ServerError):
    """The server answered, and its outputs did not arrive in the region."""


class SharedMemoryTransport:
    """Each request in flight holds one region, for its inputs and its outputs.

    What cannot lie in `memory` goes to `inner`, which for CUDA's is one for system memory.
    """

    def __init__(
        self, inner: Transport, memory: Memory, server: str, io: IOMode, may_repeat: bool
    ) -> None:
        self._inner, self._memory, self._server = inner, memory, server
        self._io, self._may_repeat = io, may_repeat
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
        if request.placed_inputs or request.placed_outputs:
            return await self._inner.infer(request, deadline)
        # Outputs that might not fit take the socket where the request must not run twice.
        may_repeat = self._may_repeat and "sequence_id" not in request.call.parameters
        sizes = self._output_sizes(request, guess=may_repeat)
        for _ in range(2):
            try:
                reply = await self._infer_placed(request, sizes, deadline)
                break
            except ServerError as error:
                if _FORGOTTEN.search(str(error)):  # the server has restarted
                    self._retire_free()
                elif _TOO_SMALL.search(str(error)) and may_repeat:
                    sizes = {}
                elif self._registered and (cause := self._blame(error)):
                    self._fall_back(cause)
                    await self._unregister_retired(deadline)
                    if not may_repeat:
                        raise
                else:
                    raise
        else:
            reply = await self._inner.infer(_on_host(request), deadline)
        for tensor in reply.outputs:
            self._seen_sizes[tensor.name] = max(
                wire_size(tensor), self._seen_sizes.get(tensor.name, 0)
            )
        return reply

    async def stream(self, request: Request, deadline: Deadline) -> Replies:
        # Chunks would overwrite each other.
        return await self._inner.stream(_on_host(request), deadline)

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        return await self._inner.ask(query, deadline)

    async def close(self) -> None:
        self._usable = False
        deadline = Deadline(_SECONDS_TO_CLEAN_UP)
        try:
            with contextlib.suppress(FastNNError):
                while self._registered:  # a request holds its own until it ends
                    self._retire_free()
                    await self._unregister_retired(deadline)
                    if self._registered:
                        await self._io.sleep(min(0.05, deadline.remaining()), None)
        finally:
            disown(self._registered)  # the next client clears them
            await self._inner.close()

    async def _infer_placed(
        self, request: Request, outputs: dict[str, int], deadline: Deadline
    ) -> Reply:
        tensors = [t for t in request.inputs if self._takes(t.datatype)]
        inputs = {tensor.name: size for tensor in tensors if (size := wire_size(tensor))}
        needed = sum(map(_aligned, (*inputs.values(), *outputs.values())))
        region = None
        if self._usable and request.call.binary:
            region = await self._acquire_region(needed, deadline)
        if region is not None and not (region.is_proven or outputs):  # only an output can prove it
            with self._lock:
                self._free.append(region)
            region = None
        if region is None:
            if self._retired:
                await self._unregister_retired(deadline)
            return await self._inner.infer(_on_host(request), deadline)

        finished = False
        try:
            placed_inputs, end = _place(region, inputs, 0)
            placed_outputs, _ = _place(region, outputs, end)
            writes = [(t, placed_inputs[t.name]) for t in tensors if t.name in placed_inputs]
            region.fill(writes, placed_outputs.values())
            placed = request._replace(placed_inputs=placed_inputs, placed_outputs=placed_outputs)
            reply = await self._inner.infer(placed, deadline)
            region.finish(placed_outputs.values())
            if not region.is_proven:
                raise _Unproven("the server's outputs did not arrive in CUDA shared memory")
            finished = True
            return reply
        finally:
            if finished and self._usable:
                with self._lock:
                    self._free.append(region)
            else:  # the server may still write there, over another request's answer
                self._retire(region.name)

    def _takes(self, datatype: str) -> bool:
        return datatype != "BYTES" or not self._memory.is_on_gpu

    def _blame(self, error: ServerError) -> object:
        """How shared memory caused the error, if it did."""
        if self._memory.is_on_gpu:
            return _GPU_FAULT.search(str(error)) and error
        return _STARVED.search(str(error)) and "its Python backend needs the room in /dev/shm"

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
            elif guess and self._takes(output.datatype):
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
            region = None  # its memory counts as free below
        size = max(size + size // 4, _SMALLEST_REGION)
        try:
            if not self._orphans_removed:
                await self._remove_orphans(deadline)
            await self._unregister_retired(deadline)
            if len(self._registered) >= _MOST_REGIONS:
                return None
            if (region := self._memory.allocate(size)) is not None:
                return await self._register(region, deadline)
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
        self._retire_free()
        self._warn_once(self._memory.fall_back_warning, cause)

    def _warn_once(self, message: str, *details: object) -> None:
        with self._lock:
            is_first = message not in self._warnings
            self._warnings.add(message)
        if is_first:
            _log.warning(message, self._server, *details)

    async def _register(self, region: Region, deadline: Deadline) -> Region:
        self._registered.add(region.name)
        try:
            await self._ask("Register", region.fields, deadline)
        except BaseException as error:
            if outcome_unknown(error):  # it may have been registered all the same
                self._retire(region.name)
            else:
                self._forget(region.name)
            raise
        finally:
            region.offered()
        return region

    async def _remove_orphans(self, deadline: Deadline) -> None:
        self._orphans_removed = True
        remove_orphan_files()
        self._retire(*filter(is_orphan, await self._listed(deadline)))

    async def _unregister_retired(self, deadline: Deadline) -> None:
        with self._lock:
            names, self._retired = self._retired, set()
        try:
            for name in list(names):
                # While a request still uses the region, this is refused or, from 24.12, put off.
                with contextlib.suppress(ServerError):
                    await self._ask("Unregister", {"name": name}, deadline)
                    if not (self._memory.is_on_gpu and name in await self._listed(deadline)):
                        names.remove(name)
                        self._forget(name)
        finally:
            self._retire(*names)

    async def _listed(self, deadline: Deadline) -> list[str]:
        status = await self._ask("Status", {}, deadline)
        return [str(region.get("name")) for region in status.plain["regions"]]

    async def _ask(self, verb: str, fields: dict[str, Any], deadline: Deadline) -> Answer:
        return await self._inner.ask(Query(self._memory.service + verb, fields), deadline)

    def _forget(self, name: str) -> None:
        self._registered.discard(name)
        self._memory.free(name)

    def _retire(self, *names: str) -> None:
        with self._lock:
            self._retired.update(names)

    def _retire_free(self) -> None:
        with self._lock:
            self._retired.update(region.name for region in self._free)
            self._free = []


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _place(region: Region, sizes: dict[str, int], offset: int) -> tuple[dict[str, Placement], int]:
    placed = {}
    for name, size in sizes.items():
        placed[name] = Placement(region.name, offset, region.memory[offset : offset + size])
        offset += _aligned(size)
    return placed, offset


def _on_host(request: Request) -> Request:
    return request._replace(inputs=tuple(map(on_host, request.inputs)))

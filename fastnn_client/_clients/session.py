"""A client's settings, and its live state in one process: connections, and the known model."""

import contextlib
import itertools
import logging
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import monotonic
from typing import Any, TypeVar

import torch

from fastnn_client._binding.binding import Binder
from fastnn_client._binding.containers import snapshot
from fastnn_client._clients.recovery import Recovery
from fastnn_client._errors import FastNNError
from fastnn_client._protocol.arguments import Headers
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.attempts import AttemptTransport, Hooks
from fastnn_client._transports.deadline import AnswerLog, Cancellation, Deadline
from fastnn_client._transports.interface import Transport
from fastnn_client._transports.opening import open_transport
from fastnn_client._transports.regions import CudaMemory, Memory, SystemMemory
from fastnn_client._transports.replica import Description, Replica
from fastnn_client._transports.replicas import Replicas
from fastnn_client._transports.shared_memory import SharedMemoryTransport
from fastnn_client._transports.waiting import IOMode
from fastnn_client._transports.watchdog import Watchdog

_Result = TypeVar("_Result")

_SECONDS_TO_NOTICE_CLOSE = 0.5
_SECONDS_A_PIN_HOLDS = 0.1  # loading a model takes longer
_REMEMBERED_MODELS = 32


@dataclass(frozen=True)
class Settings:
    """A client's arguments, checked. They are all that a pickled client holds."""

    endpoints: tuple[Endpoint, ...]
    model_name: str
    model_version: str
    verbose: bool
    timeout: float
    retries: int | None
    headers: Headers = field(repr=False)
    input_names: Mapping[str, str]
    output_names: Mapping[str, str]
    device: torch.device | None
    shared_memory: bool | str
    hooks: Hooks
    transport: Callable[[IOMode], Transport] | None = None  # in place of a connection

    @cached_property
    def call(self) -> Call:
        """A call with no options of its own."""
        return Call(self.timeout, version=self.model_version)

    @cached_property
    def shared_gpu(self) -> torch.device | None:
        """The GPU on which tensors are passed to the server, if on any."""
        if not isinstance(self.shared_memory, str):
            return None
        return self.device if self.device and self.device.type == "cuda" else torch.device("cuda:0")

    def request_log(self) -> logging.Logger:
        """Where each request is logged. `verbose` has its own, so other clients stay quiet."""
        if not self.verbose:
            return logging.getLogger("fastnn_client")
        log = logging.getLogger("fastnn_client.verbose")
        log.setLevel(logging.DEBUG)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
        return log


class Session:
    """One for each process and, under asyncio, for each event loop.

    Attributes:
        closing: Cancelled by `close`. Streams and background work hang from it.
        watchdog: `None` where a stalled request has nowhere else to go, or retries are off.
        was_reached: Whether this client, or the one it was copied from, has seen the model.
        refusals: How often a server has turned a request away, so that a pacer slows down.
    """

    def __init__(self, settings: Settings, io: IOMode) -> None:
        self.settings, self.io = settings, io
        self.process = os.getpid()
        self.closing = Cancellation()
        opener = partial(_open, settings, io)
        model = settings.model_name, settings.model_version
        is_alone = len(settings.endpoints) == 1
        has_headers = settings.headers is not None or "request" in settings.hooks
        members = [
            Replica(endpoint, model, opener, io, is_alone=is_alone, has_headers=has_headers)
            for endpoint in settings.endpoints
        ]
        self.replicas = Replicas(members, io, self.closing)
        can_resend = not is_alone and settings.retries != 0
        self.watchdog = Watchdog(self.replicas, io, self.closing) if can_resend else None
        self.answers = AnswerLog()
        self.log = settings.request_log()
        self.description: Description | None = None
        self.binder: Binder | None = None
        self.closed = self.was_reached = False
        self.next_warning, self.refusals, self._pinned_at = 0.0, 0, -math.inf
        # By a spec's identity, as comparing two may mean comparing megabytes.
        self._models: dict[tuple[int, str], tuple[ModelSpec, ServedModel]] = {}

    def deadline(self, seconds: float, cancellation: Cancellation | None = None) -> Deadline:
        """The deadline of a request that may have to wait behind others of this client."""
        return Deadline(seconds, cancellation, self.answers)

    def snapshot(self, batch: Any) -> Any:
        """A copy of a batch for sending later."""
        return snapshot(batch, self.settings.shared_gpu)

    def counted(self, call: Call) -> Call:
        """The call as it begins. From here on, the hooks see its attempts numbered."""
        if self.settings.hooks and call.attempts is None:
            return call._replace(attempts=itertools.count(1))
        return call

    def learn(self, description: Description) -> Binder:
        binder = self.binder
        if binder is None or (
            binder.spec is not description.spec and binder.spec != description.spec
        ):
            binder = Binder(
                self._model(description.spec, self.settings.model_version), self.settings.shared_gpu
            )
        self.description, self.binder, self.was_reached = description, binder, True
        return binder

    async def describe(self, deadline: Deadline) -> Binder:
        return self.learn(await self._retrying(self.replicas.describe, deadline))

    async def pin_version(self, deadline: Deadline) -> str:
        """The version that the server would choose now."""
        if self.settings.model_version:
            return self.settings.model_version
        binder = self.binder
        if binder is None or binder.spec.versions != await self._retrying(
            self.replicas.versions, deadline
        ):
            binder = await self.describe(deadline)
        return "".join(binder.spec.versions[-1:])

    async def pin_model(self, deadline: Deadline, *, recent: bool = False) -> ServedModel:
        """The model that would answer now. It is the same object until the model changes.

        With `recent`, what the server said a moment ago will do.
        """
        description, began = self.description, monotonic()
        if not (description and recent and began < self._pinned_at + _SECONDS_A_PIN_HOLDS):
            description = await self._retrying(self.replicas.describe, deadline)
            self.learn(description)
            self._pinned_at = began
        newest = "".join(description.spec.versions[-1:])
        return self._model(description.spec, self.settings.model_version or newest)

    def model_of(self, spec: ModelSpec, version: str) -> ServedModel | None:
        """The model that gave a reply, if its server describes that version."""
        members = self.replicas.members
        latest = members[0].description
        if latest is not self.description and latest is not None and len(members) == 1:
            self.learn(latest)
        if spec.versions and version not in spec.versions:
            return None
        return self._model(spec, self.settings.model_version or (version if spec.versions else ""))

    def _model(self, spec: ModelSpec, version: str) -> ServedModel:
        if (known := self._models.get((id(spec), version))) is None:
            made = ServedModel(spec, version, self.settings.input_names, self.settings.output_names)
            model = next((old for _, old in list(self._models.values()) if old == made), made)
            if len(self._models) >= _REMEMBERED_MODELS:
                self._models.clear()
            known = self._models[id(spec), version] = spec, model
        return known[1]

    async def sleep(self, seconds: float, deadline: Deadline) -> None:
        """Raises if the call is cancelled or the client closed meanwhile."""
        ends = monotonic() + seconds
        while (left := ends - monotonic()) > 0:
            await self.io.sleep(min(left, _SECONDS_TO_NOTICE_CLOSE), deadline.cancellation)
            self.check_open(deadline)

    def check_open(self, deadline: Deadline | None = None) -> None:
        if self.closed:
            raise FastNNError("the client is closed") from None
        if deadline is not None and deadline.cancellation is not None:
            deadline.cancellation.check()

    async def close(self) -> None:
        if self.closed or self.process != os.getpid():
            return
        self.closed = True
        self.closing.cancel()
        for replica in self.replicas.members:
            with contextlib.suppress(FastNNError):
                await replica.close()

    async def _retrying(
        self, ask: Callable[[Deadline], Awaitable[_Result]], deadline: Deadline
    ) -> _Result:
        recovery = Recovery(self)
        while True:
            self.check_open(deadline)
            try:
                return await ask(deadline)
            except FastNNError as error:
                await recovery.retry_or_raise(error, deadline)


def _open(settings: Settings, io: IOMode, endpoint: Endpoint) -> Transport:
    transport = settings.transport(io) if settings.transport else open_transport(endpoint, io)
    transport = AttemptTransport(transport, str(endpoint), settings.headers, settings.hooks, io)
    kinds: list[Memory] = [SystemMemory()] if settings.shared_memory else []
    if (gpu := settings.shared_gpu) is not None:
        servers_number = str(settings.shared_memory).partition(":")[2] or gpu.index or 0
        kinds.append(CudaMemory(gpu, int(servers_number)))
    for memory in kinds:  # each falls back on the one before it
        transport = SharedMemoryTransport(
            transport, memory, str(endpoint), io, settings.retries != 0
        )
    return transport

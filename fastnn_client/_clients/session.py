"""A client's live state in one process: its connections, and what it knows of the model."""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import TypeVar
from weakref import WeakSet

from fastnn_client._clients.settings import Settings
from fastnn_client._codecs.descriptions import read_versions
from fastnn_client._rules.binding import Binder
from fastnn_client._rules.retrying import is_transient, pause_before_retry
from fastnn_client._transports.deadline import AnswerLog, Cancellation, Deadline
from fastnn_client._transports.interface import Transport
from fastnn_client._transports.opening import open_transport
from fastnn_client._transports.replica import Description, Replica
from fastnn_client._transports.replicas import Replicas, signature
from fastnn_client._transports.shared_memory import SharedMemoryTransport
from fastnn_client._transports.waiting import IOMode
from fastnn_client._values.endpoint import Endpoint
from fastnn_client._values.errors import FastNNError, InputError, TransportError
from fastnn_client._values.messages import Query

_Result = TypeVar("_Result")
_log = logging.getLogger("fastnn_client")

_SECONDS_BETWEEN_WARNINGS = 10.0
_SECONDS_TO_REFRESH = 2.0


class Session:
    def __init__(self, settings: Settings, io: IOMode) -> None:
        self.settings, self.io = settings, io
        self.process = os.getpid()
        opener = partial(_open, settings, io)
        members = [Replica(endpoint, opener, io) for endpoint in settings.endpoints]
        self.replicas = Replicas(members, settings.model_name, settings.model_version)
        self.log = settings.request_log()
        self.description: Description | None = None
        self.binder: Binder | None = None
        self.cancellations: WeakSet[Cancellation] = WeakSet()  # of the streams that are open
        self.answers = AnswerLog()
        self.closed = self.was_reached = False
        self._warned_at = -_SECONDS_BETWEEN_WARNINGS

    def deadline(self, seconds: float, cancellation: Cancellation | None = None) -> Deadline:
        """The deadline of a request that may have to wait behind others of this client."""
        return Deadline(seconds, cancellation, self.answers)

    def learn(self, description: Description) -> Binder:
        names = self.settings.input_names, self.settings.output_names
        binder = Binder(description.spec, *names)
        self.description, self.binder, self.was_reached = description, binder, True
        return binder

    async def describe(self, deadline: Deadline) -> Binder:
        return self.learn(await self.retrying(partial(self.replicas.describe, deadline), deadline))

    async def has_changed(self, stale: Binder, deadline: Deadline) -> bool:
        """Look once more at the model, after a failure that a new signature would explain."""
        if self.binder is stale:
            try:
                self.learn(await self.replicas.describe(deadline.within(_SECONDS_TO_REFRESH)))
            except InputError:
                raise
            except FastNNError:
                return False
        return self.binder is not None and signature(self.binder.spec) != signature(stale.spec)

    async def pin_version(self, deadline: Deadline) -> str:
        """The version that the server would choose now."""
        if self.settings.model_version:
            return self.settings.model_version
        if self.binder is not None and len(self.replicas.members) == 1:
            query = Query("ModelMetadata", {"name": self.settings.model_name})
            ask = partial(self.replicas.members[0].ask, query, deadline)
            if (
                read_versions((await self.retrying(ask, deadline)).plain)
                == self.binder.spec.versions
            ):
                return "".join(self.binder.spec.versions[-1:])
        return "".join((await self.describe(deadline)).spec.versions[-1:])

    async def retrying(
        self, attempt: Callable[[], Awaitable[_Result]], deadline: Deadline
    ) -> _Result:
        failures = 0
        while True:
            self.check_open(deadline)
            try:
                return await attempt()
            except FastNNError as error:
                failures += 1
                await self.pause_or_raise(error, failures, deadline)

    async def pause_or_raise(self, error: FastNNError, failures: int, deadline: Deadline) -> None:
        self.check_open(deadline)
        # Until the model has been seen once, a failure more likely means a wrong address.
        if not is_transient(error) or not self.was_reached:
            raise error
        now = monotonic()
        pause = pause_before_retry(failures, self.settings.retries, deadline.ends - now)
        if pause is None:
            if failures > 1:
                error.args = (f"{error} (gave up after {failures} attempts)",)
            raise error
        # A full queue is routine until it lasts; a lost connection is news at once.
        is_news = isinstance(error, TransportError) or failures > 4
        if is_news and now - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            _log.warning(
                "waiting for the server, retrying for up to %.0f s more: %s",
                deadline.ends - now,
                error,
            )
        await self.io.sleep(pause, deadline.cancellation)

    def check_open(self, deadline: Deadline | None = None) -> None:
        if self.closed:
            raise FastNNError("the client is closed") from None
        if deadline is not None and deadline.cancellation is not None:
            deadline.cancellation.check()

    async def close(self) -> None:
        if self.closed or self.process != os.getpid():
            return
        self.closed = True
        for cancellation in list(self.cancellations):
            cancellation.cancel()
        for replica in self.replicas.members:
            with contextlib.suppress(FastNNError):
                await replica.close()


def _open(settings: Settings, io: IOMode, endpoint: Endpoint) -> Transport:
    transport = open_transport(endpoint, settings.headers, io)
    return SharedMemoryTransport(transport, str(endpoint)) if settings.shared_memory else transport

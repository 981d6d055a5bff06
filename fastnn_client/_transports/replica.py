"""One server that holds the model."""

from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from fastnn_client._codecs.descriptions import read_spec
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.interface import Replies, Transport
from fastnn_client._transports.opening import diagnose, find_protocol
from fastnn_client._transports.waiting import IOMode
from fastnn_client._values.endpoint import Endpoint
from fastnn_client._values.errors import (
    AccessDenied,
    ConnectError,
    FastNNError,
    InputError,
    InvalidRequest,
    ModelNotFound,
    ProtocolError,
    RequestTimeout,
    TransportError,
    Unavailable,
)
from fastnn_client._values.messages import Answer, Query, Reply, Request
from fastnn_client._values.spec import ModelSpec

_LONGEST_REST = 5.0
_USE_STREAM = "use client.stream(), or a sequence's stream()"


class Description(NamedTuple):
    """A model's spec, and the metadata and config behind it in tritonclient's types."""

    spec: ModelSpec
    metadata: Any
    config: Any


class Replica:
    def __init__(
        self, endpoint: Endpoint, open_transport: Callable[[Endpoint], Transport], io: IOMode
    ) -> None:
        self.endpoint = endpoint
        self.busy = 0
        self.checked = False  # seen to serve the signature in use, since it last failed
        self.failures = 0
        self.rests_until = 0.0
        self.has_answered = False
        self._open, self._io = open_transport, io
        self._opened: dict[None, Transport] = {}  # setdefault lets threads race without a lock

    async def reach(self, deadline: Deadline) -> Transport:
        if not self._opened:
            if self.endpoint.protocol is None:
                protocol = await find_protocol(self.endpoint, self._io, deadline)
                self.endpoint = replace(self.endpoint, protocol=protocol)
            transport = self._open(self.endpoint)
            if self._opened.setdefault(None, transport) is not transport:
                await transport.close()
        return self._opened[None]

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        """One attempt that expects one response, whatever kind of model the server holds."""
        transport = await self.reach(deadline)
        if not request.spec.decoupled:
            try:
                return await transport.infer(request, deadline)
            except InvalidRequest as error:
                if request.spec.config_known or "decoupled" not in str(error):
                    raise  # else only the config could have said that the model is decoupled
        replies = await transport.stream(request, deadline)
        name, only = request.spec.name, None
        try:
            while (reply := await replies.read(deadline)) is not None:
                if reply.outputs and only is not None:
                    raise InputError(f"model {name!r} answers more than once: {_USE_STREAM}")
                only = reply if reply.outputs else only
        finally:
            replies.close()
        if only is None:
            raise InputError(f"model {name!r} ended without an answer: {_USE_STREAM}")
        return only

    async def stream(self, request: Request, deadline: Deadline) -> Replies:
        """One attempt that expects any number of responses."""
        return await (await self.reach(deadline)).stream(request, deadline)

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        try:
            answer = await (await self.reach(deadline)).ask(query, deadline)
        except (TransportError, ProtocolError, InvalidRequest, Unavailable) as error:
            if not self.has_answered and not isinstance(error, RequestTimeout):
                if advice := await diagnose(self.endpoint, self._io):
                    raise ConnectError(f"cannot connect to {self.endpoint}: {advice}") from error
                if type(error) is TransportError:
                    raise ConnectError(f"cannot connect to {self.endpoint}: {error}") from None
            raise
        self.has_answered = True
        return answer

    async def describe(self, name: str, version: str, deadline: Deadline) -> Description:
        fields = {"name": name, "version": version}
        try:
            metadata = await self.ask(Query("ModelMetadata", fields), deadline)
        except ModelNotFound as error:
            raise ModelNotFound(f"{error}{await self._alternatives(deadline)}") from None
        try:
            config = await self.ask(Query("ModelConfig", fields), deadline)
        except AccessDenied:
            return Description(read_spec(name, metadata.plain, None), metadata.native, None)
        spec = read_spec(name, metadata.plain, config.plain)
        return Description(spec, metadata.native, config.native)

    def rest(self) -> None:
        """Leave this replica out for a while: longer with each failure in a row."""
        self.checked = False
        self.failures += 1
        self.rests_until = monotonic() + min(_LONGEST_REST, 0.1 * 2.0 ** min(self.failures, 8))

    async def close(self) -> None:
        for transport in self._opened.values():
            await transport.close()

    async def _alternatives(self, deadline: Deadline) -> str:
        try:
            index = await self.ask(Query("RepositoryIndex"), deadline)
        except FastNNError:
            return ""
        names = sorted(
            {
                f"{model.get('name')} "
                + (
                    f"(version {model.get('version')})"
                    if model.get("state") == "READY"
                    else "(not loaded)"
                )
                for model in index.plain["models"]
            }
        )
        return f". {self.endpoint} has {', '.join(names) or 'no models'}"

"""One server that holds the model: its connection, its health, and single attempts on it."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from fastnn_client._codecs.descriptions import read_spec, read_versions
from fastnn_client._errors import (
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
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.messages import Answer, Query, Reply, Request
from fastnn_client._protocol.outputs import Renderer
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.interface import Replies, Transport
from fastnn_client._transports.opening import diagnose, find_protocol, response_renderer
from fastnn_client._transports.retrying import proxy_gave_up
from fastnn_client._transports.waiting import IOMode

_LONGEST_BACKOFF = 5.0
_USE_STREAM = "use client.stream(), or a sequence's stream()"
# Triton can restrict the config call, and other servers of the protocol lack it.
_NO_CONFIG = (AccessDenied, InvalidRequest, ModelNotFound, ProtocolError)


class Description(NamedTuple):
    """A model's spec, with its metadata, config and responses in tritonclient's types."""

    spec: ModelSpec
    metadata: Any
    config: Any
    render_response: Renderer


class Replica:
    """A server, and what `Replicas` knows of its health.

    Attributes:
        in_flight: This client's requests that it holds.
        healthy: Whether it has been seen to serve the signature in use since it last failed.
        failure: Why it is backed off, until it answers a request or a check.
        backoff_ends: Until then other replicas are preferred, and it is not checked.
        retry_after_ends: Until then it has asked to be sent nothing.
        answered_at: When it last answered a request or a ping.
    """

    def __init__(
        self, endpoint: Endpoint, open_transport: Callable[[Endpoint], Transport], io: IOMode
    ) -> None:
        self.endpoint = endpoint
        self.in_flight = 0
        self.healthy = False
        self.failure: FastNNError | None = None
        self.backoff_ends = self.retry_after_ends = self.answered_at = 0.0
        self._failures = 0
        self._was_reached = False
        self._open, self._io = open_transport, io
        self._transport: Transport | None = None
        self._opening = threading.Lock()

    async def reach(self, deadline: Deadline) -> Transport:
        if self._transport is None and self.endpoint.protocol is None:
            protocol = await find_protocol(self.endpoint, self._io, deadline)
            self.endpoint = replace(self.endpoint, protocol=protocol)
        with self._opening:
            if self._transport is None:
                self._transport = self._open(self.endpoint)
            return self._transport

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        """One attempt that expects one response, whatever kind of model the server holds."""
        transport = self._transport or await self.reach(deadline)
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
        """One call to the control plane. Before the first answer, a failure is diagnosed."""
        try:
            answer = await (await self.reach(deadline)).ask(query, deadline)
        except (TransportError, ProtocolError, InvalidRequest, Unavailable) as error:
            asks_to_wait = isinstance(error, Unavailable) and error.retry_after is not None
            if not (self._was_reached or asks_to_wait or isinstance(error, RequestTimeout)):
                if advice := await diagnose(self.endpoint, self._io):
                    raise ConnectError(f"cannot connect to {self.endpoint}: {advice}") from error
                if type(error) is TransportError:
                    raise ConnectError(f"cannot connect to {self.endpoint}: {error}") from None
            raise
        self._was_reached = True
        return answer

    async def answers_ping(self, deadline: Deadline) -> bool:
        """Whether the server itself is there. A refusal shows that too."""
        try:
            await self._read(Query("ServerLive"), deadline)
        except FastNNError as error:
            if isinstance(error, TransportError) or proxy_gave_up(error):
                return False
        self.answered_at = monotonic()
        return True

    async def describe(self, name: str, version: str, deadline: Deadline) -> Description:
        fields = {"name": name, "version": version}
        try:
            metadata = await self._read(Query("ModelMetadata", fields), deadline)
        except ModelNotFound as error:
            raise ModelNotFound(f"{error}{await self._list_models(deadline)}") from None
        try:
            config = await self._read(Query("ModelConfig", fields), deadline)
        except _NO_CONFIG as error:
            if isinstance(error, ModelNotFound) and "unknown model" in str(error):
                raise  # Triton's words: it has just unloaded the model
            config = None
        spec = read_spec(name, metadata.plain, config and config.plain)
        # An ensemble's own config does not show that a step takes sequences.
        for step in _ensemble_steps(config):
            with contextlib.suppress(*_NO_CONFIG):
                shown = await self._read(
                    Query("ModelConfig", {"name": step, "version": ""}), deadline
                )
                inner = read_spec(step, {"inputs": [], "outputs": []}, shown.plain)
                if inner.stateful:
                    spec = replace(spec, stateful=True, _sequence_id_type=inner._sequence_id_type)
        render = response_renderer(self.endpoint)
        return Description(spec, metadata.native, config and config.native, render)

    async def versions(self, name: str, deadline: Deadline) -> tuple[str, ...]:
        metadata = await self._read(Query("ModelMetadata", {"name": name}), deadline)
        return read_versions(metadata.plain)

    def back_off(self, error: FastNNError, at_least: float = 0.0) -> None:
        """Prefer other replicas for a while: longer with each failure in a row."""
        self.failure = error
        self._failures += 1
        seconds = min(_LONGEST_BACKOFF, 0.1 * 2.0 ** min(self._failures, 8))
        self.backoff_ends = max(self.backoff_ends, monotonic() + max(seconds, at_least))

    def end_backoff(self) -> None:
        self.failure, self._failures, self.backoff_ends = None, 0, 0.0

    async def close(self) -> None:
        if self._transport is not None:
            await self._transport.close()

    async def _read(self, query: Query, deadline: Deadline) -> Answer:
        """Ask a query that changes nothing. A thousand tasks that ask at once send it once."""
        key = (self, query.method, *query.fields.values())
        return await self._io.share(key, partial(self.ask, query, deadline), deadline)

    async def _list_models(self, deadline: Deadline) -> str:
        try:
            index = await self._read(Query("RepositoryIndex"), deadline)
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


def _ensemble_steps(config: Answer | None) -> set[str]:
    try:
        steps = config.plain["ensemble_scheduling"]["step"] if config else ()
        return {str(step["model_name"]) for step in steps}
    except (KeyError, TypeError):
        return set()

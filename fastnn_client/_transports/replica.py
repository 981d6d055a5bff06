"""One server that holds the model: its connection, its health, and single attempts on it."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple

from fastnn_client._codecs.descriptions import read_spec, read_versions
from fastnn_client._errors import (
    AccessDenied,
    ConnectError,
    FastNNError,
    InputError,
    InvalidRequest,
    ModelChanged,
    ModelNotFound,
    ProtocolError,
    RequestTimeout,
    ServerError,
    TransportError,
    Unavailable,
)
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.messages import Answer, Query, Reply, Request
from fastnn_client._protocol.outputs import Renderer
from fastnn_client._protocol.spec import Export, ModelSpec
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.interface import Replies, Transport
from fastnn_client._transports.opening import diagnose, find_protocol, response_renderer
from fastnn_client._transports.retrying import may_hide_restart, pause_before_retry, proxy_gave_up
from fastnn_client._transports.waiting import IOMode

_LONGEST_BACKOFF = 5.0
_POLL_SECONDS = 0.003
_NO_EXPORT = Export()
_USE_STREAM = "use client.stream(), or a sequence's stream()"
# Triton can restrict the config call, and other servers of the protocol lack it.
_NO_CONFIG = (AccessDenied, InvalidRequest, ModelNotFound, ProtocolError)


class Description(NamedTuple):
    """A model's spec, with its metadata, config and responses in tritonclient's types."""

    spec: ModelSpec
    metadata: Answer
    config: Answer | None
    render_response: Renderer


class Replica:
    """A server, and what `Replicas` knows of its health.

    Args:
        model: The model's name, and the version that the client names, if any.
        is_alone: Whether there is no other replica, whose weights it would have to match.
        has_headers: Whether there are secrets to keep from a port that asks for TLS.

    Attributes:
        description: The model as this server last described it.
        in_flight: This client's requests that it holds.
        healthy: Whether it has been seen to serve the signature in use since it last failed.
        failure: Why it is backed off, until it answers a request or a check.
        backoff_ends: Until then other replicas are preferred, and it is not checked.
        retry_after_ends: Until then it has asked to be sent nothing.
        answered_at: When it last answered a request or a ping.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        model: tuple[str, str],
        open_transport: Callable[[Endpoint], Transport],
        io: IOMode,
        *,
        is_alone: bool,
        has_headers: bool,
    ) -> None:
        self.endpoint = endpoint
        self.description: Description | None = None
        self.in_flight = 0
        self.healthy = False
        self.failure: FastNNError | None = None
        self.backoff_ends = self.retry_after_ends = self.answered_at = 0.0
        (self._name, self._version), self._is_alone = model, is_alone
        self._has_headers, self._was_greeted = has_headers, False
        self._failures = 0
        self._was_reached = self._is_confirming = False
        self._doubts = 0
        self._described_at = (0, 0)  # the doubts and connections that the description has seen
        self._unlisted: set[str] = set()  # versions that answer, though no description has them
        self._open, self._io = open_transport, io
        self._transport: Transport | None = None
        self._opening = threading.Lock()

    async def reach(self, deadline: Deadline) -> Transport:
        sends_in_clear = (self._has_headers or deadline.headers) and not self.endpoint.tls
        if not self._was_greeted and (self.endpoint.protocol is None or sends_in_clear):
            greet = partial(find_protocol, self.endpoint, self._io, deadline)
            protocol = await self._io.share(self, greet, deadline)
            self.endpoint, self._was_greeted = replace(self.endpoint, protocol=protocol), True
        with self._opening:
            if self._transport is None:
                self._transport = self._open(self.endpoint)
            return self._transport

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        """One attempt that expects one response, whatever kind of model the server holds."""
        try:
            reply = await self._infer(request, deadline)
        except ServerError as error:
            if request.call.weights and not isinstance(error, Unavailable | ModelNotFound):
                with contextlib.suppress(Unavailable, RequestTimeout):  # other weights explain it
                    await self.confirm(request, request.call.version, deadline)
            raise
        spec = await self.confirm(request, reply.version, deadline)
        return reply if spec is request.spec else reply._replace(spec=spec)

    async def confirm(self, request: Request, version: str, deadline: Deadline) -> ModelSpec:
        """The description of the model that has just answered. Raises if it is the wrong one.

        A reply names only its version. So the model is described again, before the reply is
        trusted, whenever the server or the model may have been replaced since the last time.
        """
        version = version or request.call.version
        spec = self.description.spec if self.description else request.spec
        is_new = version and spec.versions and version not in spec.versions
        is_another = self._is_another(spec, request, version)
        if is_another or (is_new and version not in self._unlisted):
            self.doubt()
        doubts, connections = self._doubts, self._connections_made() if spec._exports else 0
        while doubts > self._described_at[0] or connections > self._described_at[1]:
            await self._describe_for_reply(deadline)
        if self.description and self.description.spec is not spec:
            spec = self.description.spec
            is_another = self._is_another(spec, request, version)
        if is_new and version not in spec.versions:
            self._unlisted.add(version)
        if is_another:
            raise ModelChanged(
                f"version {version} of model {self._name!r} at {self.endpoint} is now another "
                "export than this call began with, and their answers cannot be mixed. Run it "
                "again, and give new weights a new version number"
            )
        return spec

    def doubt(self) -> None:
        """Trust no reply until the model has been described again."""
        self._doubts += 1

    def _is_another(self, spec: ModelSpec, request: Request, version: str) -> bool:
        export = spec._exports.get(version, _NO_EXPORT)
        if request.call.weights and request.call.weights != export.weights:
            return True
        is_compared = not self._is_alone and version in request.spec.versions
        return is_compared and export != request.spec._exports.get(version, _NO_EXPORT)

    def _connections_made(self) -> int:
        return self._transport.connections_made if self._transport else 0

    async def _describe_for_reply(self, deadline: Deadline) -> None:
        """Many replies may wait for one description, which may hold megabytes."""
        deadline.check_cancelled()
        if self._is_confirming:
            return await self._io.sleep(
                min(_POLL_SECONDS, deadline.remaining()), deadline.cancellation
            )
        try:
            self._is_confirming = True
            await self.describe(deadline)
        except RequestTimeout:
            raise
        except FastNNError as error:
            if isinstance(error, Unavailable) and error._is_busy:
                pause = pause_before_retry(1, None, deadline.left(), error.retry_after)
                if pause is not None:
                    return await self._io.sleep(pause, deadline.cancellation)
            lost = Unavailable(f"an answer came, but not which model gave it: {error}")
            lost.may_have_run = True
            raise lost from None
        finally:
            self._is_confirming = False

    async def _infer(self, request: Request, deadline: Deadline) -> Reply:
        transport = self._transport
        if transport is None or request.call.headers:
            transport = await self.reach(deadline.sending(request.call.headers))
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
        transport = await self.reach(deadline.sending(request.call.headers))
        return await transport.stream(request, deadline)

    async def ask(self, query: Query, deadline: Deadline) -> Answer:
        """One call to the control plane. Before the first answer, a failure is diagnosed."""
        try:
            answer = await (await self.reach(deadline)).ask(query, deadline)
        except (TransportError, ProtocolError, InvalidRequest, Unavailable) as error:
            if may_hide_restart(error):
                self.doubt()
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

    async def describe(self, deadline: Deadline) -> Description:
        """Ask the server. Where nothing has changed, the last description itself is returned."""
        began = self._doubts, self._connections_made()
        known = self.description
        if known is None or not await self._still_holds(known, deadline):
            metadata = await self._read_metadata(deadline)
            began = self._doubts, self._connections_made()  # that call may have had to connect
            known = await self._read_description(metadata, deadline)
        if began >= self._described_at:  # else a later one was quicker
            self.description, self._described_at = known, began
        return known

    async def _still_holds(self, known: Description, deadline: Deadline) -> bool:
        """One round trip, unless the model's policy lets a new version load beside the old."""
        newest = "".join(known.spec.versions[-1:])
        questions = []
        if known.config is not None:
            fields = {"name": self._name, "version": self._version or newest}
            questions.append(Query("ModelConfig", fields, known.config))
        if known.config is None or not (self._version or _keeps_one_version(known)):
            fields = {"name": self._name, "version": self._version}
            questions.append(Query("ModelMetadata", fields, known.metadata))
        try:
            return all([await self._read(query, deadline) is query.known for query in questions])
        except ServerError as error:
            if isinstance(error, Unavailable) and "is not at ready state" not in str(error):
                raise
            return False

    async def _read_metadata(self, deadline: Deadline) -> Answer:
        fields = {"name": self._name, "version": self._version}
        try:
            return await self._read(Query("ModelMetadata", fields), deadline)
        except ModelNotFound as error:
            raise ModelNotFound(f"{error}{await self._list_models(deadline)}") from None

    async def _read_description(self, metadata: Answer, deadline: Deadline) -> Description:
        fields = {"name": self._name, "version": self._version}
        try:
            config = await self._read(Query("ModelConfig", fields), deadline)
        except _NO_CONFIG as error:
            if isinstance(error, ModelNotFound) and "unknown model" in str(error):
                raise  # Triton's words: it has just unloaded the model
            config = None
        spec = read_spec(self._name, metadata.plain, config and config.plain)
        # An ensemble's own config does not show that a step takes sequences.
        for step in _ensemble_steps(config):
            with contextlib.suppress(*_NO_CONFIG):
                shown = await self._read(
                    Query("ModelConfig", {"name": step, "version": ""}), deadline
                )
                inner = read_spec(step, {"inputs": [], "outputs": []}, shown.plain)
                if inner.stateful:
                    spec = replace(spec, stateful=True, _sequence_id_type=inner._sequence_id_type)
        return Description(spec, metadata, config, response_renderer(self.endpoint))

    async def versions(self, deadline: Deadline) -> tuple[str, ...]:
        metadata = await self._read(Query("ModelMetadata", {"name": self._name}), deadline)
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
        key = (self, self._doubts, self._connections_made(), query.method, *query.fields.values())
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


def _keeps_one_version(description: Description) -> bool:
    """Whether Triton unloads the model's version when it loads a newer one."""
    policy = description.config and description.config.plain.get("version_policy")
    return policy == {"latest": {"num_versions": 1}} and len(description.spec.versions) == 1


def _ensemble_steps(config: Answer | None) -> set[str]:
    try:
        steps = config.plain["ensemble_scheduling"]["step"] if config else ()
        return {str(step["model_name"]) for step in steps}
    except (KeyError, TypeError):
        return set()

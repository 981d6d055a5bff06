"""Sharing one model's requests among the servers that hold it."""

import contextlib
import itertools
import logging
import threading
from time import monotonic

from fastnn_client._rules.retrying import never_ran
from fastnn_client._transports.deadline import CONNECT_SECONDS, Deadline
from fastnn_client._transports.replica import Description, Replica
from fastnn_client._values.endpoint import Endpoint
from fastnn_client._values.errors import (
    FastNNError,
    InputError,
    ModelNotFound,
    ProtocolError,
    TransportError,
    Unavailable,
)
from fastnn_client._values.messages import Reply, Request
from fastnn_client._values.spec import ModelSpec

_log = logging.getLogger("fastnn_client")

_AWAY = (TransportError, Unavailable, ModelNotFound, ProtocolError)
_SECONDS_TO_REJOIN = 1.0


class Replicas:
    def __init__(self, members: list[Replica], model: str, version: str) -> None:
        self.members = members
        self._model, self._version = model, version
        self._turn = itertools.count()
        self._lock = threading.RLock()  # a stream's finalizer may release at any point

    async def describe(self, deadline: Deadline) -> Description:
        """The model as every replica that answers describes it."""
        if len(self.members) == 1:
            return await self.members[0].describe(self._model, self._version, deadline)
        found: list[tuple[Replica, Description]] = []
        errors: list[FastNNError] = []
        for replica in sorted(self.members, key=lambda member: member.failures):
            if found and replica.rests_until > monotonic():
                continue
            share = min(CONNECT_SECONDS, deadline.remaining() / (len(self.members) - len(errors)))
            try:
                found.append((replica, await self._describe(replica, deadline.within(share))))
            except _AWAY as error:
                errors.append(error)
        if not found:
            raise type(errors[0])("no replica answers: " + "; ".join(map(str, errors)))
        for replica, description in found:
            _check_same(found[0][1].spec, description.spec, replica)
            replica.checked = True
        return found[0][1]

    async def first_endpoint(self, deadline: Deadline) -> Endpoint:
        """The first replica whose port says which protocol it speaks."""
        for replica in self.members[:-1]:
            with contextlib.suppress(TransportError):
                await replica.reach(deadline)
                return replica.endpoint
        await self.members[-1].reach(deadline)
        return self.members[-1].endpoint

    async def acquire(self, spec: ModelSpec, deadline: Deadline) -> Replica:
        """The least busy healthy replica, counted as busier until it is released."""
        if len(self.members) == 1:
            return self.members[0]
        errors: list[FastNNError] = []
        untried = list(self.members)
        while untried:
            replica = self._choose(untried)
            untried.remove(replica)
            try:
                if not replica.checked:
                    share = min(_SECONDS_TO_REJOIN, deadline.remaining() / 2)
                    step = deadline.within(share) if untried else deadline
                    _check_same(spec, (await self._describe(replica, step)).spec, replica)
                    replica.checked = True
                return replica
            except BaseException as error:
                self.release(replica)
                if not isinstance(error, _AWAY):
                    raise
                errors.append(error)
        # Prefer an error that is worth waiting out.
        raise next((error for error in errors if never_ran(error)), errors[-1])

    def release(self, replica: Replica, error: BaseException | None = None) -> None:
        if len(self.members) > 1:
            with self._lock:
                replica.busy -= 1
            if isinstance(error, _AWAY):
                self._rest(replica, error)

    def has_another(self, error: BaseException) -> bool:
        """Whether a request that `error` kept from running can go to a healthy replica now."""
        untouched = never_ran(error) or isinstance(error, ModelNotFound)
        return untouched and any(member.checked for member in self.members)

    async def infer(self, request: Request, deadline: Deadline) -> Reply:
        """Make one attempt, passing over replicas that turn the request away unseen."""
        spare = len(self.members) - 1
        if not spare:
            return await self.members[0].infer(request, deadline)
        while True:
            replica = await self.acquire(request.spec, deadline)
            try:
                reply = await replica.infer(request, deadline)
            except BaseException as error:
                cancelled = deadline.cancellation and deadline.cancellation.event.is_set()
                self.release(replica, None if cancelled else error)
                if not (spare and self.has_another(error)):
                    raise
                spare -= 1
            else:
                self.release(replica)
                return reply

    def _choose(self, candidates: list[Replica]) -> Replica:
        now, count, turn = monotonic(), len(self.members), next(self._turn)
        with self._lock:
            replica = min(
                candidates,
                key=lambda r: (r.rests_until > now, r.busy, (self.members.index(r) - turn) % count),
            )
            replica.busy += 1
            if not replica.checked:  # one caller finds out whether it is back
                replica.rests_until = now + _SECONDS_TO_REJOIN
        return replica

    async def _describe(self, replica: Replica, deadline: Deadline) -> Description:
        try:
            description = await replica.describe(self._model, self._version, deadline)
        except _AWAY as error:
            self._rest(replica, error)
            raise
        if replica.failures:
            _log.info("replica %s is back", replica.endpoint)
        replica.failures, replica.rests_until = 0, 0.0
        return description

    def _rest(self, replica: Replica, error: BaseException) -> None:
        if not replica.failures:
            level = logging.INFO if isinstance(error, Unavailable) else logging.WARNING
            _log.log(level, "skipping replica %s for now: %s", replica.endpoint, error)
        replica.rest()


def signature(spec: ModelSpec) -> tuple[object, ...]:
    """What decides how a batch is sent and read."""
    return spec.inputs, spec.outputs, spec.max_batch_size, spec.decoupled, spec.stateful


def _check_same(ours: ModelSpec, theirs: ModelSpec, replica: Replica) -> None:
    if signature(ours) != signature(theirs):
        raise InputError(
            f"the replicas serve different signatures of model {ours.name!r}: {replica.endpoint} "
            f"has {_summary(theirs)}, and another has {_summary(ours)}"
        )


def _summary(spec: ModelSpec) -> str:
    kind = ", decoupled" * spec.decoupled + ", stateful" * spec.stateful
    inputs, outputs = (", ".join(map(str, tensors)) for tensors in (spec.inputs, spec.outputs))
    return f"[{inputs} -> {outputs}; max_batch_size {spec.max_batch_size}{kind}]"

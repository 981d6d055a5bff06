"""Choosing among the servers that hold a model, and bringing back those that failed."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Collection
from functools import partial
from time import monotonic

from fastnn_client._errors import (
    ConnectError,
    FastNNError,
    InputError,
    ModelChanged,
    ModelNotFound,
    ProtocolError,
    RequestTimeout,
    TransportError,
    Unavailable,
)
from fastnn_client._protocol.arguments import Headers
from fastnn_client._protocol.endpoint import Endpoint
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import CONNECT_SECONDS, Cancellation, Deadline
from fastnn_client._transports.replica import Description, Replica
from fastnn_client._transports.retrying import is_transient, may_hide_restart, outcome_unknown
from fastnn_client._transports.waiting import IOMode

_log = logging.getLogger("fastnn_client")

_REPLICA_FAULTS = (TransportError, Unavailable, ModelNotFound, ModelChanged, ProtocolError)
_SECONDS_FOR_VERSIONS = 1.0


class Replicas:
    def __init__(self, members: list[Replica], io: IOMode, closing: Cancellation) -> None:
        self.members, self._io, self._closing = members, io, closing
        self._alone = len(members) == 1
        members[0].healthy = self._alone  # it has no other's signature to match
        self._turn = itertools.count()
        self._lock = threading.RLock()  # a stream's finalizer may release at any point

    async def describe(self, deadline: Deadline) -> Description:
        """The model as every replica that answers describes it."""
        if self._alone:
            _check_not_held(self.members[0])
            return await self.members[0].describe(deadline)
        found: list[tuple[Replica, Description]] = []
        errors: list[FastNNError] = []
        for replica in sorted(self.members, key=lambda member: member.failure is not None):
            if found and replica.failure is not None:
                replica.healthy = False  # so it is checked in the background
                continue
            try:
                left = len(self.members) - len(errors)
                found.append((replica, await self._describe(replica, deadline, left)))
            except _REPLICA_FAULTS as error:
                errors.append(error)
        if not found:
            chosen = _worth_waiting_for(errors)
            chosen.args = ("no replica answers: " + "; ".join(map(str, errors)),)
            raise chosen
        for number, (replica, description) in enumerate(found):
            for _, earlier in found[:number]:
                _check_same(earlier.spec, description.spec, replica)
            self._mark_healthy(replica)
        return found[0][1]

    async def versions(self, deadline: Deadline) -> tuple[str, ...] | None:
        """The model's versions on the first healthy replica that answers, if there is one."""
        if self._alone:
            _check_not_held(self.members[0])
            return await self.members[0].versions(deadline)
        for replica in self.members:
            if replica.healthy and replica.failure is None:
                step = deadline.within(min(_SECONDS_FOR_VERSIONS, deadline.remaining() / 4))
                try:
                    return await replica.versions(step)
                except _REPLICA_FAULTS as error:
                    deadline.check_cancelled()
                    self.mark_failed(replica, error)
        return None

    async def first_endpoint(self, deadline: Deadline) -> Endpoint:
        """The first replica whose port says which protocol it speaks."""
        for replica in self.members[:-1]:
            with contextlib.suppress(TransportError):
                await replica.reach(deadline)
                return replica.endpoint
        await self.members[-1].reach(deadline)
        return self.members[-1].endpoint

    async def acquire(
        self,
        spec: ModelSpec,
        deadline: Deadline,
        version: str = "",
        avoid: Collection[Replica] = (),
    ) -> Replica:
        """The least busy healthy replica, counted as busier until it is released."""
        if self._alone:
            replica = self.members[0]
            if replica.retry_after_ends:
                _check_not_held(replica)
            if not replica.healthy:
                await self._check(replica, spec, version, deadline, 1)
            return replica
        candidates = [member for member in self.members if member not in avoid]
        ready = self.ready(avoid) or [await self._find(candidates, spec, version, deadline)]
        now, turn = monotonic(), next(self._turn) % len(ready)
        with self._lock:
            in_turn = ready[turn:] + ready[:turn]
            replica = min(in_turn, key=lambda r: (r.backoff_ends > now, r.in_flight))
            replica.in_flight += 1
            due = [r for r in candidates if not r.healthy and r.backoff_ends <= now]
            for failed in due:
                failed.backoff_ends = now + CONNECT_SECONDS  # one check at a time
        for failed in due:
            check = partial(self._check_in_background, failed, spec, deadline.headers)
            self._io.spawn(check, self._closing)
        return replica

    def release(self, replica: Replica, error: BaseException | None = None) -> None:
        if error is not None and may_hide_restart(error):
            replica.doubt()
        if not self._alone:
            with self._lock:
                replica.in_flight -= 1
            if isinstance(error, _REPLICA_FAULTS):
                self.mark_failed(replica, error)
            elif error is None and replica.healthy and replica.failure is not None:
                replica.end_backoff()

    def ready(self, avoid: Collection[Replica] = ()) -> list[Replica]:
        """The replicas that can be sent a request now."""
        now = monotonic()
        return [
            member
            for member in self.members
            if member.healthy and member.retry_after_ends <= now and member not in avoid
        ]

    def outage(self) -> FastNNError | None:
        """The failure of a replica that is expected back, if there is one."""
        for member in self.members:
            if (failure := member.failure) is not None and (
                is_transient(failure) or isinstance(failure, RequestTimeout)
            ):
                return Unavailable(f"replica {member.endpoint} is away: {failure}")
        return None

    def mark_failed(self, replica: Replica, error: FastNNError, at_least: float = 0.0) -> None:
        """Back off. Unless the server itself refused, it must pass a check to be used again."""
        with self._lock:
            is_news = replica.failure is None and not self._alone
            if isinstance(error, ConnectError) or outcome_unknown(error):
                replica.healthy = False
            replica.back_off(type(error)(str(error)), at_least)  # a copy holds no frames or batch
        if is_news:
            level = logging.INFO if type(error) is Unavailable else logging.WARNING
            _log.log(level, "skipping replica %s for now: %s", replica.endpoint, error)

    async def _find(
        self, candidates: list[Replica], spec: ModelSpec, version: str, deadline: Deadline
    ) -> Replica:
        """With none ready, the first that passes a check."""
        errors: list[FastNNError] = []
        for replica in sorted(candidates, key=lambda r: (r.retry_after_ends, r.backoff_ends)):
            try:
                _check_not_held(replica)
                if not replica.healthy:
                    left = len(candidates) - len(errors)
                    await self._check(replica, spec, version, deadline, left)
                return replica
            except _REPLICA_FAULTS as error:
                errors.append(error)
        raise _worth_waiting_for(errors)

    async def _check(
        self, replica: Replica, spec: ModelSpec, version: str, deadline: Deadline, left: int
    ) -> None:
        theirs = (await self._describe(replica, deadline, left)).spec
        if version and theirs.versions and version not in theirs.versions:
            error = ModelNotFound(f"{replica.endpoint} has no version {version} of {spec.name!r}")
            self.mark_failed(replica, error)
            raise error
        if not self._alone:
            _check_same(spec, theirs, replica)
        self._mark_healthy(replica)

    async def _check_in_background(
        self, replica: Replica, spec: ModelSpec, headers: Headers, cancellation: Cancellation | None
    ) -> None:
        deadline = Deadline(CONNECT_SECONDS, cancellation).sending(headers)
        try:
            await self._check(replica, spec, "", deadline, 1)
        except _REPLICA_FAULTS:
            pass  # it is backed off again
        except FastNNError as error:  # another signature, or credentials that it refuses
            if type(replica.failure) is not type(error) and not self._closing.cancelled:
                _log.warning("leaving out replica %s: %s", replica.endpoint, error)
            replica.back_off(type(error)(str(error)))

    async def _describe(self, replica: Replica, deadline: Deadline, left: int) -> Description:
        """Describe one of `left` replicas that share the time."""
        seconds = min(CONNECT_SECONDS, deadline.remaining() / left)
        step = deadline if left == 1 and seconds < CONNECT_SECONDS else deadline.within(seconds)
        try:
            return await replica.describe(step)
        except _REPLICA_FAULTS as error:
            deadline.check_cancelled()
            replica.healthy, replica.backoff_ends = False, 0.0
            self.mark_failed(replica, error)
            if isinstance(error, RequestTimeout) and step is not deadline:
                raise ConnectError(f"cannot connect to {replica.endpoint}: {error}") from None
            raise

    def _mark_healthy(self, replica: Replica) -> None:
        if replica.failure is not None:
            _log.info("replica %s is back", replica.endpoint)
        replica.healthy = True
        replica.end_backoff()


def signature(spec: ModelSpec) -> tuple[object, ...]:
    """What decides how a batch is sent and read."""
    return spec.inputs, spec.outputs, spec.max_batch_size, spec.decoupled, spec.stateful


def _worth_waiting_for(errors: list[FastNNError]) -> FastNNError:
    return next(filter(is_transient, errors), errors[0])


def _check_not_held(replica: Replica) -> None:
    if (seconds := replica.retry_after_ends - monotonic()) > 0:
        error = Unavailable(f"{replica.endpoint} has asked for a pause, with Retry-After")
        error.retry_after = seconds
        raise error


def _check_same(ours: ModelSpec, theirs: ModelSpec, replica: Replica) -> None:
    if signature(ours) != signature(theirs):
        raise InputError(
            f"the replicas serve different signatures of model {ours.name!r}: {replica.endpoint} "
            f"has {_summary(theirs)}, and another has {_summary(ours)}"
        )
    for version in set(ours.versions) & set(theirs.versions):
        if ours._exports.get(version) != theirs._exports.get(version):
            raise InputError(
                f"the replicas serve different exports as version {version} of model "
                f"{ours.name!r}: {replica.endpoint} has other weights or labels than another. "
                "Give each export a version number of its own"
            )


def _summary(spec: ModelSpec) -> str:
    kind = ", decoupled" * spec.decoupled + ", stateful" * spec.stateful
    inputs, outputs = (", ".join(map(str, tensors)) for tensors in (spec.inputs, spec.outputs))
    return f"[{inputs} -> {outputs}; max_batch_size {spec.max_batch_size}{kind}]"

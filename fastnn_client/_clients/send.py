"""One batch's way to the model and back: bind, split, send, join."""

import logging
from collections.abc import Collection
from functools import partial
from time import perf_counter
from typing import Any

import torch

from fastnn_client._binding.binding import Binder, Bound
from fastnn_client._binding.devices import move_to
from fastnn_client._binding.splitting import empty_reply, join, split, without_batch_axis
from fastnn_client._clients.recovery import Recovery
from fastnn_client._clients.session import Session
from fastnn_client._errors import FastNNError, InputError, ModelChanged, RequestTimeout, ServerError
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.messages import Reply, Request, Tensor
from fastnn_client._protocol.outputs import Outputs, outputs_from
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.watchdog import Attempt, Watchdog


class PreparedBatch:
    """A batch bound to the model as it was last described."""

    __slots__ = ("_call", "_render", "_session", "_started", "binder", "bound", "wanted")

    def __init__(self, session: Session, binder: Binder, batch: Any, call: Call) -> None:
        if binder.spec.stateful and "sequence_id" not in call.parameters:
            raise InputError(f"model {binder.spec.name!r} is stateful: use client.sequence()")
        self._session, self._call, self.binder = session, call, binder
        self.wanted = binder.select_outputs(call.outputs)
        self.bound: Bound = binder.bind(batch)
        assert session.description is not None
        self._render = session.description.render_response
        self._started = perf_counter()

    def request(self, inputs: tuple[Tensor, ...], version: str) -> Request:
        call = self._call
        if self.wanted or version != call.version:
            call = call._replace(outputs=self.wanted, version=version)
        return Request(self.binder.spec, inputs, call)

    def finish(self, reply: Reply) -> Outputs:
        session, binder = self._session, self.binder
        if self.wanted and len(reply.outputs) > len(self.wanted):
            reply = reply._replace(outputs=tuple(t for t in reply.outputs if t.name in self.wanted))
        if self.bound.added_batch_axis:
            reply = without_batch_axis(reply, binder.spec)
        if self._call.request_id:
            reply = reply._replace(request_id=self._call.request_id)
        seconds = perf_counter() - self._started
        if session.log.isEnabledFor(logging.DEBUG):
            sent, got = _listing(self.bound.inputs), _listing(reply.outputs)
            session.log.debug("%s: %s -> %s in %.1f ms", binder.spec.name, sent, got, seconds * 1e3)
        model = session.model_of(reply.spec or binder.spec, reply.version)
        outputs = outputs_from(reply, model, binder.output_names, seconds, self._render)
        if session.settings.device or session.settings.shared_gpu:
            move_to(outputs, session.settings.device or torch.device("cpu"))
        return outputs


def _listing(tensors: tuple[Tensor, ...]) -> str:
    return ", ".join(f"{t.name} {t.datatype} {list(t.array.shape)}" for t in tensors)


async def request(session: Session, batch: Any, call: Call, deadline: Deadline) -> Outputs:
    call, deadline.headers, recovery = session.counted(call), call.headers, Recovery(session)
    while True:
        binder = session.binder or await session.describe(deadline)
        pieces = None
        try:
            prepared = PreparedBatch(session, binder, batch, call)
            pieces = split(prepared.bound, binder.spec)
            if len(pieces) == 1:
                message = prepared.request(pieces[0], call.version)
                reply = await _send(session, message, deadline, recovery)
            else:
                reply = await _send_pieces(session, prepared, pieces, call.version, deadline)
        except FastNNError as error:
            if not await recovery.refresh(binder, call, deadline, error, sent=bool(pieces)):
                raise
        else:
            if binder.expects(reply) or not await recovery.refresh(
                binder, call, deadline, None, sent=True
            ):
                return prepared.finish(reply)


def default_concurrency(session: Session, spec: ModelSpec) -> int:
    """For each instance of the model, one request that runs and one that waits its turn."""
    return min(max(4, 2 * spec.instances * len(session.replicas.members)), 32)


async def _send_pieces(
    session: Session, prepared: PreparedBatch, pieces: list[Any], version: str, deadline: Deadline
) -> Reply:
    spec = prepared.binder.spec
    if not pieces:
        session.check_open()
        return empty_reply(spec, version or "".join(spec.versions[-1:]), prepared.wanted)
    version = version or await session.pin_version(deadline)

    async def send(message: Request, cancellation: Cancellation | None) -> Reply:
        in_line = deadline.under(cancellation, session.answers)
        return await _send(session, message, in_line, Recovery(session))

    pool = session.io.pool(default_concurrency(session, spec), deadline.cancellation)
    try:
        for number, piece in enumerate(pieces):
            message = prepared.request(piece, version)
            pool.start(partial(send, message._replace(call=message.call.for_item(number))))
        replies: list[Reply] = [await pool.take() for _ in pieces]
    finally:
        pool.close()
    if len({(reply.spec or spec)._exports.get(version) for reply in replies}) > 1:
        raise ModelChanged(f"model {spec.name!r} was replaced between the pieces of a split batch")
    return join(replies, pieces)


async def _send(
    session: Session, message: Request, deadline: Deadline, recovery: Recovery
) -> Reply:
    """Send one message until it is answered."""
    replicas, version = session.replicas, message.call.version
    while True:
        replica = failure = None
        session.check_open(deadline)
        try:
            replica = await replicas.acquire(message.spec, deadline, version, recovery.avoid)
            if session.watchdog is None:
                reply = await replica.infer(message, deadline)
            else:
                hedged = _HedgedAttempt(session, replica, message, deadline, recovery.avoid)
                reply = await hedged.run(session.watchdog)
        except FastNNError as error:
            session.check_open(deadline)  # a cancellation is not the replica's fault
            failure = error
        else:
            deadline.record_answer()
            return reply
        finally:
            if replica is not None:
                replicas.release(replica, failure)
        await recovery.retry_or_raise(failure, deadline, replica, version)


class _HedgedAttempt:
    """An attempt that is also sent to another replica if it stalls. The first answer counts.

    The first is not given up, as a slow answer cannot be told from one that will never come.
    """

    def __init__(
        self,
        session: Session,
        replica: Replica,
        message: Request,
        deadline: Deadline,
        avoid: Collection[Replica],
    ) -> None:
        self._session, self._replica, self._message = session, replica, message
        self._cancellation = Cancellation(deadline.cancellation)
        self._deadline, self._avoid = deadline.under(self._cancellation), avoid
        self._second_answer: Reply | ServerError | None = None

    async def run(self, watchdog: Watchdog) -> Reply:
        attempt = Attempt(self._replica, self._deadline, self._on_frozen, self._on_overdue)
        reply = None
        try:
            watchdog.watch(attempt)
            reply = await self._replica.infer(self._message, self._deadline)
            return reply
        except FastNNError:
            if self._second_answer is None:
                raise
            if isinstance(self._second_answer, ServerError):
                raise self._second_answer from None
            return self._second_answer
        finally:
            watchdog.unwatch(attempt, answered=reply is not None)
            self._cancellation.cancel()  # the second attempt, if it still runs
            self._cancellation.detach()

    def _on_frozen(self) -> None:
        self._session.io.spawn(partial(self._resend, ()), self._cancellation)

    def _on_overdue(self) -> None:
        tried = [*self._avoid, self._replica]
        # Any other will do: one that failed may be back, with no request left to notice it.
        if any(member not in tried for member in self._session.replicas.members):
            self._session.io.spawn(partial(self._resend, tried), self._cancellation)

    async def _resend(self, tried: Collection[Replica], cancellation: Cancellation | None) -> None:
        session, deadline = self._session, self._deadline.under(cancellation)
        try:
            recovery = Recovery(session, excluded=tried)
            message = self._message._replace(trusts_idle_connections=False)
            self._second_answer = await _send(session, message, deadline, recovery)
        except FastNNError as error:
            if type(error) is not ServerError:  # only the model's own error is an answer
                return
            self._second_answer = error
        if tried:
            # The server answers pings, so a check would let it back in at once.
            stall = RequestTimeout("another replica answered a request that it still holds")
            session.replicas.mark_failed(self._replica, stall, at_least=deadline.seconds)
        self._cancellation.cancel()

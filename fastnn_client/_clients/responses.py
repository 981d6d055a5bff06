"""The stream of responses that a model sends for one batch."""

import os
import threading
from typing import Any, NamedTuple

from fastnn_client._binding.binding import Binder
from fastnn_client._binding.splitting import split
from fastnn_client._clients.recovery import Recovery
from fastnn_client._clients.send import PreparedBatch, request
from fastnn_client._clients.session import Session
from fastnn_client._errors import ConnectError, FastNNError
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.messages import Request
from fastnn_client._protocol.outputs import Outputs
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.interface import Replies
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.watchdog import Attempt


class Sent(NamedTuple):
    prepared: PreparedBatch
    request: Request
    replies: Replies
    deadline: Deadline


class ResponseStream:
    """`call.timeout` is the longest silence. A request that may be running is not sent again."""

    def __init__(
        self, session: Session, batch: Any, call: Call, parent: Cancellation | None = None
    ) -> None:
        self._session, self._batch, self._parent = session, batch, parent
        self._call = session.counted(call)
        self._cancellation = Cancellation(session.closing, parent)
        self._process = os.getpid()
        self._reading = threading.Lock()
        self._recovery: Recovery | None = Recovery(session, repeatable=False)  # until a response
        self._replica: Replica | None = None
        self._sent: Sent | None = None
        self._answering: ModelSpec | None = None
        self._ended = False

    async def start(self) -> None:
        """Send the request, without waiting for an answer."""
        await self._step(read=False)

    async def next(self) -> Outputs | None:
        return await self._step(read=True)

    def close(self) -> None:
        if self._process != os.getpid():
            return  # a forked child's copy: the request is the parent's
        self._ended = True
        if self._reading.acquire(blocking=False):
            self._release(None)
            self._reading.release()
        self._cancellation.cancel()  # wakes a reader in another thread, which then releases
        self._cancellation.detach()

    async def _step(self, *, read: bool) -> Outputs | None:
        if not self._reading.acquire(blocking=False):
            raise FastNNError("a stream has one reader at a time")
        try:
            if self._recovery is not None:
                return await self._begin(self._recovery, read=read)
            if self._ended or not read:
                return None
            self._session.check_open()
            return await self._read(Deadline.of(self._call, self._cancellation))
        except BaseException as error:
            was_closed, self._ended = self._ended, True
            self._release(error)
            if isinstance(error, FastNNError):
                if was_closed:
                    return None
                self._session.check_open()
            raise
        finally:
            if self._ended:
                self._release(None)
            self._reading.release()

    async def _begin(self, recovery: Recovery, *, read: bool) -> Outputs | None:
        """Everything up to the first response, which is all that can be tried again."""
        session = self._session
        deadline = session.deadline(self._call.timeout, self._cancellation).sending(
            self._call.headers
        )
        while not self._ended:
            session.check_open(deadline)
            binder = session.binder or await session.describe(deadline)
            if self._sent is not None:
                binder = self._sent.prepared.binder
            elif read and answers_once(binder.spec):
                outputs = await request(session, self._batch, self._call, deadline)
                self._ended = True
                return outputs
            try:
                if self._sent is None:
                    await self._send(binder, deadline, recovery)
                return await self._read_first(deadline) if read and self._sent else None
            except FastNNError as error:
                replica = self._replica
                self._release(error)
                deadline = deadline.under(self._cancellation)
                if not await recovery.refresh(
                    binder, self._call, deadline, error, sent=replica is not None
                ):
                    await recovery.retry_or_raise(error, deadline, replica, self._call.version)
        return None

    async def _send(self, binder: Binder, deadline: Deadline, recovery: Recovery) -> None:
        session, spec, version = self._session, binder.spec, self._call.version
        prepared = PreparedBatch(session, binder, self._batch, self._call)
        if answers_once(spec):
            return  # a bad batch has been refused, and the first read sends a good one
        pieces = split(prepared.bound, spec, allowed=False)
        if not pieces:
            self._ended = True
            return
        self._replica = await session.replicas.acquire(spec, deadline, version, recovery.avoid)
        message = prepared.request(pieces[0], version)
        replies = await self._replica.stream(message, deadline)
        self._sent, self._answering = Sent(prepared, message, replies, deadline), None

    async def _read_first(self, deadline: Deadline) -> Outputs | None:
        """A replica that is frozen runs nothing, so the request may go to another."""
        watchdog, replica = self._session.watchdog, self._replica
        if watchdog is None or replica is None:
            outputs = await self._read(deadline)
        else:
            frozen = Cancellation()
            frozen.watch(self._cancellation.cancel)
            attempt = Attempt(replica, deadline, on_frozen=frozen.cancel)
            try:
                watchdog.watch(attempt)
                outputs = await self._read(deadline)
            except FastNNError:
                if not frozen.cancelled:
                    raise
            finally:
                watchdog.unwatch(attempt, answered=False)
            if frozen.cancelled:
                self._release(None)
                self._cancellation.detach()
                self._cancellation = Cancellation(self._session.closing, self._parent)
                raise ConnectError(f"{replica.endpoint} stopped answering")
        self._recovery = self._batch = None
        return outputs

    async def _read(self, deadline: Deadline) -> Outputs | None:
        assert self._sent is not None and self._replica is not None
        prepared, message, replies, first_deadline = self._sent
        while (reply := await replies.read(deadline)) is not None:
            if reply.outputs:
                if self._answering is None:
                    self._answering = await self._replica.confirm(message, reply.version, deadline)
                return prepared.finish(reply._replace(spec=self._answering))
        first_deadline.record_answer()
        self._ended = True
        return None

    def _release(self, error: BaseException | None) -> None:
        sent, replica, self._sent, self._replica = self._sent, self._replica, None, None
        if sent is not None:
            sent.replies.close()
        if replica is not None:
            self._leave(replica, error)

    def _leave(self, replica: Replica, error: BaseException | None) -> None:
        self._session.replicas.release(replica, None if self._cancellation.cancelled else error)


def answers_once(spec: ModelSpec) -> bool:
    """Such a model gets a plain request, as over HTTP a stream cannot carry every tensor."""
    return spec.config_known and not spec.decoupled

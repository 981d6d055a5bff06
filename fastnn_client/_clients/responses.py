"""The chunks that a model sends for one batch."""

import os
import threading
from typing import Any

from fastnn_client._clients.prepared import PreparedBatch
from fastnn_client._clients.send import may_be_stale, request
from fastnn_client._clients.session import Session
from fastnn_client._rules.retrying import never_ran
from fastnn_client._rules.splitting import split
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.interface import Replies
from fastnn_client._transports.replica import Replica
from fastnn_client._values.call_options import Call
from fastnn_client._values.errors import FastNNError
from fastnn_client._values.outputs import Outputs


class ResponseStream:
    """`call.timeout` is the longest silence. A request that may have begun is not resent."""

    def __init__(
        self, session: Session, batch: Any, call: Call, parent: Cancellation | None = None
    ) -> None:
        self._session, self._batch, self._call, self._parent = session, batch, call, parent
        self._cancellation = Cancellation()
        self._process = os.getpid()
        self._reading = threading.Lock()
        self._open: tuple[PreparedBatch, Replica, Replies] | None = None
        self._begun = self._delivered = self._ended = self._refreshed = False
        self._binder = session.binder
        self._failures = 0
        session.cancellations.add(self._cancellation)
        if parent:
            parent.watch(self._cancellation.cancel)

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
        if self._parent:
            self._parent.unwatch(self._cancellation.cancel)

    async def _step(self, *, read: bool) -> Outputs | None:
        if not self._reading.acquire(blocking=False):
            raise FastNNError("a stream has one reader at a time")
        deadline = Deadline(self._call.timeout, self._cancellation)
        try:
            while not self._ended:
                try:
                    self._session.check_open(deadline)
                    if not self._begun:
                        await self._send(deadline)
                    return await self._read(deadline) if read else None
                except FastNNError as error:
                    if not self._ended:
                        await self._recover(error, deadline)
            return None
        except BaseException:
            self._ended = True
            raise
        finally:
            if self._ended:
                self._release(None)
            self._reading.release()

    async def _send(self, deadline: Deadline) -> None:
        session = self._session
        self._binder = binder = session.binder or await session.describe(deadline)
        prepared = PreparedBatch(session, binder, self._batch, self._call)
        # A model known to answer once needs no stream, which over HTTP carries less.
        if binder.spec.decoupled or binder.spec.max_batch_size is None:
            pieces = split(prepared.bound, binder.spec, allowed=False)
            self._ended = self._ended or not pieces
            for inputs in pieces:
                replica = await session.replicas.acquire(binder.spec, deadline)
                try:
                    transport = await replica.reach(deadline)
                    replies = await transport.stream(
                        prepared.request(inputs, self._call.version), deadline
                    )
                except BaseException as error:
                    session.replicas.release(replica, error)
                    raise
                self._open = prepared, replica, replies
        self._begun = True

    async def _read(self, deadline: Deadline) -> Outputs | None:
        if self._ended:
            return None
        if self._open is None:
            self._delivered = True  # request() has its own retries
            outputs = await request(self._session, self._batch, self._call, deadline)
            self._ended = True
            return outputs
        prepared, _, replies = self._open
        while (reply := await replies.read(deadline)) is not None:
            if reply.outputs:
                self._delivered, self._batch = True, None
                return prepared.finish(reply)
        self._ended = True
        return None

    async def _recover(self, error: FastNNError, deadline: Deadline) -> None:
        """Return if the request is to be sent again, and raise if not."""
        session = self._session
        self._release(None if self._cancellation.event.is_set() else error)
        self._begun = False
        session.check_open(deadline)
        if self._delivered or self._binder is None:
            raise error
        if never_ran(error) or session.replicas.has_another(error):
            self._failures += 1
            spare = self._failures < len(session.replicas.members)
            if not (spare and session.replicas.has_another(error)):
                await session.pause_or_raise(error, self._failures, deadline)
            return
        if self._refreshed or not may_be_stale(error, self._binder.spec):
            raise error
        self._refreshed = True
        if not await session.has_changed(self._binder, deadline):
            raise error

    def _release(self, error: FastNNError | None) -> None:
        if self._open is not None:
            (_, replica, replies), self._open = self._open, None
            replies.close()
            self._session.replicas.release(replica, error)

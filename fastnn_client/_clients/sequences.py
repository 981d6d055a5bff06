"""Requests to a stateful model that belong together."""

import contextlib
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import Self, Unpack

from fastnn_client._clients.prepared import PreparedBatch
from fastnn_client._clients.session import Session
from fastnn_client._rules.retrying import never_ran
from fastnn_client._rules.splitting import split
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.waiting import run_blocking
from fastnn_client._values.call_options import Call, CallOptions
from fastnn_client._values.errors import FastNNError, InputError, InvalidRequest, ServerError
from fastnn_client._values.messages import Parameter, Request
from fastnn_client._values.outputs import Outputs

_SECONDS_TO_END = 5.0


class _Steps:
    def __init__(self, session: Session, make_call: Callable[[CallOptions], Call]) -> None:
        self._session = session
        self._make_call = make_call  # a bound method, so it keeps the client alive
        self._id: Parameter = 0
        self._replica: Replica | None = None
        self._last: Request | None = None
        self._version = ""
        self._unusable = ""

    async def _step(self, batch: Any, end: bool, options: CallOptions) -> Outputs:
        if self._unusable:
            raise InputError(f"this sequence {self._unusable}")
        call = self._make_call(options)
        self._unusable = "takes one request at a time"
        try:
            return await self._send(batch, end, call)
        finally:
            if self._unusable == "takes one request at a time":
                self._unusable = ""

    async def _send(self, batch: Any, end: bool, call: Call) -> Outputs:
        session, deadline = self._session, Deadline(call.timeout)
        session.check_open()
        binder = session.binder or await session.describe(deadline)
        spec = binder.spec
        if not spec.stateful and spec.max_batch_size is not None:
            raise InputError(f"model {spec.name!r} is not stateful: use client.request()")
        self._id = self._id or _new_id(spec._sequence_id_type)
        flags = {"sequence_id": self._id, "sequence_start": self._last is None, "sequence_end": end}
        call = call._replace(parameters={**call.parameters, **flags})
        prepared = PreparedBatch(session, binder, batch, call)
        pieces = split(prepared.bound, spec, allowed=False)
        if not pieces:
            raise InputError("a step of a sequence needs a row, and the batch has none")
        message = prepared.request(pieces[0], self._version or call.version)
        self._replica = self._replica or await session.replicas.acquire(spec, deadline)

        try:
            reply = await self._replica.infer(message, deadline)
        except BaseException as error:
            if not (never_ran(error) or isinstance(error, InvalidRequest)):
                self._last = message
                if not isinstance(error, ServerError):
                    self._unusable = "is in an unknown state, as a step got no answer"
            raise
        self._last, self._version = message, reply.version
        if end:
            self._last = None
            await self._end()
        return prepared.finish(reply)

    async def _end(self) -> None:
        """The server ends a sequence only with a request, so send one of zeros."""
        replica, last = self._replica, self._last
        self._replica = self._last = None
        self._unusable = "has ended"
        if replica is None:
            return
        self._session.replicas.release(replica)
        if last is not None and not self._session.closed:
            blanks = tuple(
                t._replace(array=np.full_like(t.array, b"" if t.datatype == "BYTES" else 0))
                for t in last.inputs
            )
            flags = {**last.parameters, "sequence_start": False, "sequence_end": True}
            deadline = Deadline(min(_SECONDS_TO_END, self._session.settings.timeout))
            # If this fails, the server drops the sequence once it has been idle for long enough.
            with contextlib.suppress(FastNNError):
                await replica.infer(last._replace(inputs=blanks, parameters=flags), deadline)


class Sequence(_Steps):
    """Requests that share state on the server. They stay on one replica and are never retried.

    Leaving the `with` block ends the sequence. Unless a request had `end=True`, that takes one
    more request, of zeros and empty strings, whose answer is dropped.
    """

    def request(self, batch: Any, *, end: bool = False, **options: Unpack[CallOptions]) -> Outputs:
        """Send the next step. `end` marks the last."""
        return run_blocking(self._step(batch, end, options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._end())


class AsyncSequence(_Steps):
    """`Sequence` for `async with`."""

    async def request(
        self, batch: Any, *, end: bool = False, **options: Unpack[CallOptions]
    ) -> Outputs:
        """Send the next step. `end` marks the last."""
        return await self._step(batch, end, options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._end()


def _new_id(datatype: str) -> Parameter:
    if datatype == "STRING":
        return secrets.token_hex(16)
    return 1 + secrets.randbelow(2**31 - 1 if datatype.endswith("32") else 2**63 - 1)

"""Requests to a stateful model that belong together."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from typing_extensions import Self, Unpack

from fastnn_client._binding.containers import snapshot
from fastnn_client._binding.devices import on_host
from fastnn_client._binding.splitting import split
from fastnn_client._clients.recovery import Recovery, restarting
from fastnn_client._clients.responses import ResponseStream, Sent, answers_once
from fastnn_client._clients.send import PreparedBatch
from fastnn_client._clients.session import Session
from fastnn_client._clients.streams import AsyncStream, Stream
from fastnn_client._errors import ConnectError, FastNNError, InputError
from fastnn_client._protocol.call_options import Call, CallOptions, Parameter
from fastnn_client._protocol.messages import Request
from fastnn_client._protocol.outputs import Outputs
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.replica import Replica
from fastnn_client._transports.retrying import is_transient, outcome_unknown
from fastnn_client._transports.waiting import run_blocking

_SECONDS_TO_END = 5.0


class _State(Enum):
    OPEN = auto()
    UNKNOWN = auto()  # a step may or may not have counted
    ENDED = auto()


class _Step(NamedTuple):
    prepared: PreparedBatch
    message: Request
    replica: Replica
    end: bool


class _Steps:
    """One sequence. A step holds the turn from `begin` until `succeed` or `fail`."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._state, self._turn = _State.OPEN, threading.Lock()
        self._id: Parameter = 0
        self._replica: Replica | None = None
        self._version = ""
        self._has_started = False
        self._last_sent: Request | None = None  # while the server may hold a slot for us
        self._failure: BaseException | None = None  # of the last step

    async def request(self, batch: Any, end: bool, call: Call, deadline: Deadline) -> Outputs:
        step = await self.begin(batch, end, call, deadline)
        try:
            reply = await step.replica.infer(step.message, deadline)
        except BaseException as error:
            # A decoupled model that answers twice, or never, has run all the same.
            miscounted = isinstance(error, InputError) and step.message.spec.decoupled
            self.fail(step, None if miscounted else error)
            raise
        self.succeed(step, reply.version)
        return step.prepared.finish(reply)

    async def begin(self, batch: Any, end: bool, call: Call, deadline: Deadline) -> _Step:
        if self._state is _State.ENDED:
            raise InputError("this sequence has ended")
        if self._state is _State.UNKNOWN:
            raise InputError(
                "this sequence is in an unknown state, as a step got no whole answer: "
                "begin a new one"
            )
        if not self._turn.acquire(blocking=False):
            raise InputError(
                "this sequence takes one request at a time: wait for the last step's answer, "
                "or read its stream to the end"
            )
        try:
            return await self._prepare(batch, end, call, deadline)
        except BaseException:
            self._turn.release()
            raise

    def succeed(self, step: _Step, version: str) -> None:
        self._has_started, self._version = True, version or self._version
        self._last_sent, self._failure = step.message, None
        if step.end:
            self._leave()
        self._turn.release()

    def fail(self, step: _Step, error: BaseException | None) -> None:
        """`None` stands for a step that was given up."""
        if self._state is _State.OPEN and (error is None or outcome_unknown(error)):
            self._state = _State.UNKNOWN
        # Even a step that the model refuses takes a slot.
        if self._last_sent is None and not isinstance(error, ConnectError | InputError):
            self._last_sent = step.message
        self._failure = error
        if self._last_sent is None:  # nothing ties the sequence to this replica yet
            self._release_replica()
        self._turn.release()

    async def end(self) -> None:
        """The server ends a sequence only with a request, so send one of zeros."""
        replica, last = self._replica, self._last_sent
        self._leave()
        if replica is None or last is None or self.session.closed:
            return
        blanks = tuple(
            t._replace(array=np.full_like(t.array, b"" if t.datatype == "BYTES" else 0))
            for t in map(on_host, last.inputs)
        )
        message = last._replace(inputs=blanks).with_parameters(self._flags(end=True))
        deadline = Deadline(min(_SECONDS_TO_END, self.session.settings.timeout))
        # If this fails, the server drops the sequence once it has been idle for long enough.
        with contextlib.suppress(FastNNError):
            await replica.infer(message, deadline)

    async def _prepare(self, batch: Any, end: bool, call: Call, deadline: Deadline) -> _Step:
        session = self.session
        session.check_open(deadline)
        binder = session.binder or await session.describe(deadline)
        spec = binder.spec
        self._id = self._id or _new_id(spec._sequence_id_type)
        call = call._replace(parameters={**call.parameters, **self._flags(end)})
        prepared = PreparedBatch(session, binder, batch, call)
        pieces = split(prepared.bound, spec, allowed=False)
        if not pieces:
            raise InputError("a step of a sequence needs a row, and the batch has none")
        message = prepared.request(pieces[0], self._version or call.version)
        self._replica = self._replica or await session.replicas.acquire(
            spec, deadline, call.version
        )
        return _Step(prepared, message, self._replica, end)

    def _flags(self, end: bool) -> dict[str, Parameter]:
        """After a failed first step, the next starts the sequence anew."""
        start = not self._has_started
        return {"sequence_id": self._id, "sequence_start": start, "sequence_end": end}

    def _leave(self) -> None:
        self._release_replica()
        self._state, self._last_sent = _State.ENDED, None

    def _release_replica(self) -> None:
        replica, self._replica = self._replica, None
        if replica is not None:
            self.session.replicas.release(replica, self._failure)


class _StepResponses(ResponseStream):
    """The responses to one step, which is sent once, to the sequence's own replica."""

    def __init__(self, steps: _Steps, batch: Any, end: bool, call: Call) -> None:
        super().__init__(steps.session, snapshot(batch), call)
        self._steps, self._is_last = steps, end
        self._open_step: _Step | None = None
        self._only: Outputs | None = None
        self._version = ""

    async def _begin(self, recovery: Recovery, *, read: bool) -> Outputs | None:
        session, steps, self._recovery = self._session, self._steps, None
        if self._ended:
            return None
        deadline = Deadline.of(self._call, self._cancellation)
        if answers_once((session.binder or await session.describe(deadline)).spec):
            self._only = await steps.request(self._batch, self._is_last, self._call, deadline)
        else:
            step = await steps.begin(self._batch, self._is_last, self._call, deadline)
            self._open_step, self._replica = step, step.replica
            replies = await step.replica.stream(step.message, deadline)
            self._sent = Sent(step.prepared, step.message, replies, deadline)
        return await self._read(deadline) if read else None

    async def _read(self, deadline: Deadline) -> Outputs | None:
        if (step := self._open_step) is None:
            self._ended = True
            return self._only
        if (outputs := await super()._read(deadline)) is not None:
            self._version = outputs.model_version
        else:
            self._open_step = None
            self._steps.succeed(step, self._version)
        return outputs

    def _leave(self, replica: Replica, error: BaseException | None) -> None:
        if self._open_step is not None:
            self._steps.fail(self._open_step, error)


class _BaseSequence:
    def __init__(self, session: Session, make_call: Callable[[CallOptions], Call]) -> None:
        self._steps = _Steps(session)
        self._make_call = make_call  # a bound method, so it keeps the client alive
        self._streams: WeakSet[_StepResponses] = WeakSet()

    async def _request(self, batch: Any, end: bool, options: CallOptions) -> Outputs:
        call = self._make_call(options)
        return await self._steps.request(batch, end, call, Deadline.of(call))

    def _responses(self, batch: Any, end: bool, options: CallOptions) -> _StepResponses:
        self._streams.add(made := _StepResponses(self._steps, batch, end, self._make_call(options)))
        return made

    async def _end(self) -> None:
        for responses in list(self._streams):
            responses.close()
        await self._steps.end()


class Sequence(_BaseSequence):
    """Requests that share state on the server. They stay on one replica and are never retried.

    Leaving the `with` block ends the sequence. Unless a request had `end=True`, that takes one
    more request, of zeros and empty strings, whose answer is dropped.
    """

    def request(self, batch: Any, *, end: bool = False, **options: Unpack[CallOptions]) -> Outputs:
        """Send the next step. `end` marks the last."""
        return run_blocking(self._request(batch, end, options))

    def stream(
        self, batch: Any, *, end: bool = False, **options: Unpack[CallOptions]
    ) -> Stream[Outputs]:
        """Send the next step to a decoupled model, over gRPC, and iterate over its responses.

        Read them all before the next step. A stream that is left early cancels the sequence.
        """
        responses = self._responses(batch, end, options)
        run_blocking(responses.start())
        return Stream(responses, self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._end())


class AsyncSequence(_BaseSequence):
    """`Sequence` for `async with`."""

    async def request(
        self, batch: Any, *, end: bool = False, **options: Unpack[CallOptions]
    ) -> Outputs:
        """Send the next step. `end` marks the last."""
        return await self._request(batch, end, options)

    def stream(
        self, batch: Any, *, end: bool = False, **options: Unpack[CallOptions]
    ) -> AsyncStream[Outputs]:
        """Iterate over a decoupled model's responses to the next step."""
        return AsyncStream(self._responses(batch, end, options), self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._end()


async def run_sequence(
    session: Session, batches: Iterable[Any], call: Call, deadline: Deadline
) -> list[Outputs]:
    """The outputs of each batch, as the steps of one sequence. Each has `call.timeout` to itself.

    After a failure that may pass, all the steps are sent again as a new sequence.
    """
    kept = [(batch, session.counted(call.for_item(n))) for n, batch in enumerate(batches)]

    async def attempt() -> list[Outputs]:
        steps, outputs = _Steps(session), []
        try:
            for number, (batch, step_call) in enumerate(kept, 1):
                own = session.deadline(call.timeout, deadline.cancellation).sending(call.headers)
                outputs.append(await steps.request(batch, number == len(kept), step_call, own))
                own.record_answer()
        finally:
            await steps.end()
        return outputs

    return await restarting(session, attempt, deadline, is_transient)


def _new_id(datatype: str) -> Parameter:
    if datatype == "STRING":
        return secrets.token_hex(64)  # before 25.01, Triton mangles any of other than 128 bytes
    return 1 + secrets.randbelow(2**31 - 1 if datatype.endswith("32") else 2**63 - 1)

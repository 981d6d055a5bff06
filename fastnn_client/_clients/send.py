"""One batch's way to the model and back: bind, split, send, retry, join."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from fastnn_client._clients.prepared import PreparedBatch
from fastnn_client._clients.session import Session
from fastnn_client._rules.splitting import empty_reply, join, split
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._values.call_options import Call
from fastnn_client._values.errors import InputError, InvalidRequest, ServerError
from fastnn_client._values.messages import Reply, Request
from fastnn_client._values.outputs import Outputs
from fastnn_client._values.spec import ModelSpec


async def request(session: Session, batch: Any, call: Call, deadline: Deadline) -> Outputs:
    binder = session.binder or await session.describe(deadline)
    try:
        prepared = PreparedBatch(session, binder, batch, call)
        reply = await _send(session, prepared, call.version, deadline)
    except (InputError, ServerError) as error:
        if not may_be_stale(error, binder.spec) or not await session.has_changed(binder, deadline):
            raise
    else:
        if binder.expects(reply) or not await session.has_changed(binder, deadline):
            return prepared.finish(reply)
    prepared = PreparedBatch(session, session.binder or binder, batch, call)
    return prepared.finish(await _send(session, prepared, call.version, deadline))


def may_be_stale(error: Exception, spec: ModelSpec) -> bool:
    """Whether a model reloaded with another signature would fail like this."""
    return isinstance(error, InputError | InvalidRequest) or (
        spec.decoupled and type(error) is ServerError  # in a stream, an error has no code
    )


def default_concurrency(session: Session, spec: ModelSpec) -> int:
    """For each instance of the model, one request that runs and one that waits its turn."""
    return min(max(4, 2 * spec.instances * len(session.replicas.members)), 32)


async def _send(
    session: Session, prepared: PreparedBatch, version: str, deadline: Deadline
) -> Reply:
    spec = prepared.binder.spec
    pieces = split(prepared.bound, spec)
    if len(pieces) == 1:
        return await _send_piece(session, prepared.request(pieces[0], version), deadline)
    if not pieces:
        session.check_open()
        return empty_reply(spec, version or "".join(spec.versions[-1:]), prepared.wanted)

    version = version or await session.pin_version(deadline)

    async def send(message: Request, cancellation: Cancellation | None) -> Reply:
        return await _send_piece(session, message, deadline.under(cancellation))

    crew = session.io.pool(default_concurrency(session, spec), deadline.cancellation)
    try:
        for piece in pieces:
            crew.start(partial(send, prepared.request(piece, version)))
        return join([await crew.take() for _ in pieces], pieces)
    finally:
        crew.close()


def _send_piece(session: Session, message: Request, deadline: Deadline) -> Awaitable[Reply]:
    return session.retrying(partial(session.replicas.infer, message, deadline), deadline)

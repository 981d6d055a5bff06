"""Beginning a stream or a sequence again, where its caller has seen nothing of it yet."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastnn_client._clients.recovery import Recovery
from fastnn_client._clients.session import Session
from fastnn_client._errors import FastNNError
from fastnn_client._transports.deadline import Deadline

_Result = TypeVar("_Result")


async def restarting(
    session: Session,
    attempt: Callable[[], Awaitable[_Result]],
    deadline: Deadline,
    may_restart: Callable[[FastNNError], bool],
) -> _Result:
    """An attempt may outlast the timeout, so the time for retries runs from the first failure."""
    recovery, retry_window = Recovery(session), None
    while True:
        try:
            return await attempt()
        except FastNNError as error:
            if not may_restart(error):
                raise
            retry_window = retry_window or Deadline(deadline.seconds, deadline.cancellation)
            await recovery.retry_or_raise(error, retry_window)

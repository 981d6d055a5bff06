"""One gRPC call in flight, which its caller can leave at any moment.

Triton 2.51 crashes when a cancel meets the end of its request. So a caller never cancels: it
abandons the call, which is read on in the background and cancelled only if it stays open.
"""

from queue import SimpleQueue
from time import monotonic
from typing import Any

from fastnn_client._errors import TransportError
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import Mailbox

GRACE_SECONDS = 0.1  # for an abandoned call to end by itself

_READ_AHEAD_BYTES = 2**20
_BYTES_PER_MESSAGE = 100  # so that empty messages count too


class CallFailed(Exception):
    """A status other than OK. It keeps none of grpcio's objects alive."""

    def __init__(self, error: Any) -> None:
        self.code: str = error.code().name
        self.details: str = error.details() or ""
        self.metadata = dict(
            (*(error.initial_metadata() or ()), *(error.trailing_metadata() or ()))
        )


class Call:
    """Hands messages from grpcio's side to the caller. `None` follows the last."""

    def __init__(self, size: int) -> None:
        self.size = size  # of the request
        self.rpc: Any = None
        self.is_inside_grpc = True
        self.cancel_at: float | None = None
        self._messages: Mailbox[bytes | Exception | None] = Mailbox()
        self._room: SimpleQueue[None] | None = None
        self._delivered = self._taken = 0

    def deliver(self, message: bytes | Exception | None) -> None:
        self._messages.put(message)

    def deliver_when_there_is_room(self, message: bytes) -> None:
        """Hold the reading thread back while the caller is far behind."""
        if self.cancel_at is not None:
            return
        self._delivered += len(message) + _BYTES_PER_MESSAGE
        self.deliver(message)
        if self._delivered - self._taken > _READ_AHEAD_BYTES:
            room: SimpleQueue[None] = SimpleQueue()
            self._room = room
            while self._delivered - self._taken > _READ_AHEAD_BYTES and self.cancel_at is None:
                room.get()
            self._room = None

    def abandon(self, reason: str, grace: float) -> None:
        if self.cancel_at is None:
            self.cancel_at = monotonic() + grace
            self.deliver(TransportError(reason))
            if room := self._room:
                room.put(None)

    async def take(self, deadline: Deadline, blocks: bool) -> bytes | None:
        message = await self._messages.get(deadline, blocks)
        if isinstance(message, Exception):
            raise message
        self._taken += len(message or b"") + _BYTES_PER_MESSAGE
        if room := self._room:
            room.put(None)
        return message

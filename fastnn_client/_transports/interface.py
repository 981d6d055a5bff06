"""What the HTTP and gRPC transports do. Those for attempts and shared memory wrap either."""

from typing import Protocol

from fastnn_client._protocol.messages import Answer, Query, Reply, Request
from fastnn_client._transports.deadline import Deadline


class Replies(Protocol):
    """The responses to one request."""

    async def read(self, deadline: Deadline) -> Reply | None:
        """The next response, or `None` once the server has ended the stream."""

    def close(self) -> None:
        """Cancel the request if it still runs. Not during a `read`: a cancellation ends that."""


class Transport(Protocol):
    @property
    def connections_made(self) -> int:
        """How often it has connected. Each time, another server may have taken the address."""

    async def infer(self, request: Request, deadline: Deadline) -> Reply: ...

    async def stream(self, request: Request, deadline: Deadline) -> Replies: ...

    async def ask(self, query: Query, deadline: Deadline) -> Answer: ...

    async def close(self) -> None: ...

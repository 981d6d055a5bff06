"""One `client.map` for a whole run, with its measurements."""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._evaluation.latency import Latencies
from fastnn_client._values.errors import FastNNError, InputError
from fastnn_client._values.outputs import Outputs

T = TypeVar("T")


def require_blocking(client: FastNNClient) -> None:
    """Refuse the asyncio client, whose `map` cannot be iterated here."""
    if hasattr(client, "__aenter__"):
        raise InputError(
            "predict and evaluate take a FastNNClient; from asyncio, run them in asyncio.to_thread"
        )


class Requests:
    """Sends batches, and keeps their latencies and the version that answered."""

    def __init__(self, client: FastNNClient, concurrency: int | None, output: str | None) -> None:
        self.client = client
        self.latencies = Latencies()
        self.version = ""
        self._concurrency = concurrency
        self._outputs = None if output is None else [output]

    def send(
        self, batches: Iterable[tuple[Any, T]], describe: Callable[[T], str]
    ) -> Generator[tuple[Outputs, T], None, None]:
        """Each batch's outputs, beside the note that came with it.

        If a batch fails, `describe` says from its note which examples it held.
        """
        waiting: deque[T] = deque()
        unreadable: list[Exception] = []

        def inputs() -> Iterator[Any]:
            try:
                for batch, note in batches:
                    waiting.append(note)
                    yield batch
            except Exception as error:  # no request's fault, so raised as it is, in its turn
                unreadable.append(error)

        replies = self.client.map(inputs(), concurrency=self._concurrency, outputs=self._outputs)
        try:
            for outputs in replies:
                self.latencies.add(outputs.request_seconds)
                self.version = self.version or outputs.model_version
                yield outputs, waiting.popleft()
        except FastNNError as error:
            if not waiting:
                raise
            # The number that `map` gives the batch would mean nothing to the caller.
            reason = re.sub(r"^batch \d+: ", "", str(error))
            raise type(error)(f"{describe(waiting[0])}: {reason}") from error
        finally:
            replies.close()
        if unreadable:
            raise unreadable[0]

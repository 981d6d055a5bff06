"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

from fastnn_client._binding.containers import snapshot
from fastnn_client._clients import send
from fastnn_client._clients.base_client import BaseClient
from fastnn_client._clients.futures import Callback, notify
from fastnn_client._clients.generations import (
    AsyncGeneration,
    SpeechSource,
    TextSource,
    complete_each,
)
from fastnn_client._clients.mapping import OrderedMap, map_batches
from fastnn_client._clients.responses import ResponseStream
from fastnn_client._clients.sequences import AsyncSequence
from fastnn_client._clients.server import AsyncServer
from fastnn_client._clients.session import Session
from fastnn_client._clients.streams import AsyncStream
from fastnn_client._generation.options import GenerateOptions, Prompt, SpeakOptions
from fastnn_client._generation.speech import AudioChunk
from fastnn_client._generation.text import Completion
from fastnn_client._protocol.call_options import Call, CallOptions
from fastnn_client._protocol.outputs import Outputs
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import AsyncIO, run_blocking

_Result = TypeVar("_Result")

_submitted: set[asyncio.Task[Outputs]] = set()  # the loop holds its tasks only weakly


class AsyncFastNNClient(BaseClient):
    """`FastNNClient` for asyncio, with the same arguments, verbs and behaviour.

    `spec` and the other attributes that describe the model block if they are read before the
    first request. `await client.describe()` fills them in without blocking.
    """

    _package_suffix = ".aio"

    async def request(
        self, batch: Any, binary_data: bool = True, **options: Unpack[CallOptions]
    ) -> Outputs:
        """Run one batch through the model."""
        return await self._request(batch, self._call(options, binary_data))

    async def request_http(self, batch: Any, binary_data: bool = True) -> Outputs:
        """`request`, on a client that must be using HTTP."""
        self._require("http")
        return await self.request(batch, binary_data)

    async def request_grpc(self, batch: Any, binary_data: bool = True) -> Outputs:
        """`request`, on a client that must be using gRPC."""
        self._require("grpc")
        return await self.request(batch, binary_data)

    def submit(
        self, batch: Any, callback: Callback | None = None, **options: Unpack[CallOptions]
    ) -> asyncio.Task[Outputs]:
        """Start a request as a task. `callback(result, error)` is called exactly once."""
        self._session().check_open()
        kept = self._session().snapshot(batch)
        task = asyncio.ensure_future(self._request(kept, self._call(options)))

        def finish(done: asyncio.Task[Outputs]) -> None:
            _submitted.discard(done)
            if callback is not None:
                error = CancelledError() if done.cancelled() else done.exception()
                notify(callback, None if error else done.result(), error)

        _submitted.add(task)
        task.add_done_callback(finish)
        return task

    def map(
        self,
        batches: Iterable[Any] | AsyncIterable[Any],
        concurrency: int | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Outputs, None]:
        """Yield each batch's outputs in order. `batches` may be an asynchronous iterable."""
        return self._drain(map_batches(self._session(), batches, self._call(options), concurrency))

    def stream(self, batch: Any, **options: Unpack[CallOptions]) -> AsyncStream[Outputs]:
        """Iterate over a decoupled model's responses to one batch."""
        return AsyncStream(
            ResponseStream(self._session(), snapshot(batch), self._call(options)), self
        )

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGeneration:
        """Iterate over a language model's text as it arrives."""
        return AsyncGeneration(TextSource(self._session(), prompt, options), self)

    def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        concurrency: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[Completion, None]:
        """Run several prompts at once, and yield their completions in order."""
        return self._drain(complete_each(self._session(), prompts, options, concurrency))

    def speak(self, text: str, **options: Unpack[SpeakOptions]) -> AsyncStream[AudioChunk]:
        """Iterate over a speech model's audio as it arrives."""
        return AsyncStream(SpeechSource(self._session(), text, options), self)

    def sequence(self) -> AsyncSequence:
        """Begin a sequence of requests to a stateful model. Use it in an `async with` block."""
        return AsyncSequence(self._session(), self._call)

    async def describe(self) -> ModelSpec:
        """Read the model's description anew, and return the new `spec`."""
        return (await self._session().describe(Deadline(self._settings.timeout))).spec

    @property
    def server(self) -> AsyncServer:
        """The server's health, models and statistics."""
        return AsyncServer(self._session)

    async def close(self) -> None:
        """Free connections and shared memory. Requests still in flight fail."""
        self._closed = True
        for session in list(self._sessions.values()):  # those of other loops too
            await session.close()
        if closer := self._closers.pop((os.getpid(), asyncio.get_running_loop()), None):
            await closer.aclose()
        if triton_client := self._triton_clients.pop(os.getpid(), None):
            await triton_client.close()
        await asyncio.sleep(0)  # the loop closes sockets on its next turn

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._closers: dict[Any, AsyncGenerator[None, None]] = {}

    def _session(self) -> Session:
        """Connections belong to one event loop, so each loop has its own."""
        key = os.getpid(), asyncio.get_running_loop()
        if key not in self._sessions:
            session = self._adopt(key, Session(self._settings, AsyncIO()))
            self._closers[key] = closer = _close_with_loop(session)
            run_blocking(closer.asend(None))
            for old, ended in list(self._sessions.items()):
                # A loop that was closed by hand leaves its shared memory to close().
                holds_regions = self._settings.shared_memory and not ended.closed
                if isinstance(old, tuple) and old[1].is_closed() and not holds_regions:
                    self._sessions.pop(old, None)
                    self._closers.pop(old, None)
        return self._sessions[key]

    async def _request(self, batch: Any, call: Call) -> Outputs:
        session = self._session()
        return await send.request(session, batch, call, session.deadline(call.timeout))

    async def _drain(self, results: OrderedMap[_Result]) -> AsyncGenerator[_Result, None]:
        try:
            while (result := await results.next()) is not None:
                yield result
        finally:
            results.close()


async def _close_with_loop(session: Session) -> AsyncGenerator[None, None]:
    """A loop finishes its open generators as `asyncio.run` ends, or once they are dropped."""
    try:
        yield
    finally:
        await session.close()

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
    """`FastNNClient` for asyncio, with the same arguments and methods, apart from `as_module`.

    `spec` and the other attributes that describe the model block if they are read before the
    first request. `await client.describe()` fills them in without blocking.
    """

    _package_suffix = ".aio"

    async def request(
        self, batch: Any, binary_data: bool = True, **options: Unpack[CallOptions]
    ) -> Outputs:
        """Run one batch through the model.

        Args:
            batch: A tensor, a tuple or list (bound by position), or a mapping or DataFrame (bound
                by name). It is cast, and split if it is too large.
            binary_data: `False` sends JSON over HTTP, wherever JSON is exact. gRPC ignores it.
            **options: `timeout`, `outputs`, `parameters`, `headers` and `request_id`.

        Returns:
            The model's outputs by name.

        Raises:
            InputError: The batch does not fit the model.
            TransportError: No answer came, through all retries or within the timeout.
            ServerError: The server refused the request, or the model failed.

        Examples:
            >>> outputs = await client.request(batch)  # doctest: +SKIP
        """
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
        """Start a request and return at once. The batch is copied, so it can be reused.

        Args:
            batch: As for `request`.
            callback: Called exactly once, as `callback(result, error)`. After `cancel()` the error
                is a `concurrent.futures.CancelledError`.
            **options: `timeout`, `outputs`, `parameters`, `headers` and `request_id`.

        Returns:
            A task of the outputs, or of any error of `request`. It can be cancelled.

        Raises:
            InputError: An option is wrong.

        Examples:
            >>> task = client.submit(batch)  # doctest: +SKIP
        """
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
        """Run many batches, several at once, on one version of the model.

        Args:
            batches: Any iterable, also an async one. It is read at most `concurrency + 1` ahead.
            concurrency: Requests in flight. Left out, it is found from the throughput.
            **options: As for `request`. `timeout` is for each batch.

        Returns:
            A generator of each batch's outputs, in order. Closing it cancels the rest.

        Raises:
            FastNNError: As for `request`, with the batch's number, after the outputs before it.
                Also if the model gets other weights under the same version meanwhile.

        Examples:
            >>> results = [outputs async for outputs in client.map(batches)]  # doctest: +SKIP
        """
        return self._drain(map_batches(self._session(), batches, self._call(options), concurrency))

    def stream(self, batch: Any, **options: Unpack[CallOptions]) -> AsyncStream[Outputs]:
        """Send one batch to a decoupled model, and iterate over its responses.

        Args:
            batch: As for `request`. It cannot be split.
            **options: As for `request`. `timeout` is the longest silence.

        Returns:
            An iterator of outputs. Leaving or closing it cancels the request.

        Raises:
            FastNNError: As for `request`, after the responses that came before the failure.

        Examples:
            >>> chunks = [outputs async for outputs in client.stream(batch)]  # doctest: +SKIP
        """
        return AsyncStream(
            ResponseStream(self._session(), snapshot(batch), self._call(options)), self
        )

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGeneration:
        """Iterate over a language model's text as it arrives.

        Args:
            prompt: A string, sent as it is, or chat messages for the tokenizer's chat template.
            **options: `max_tokens`, `temperature`, `stop` and the others of `GenerateOptions`.

        Returns:
            An iterator of pieces of text, which also has `text`, `finish_reason` and token counts.

        Raises:
            InputError: The model cannot take an option, or is no text model.
            FastNNError: As for `stream`.

        Examples:
            >>> pieces = [piece async for piece in llm.generate("One, two,")]  # doctest: +SKIP
        """
        return AsyncGeneration(TextSource(self._session(), prompt, options), self)

    def generate_many(
        self,
        prompts: Iterable[Prompt] | AsyncIterable[Prompt],
        concurrency: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[Completion, None]:
        """Run several prompts at once, on one version of the model.

        Args:
            prompts: Each as for `generate`.
            concurrency: Prompts in flight. Left out, it is found from the throughput.
            **options: As for `generate`.

        Returns:
            A generator of each prompt's `Completion`, in order.

        Raises:
            FastNNError: As for `generate`, with the prompt's number.

        Examples:
            >>> texts = [done.text async for done in llm.generate_many(prompts)]  # doctest: +SKIP
        """
        return self._drain(complete_each(self._session(), prompts, options, concurrency))

    def speak(self, text: str, **options: Unpack[SpeakOptions]) -> AsyncStream[AudioChunk]:
        """Iterate over a speech model's audio as it arrives.

        Args:
            text: What to say.
            **options: `sample_rate`, `inputs`, `overlap` and the others of `SpeakOptions`.

        Returns:
            An iterator of `AudioChunk`s.

        Raises:
            InputError: The model is no speech model, or does not say its sample rate.
            FastNNError: As for `stream`.

        Examples:
            >>> chunks = [chunk async for chunk in tts.speak("Good morning.")]  # doctest: +SKIP
        """
        return AsyncStream(SpeechSource(self._session(), text, options), self)

    def sequence(self) -> AsyncSequence:
        """Begin a sequence of requests to a stateful model. Use it in an `async with` block.

        Returns:
            The sequence, whose `request` and `stream` send its steps. They are never retried.

        Raises:
            FastNNError: From a step, as for `request`. After one that may or may not have counted,
                later steps raise `InputError`.

        Examples:
            >>> async with recognizer.sequence() as steps:  # doctest: +SKIP
            ...     await steps.request(chunk, end=True)
        """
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

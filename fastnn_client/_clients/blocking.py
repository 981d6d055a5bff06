"""The blocking client."""

import os
import weakref
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from typing_extensions import Self, Unpack

from fastnn_client._binding.containers import snapshot
from fastnn_client._binding.devices import hand_over
from fastnn_client._clients import send
from fastnn_client._clients.base_client import BaseClient
from fastnn_client._clients.futures import Callback, start_future
from fastnn_client._clients.generations import Generation, SpeechSource, TextSource, complete_each
from fastnn_client._clients.mapping import OrderedMap, map_batches
from fastnn_client._clients.module import ServedModule
from fastnn_client._clients.responses import ResponseStream
from fastnn_client._clients.sequences import Sequence
from fastnn_client._clients.server import Server
from fastnn_client._clients.session import Session
from fastnn_client._clients.streams import Stream
from fastnn_client._generation.options import GenerateOptions, Prompt, SpeakOptions
from fastnn_client._generation.speech import AudioChunk
from fastnn_client._generation.text import Completion
from fastnn_client._protocol.call_options import CallOptions
from fastnn_client._protocol.outputs import Outputs
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.waiting import run_blocking

_Result = TypeVar("_Result")
_Stream = TypeVar("_Stream", bound=Stream[Any])
_SUBMIT_THREADS = 64


class FastNNClient(BaseClient):
    """Sends batches to one model on a Triton server.

    One client can be shared by threads, used after a fork, and pickled.
    """

    def request(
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
            >>> batch = torch.ones(2, 16), torch.ones(2, 16)
            >>> client.request(batch)["OUTPUT0"].shape
            torch.Size([2, 16])
        """
        call = self._call(options, binary_data)
        session = self._blocking_session()
        return run_blocking(send.request(session, batch, call, Deadline(call.timeout)))

    def request_http(self, batch: Any, binary_data: bool = True) -> Outputs:
        """`request`, on a client that must be using HTTP."""
        self._require("http")
        return self.request(batch, binary_data)

    def request_grpc(self, batch: Any, binary_data: bool = True) -> Outputs:
        """`request`, on a client that must be using gRPC."""
        self._require("grpc")
        return self.request(batch, binary_data)

    def submit(
        self, batch: Any, callback: Callback | None = None, **options: Unpack[CallOptions]
    ) -> Future[Outputs]:
        """Start a request and return at once. The batch is copied, so it can be reused.

        Args:
            batch: As for `request`.
            callback: Called exactly once, as `callback(result, error)`. After `cancel()` the error
                is a `concurrent.futures.CancelledError`.
            **options: `timeout`, `outputs`, `parameters`, `headers` and `request_id`.

        Returns:
            A future of the outputs, or of any error of `request`. It can be cancelled.

        Raises:
            InputError: An option is wrong.

        Examples:
            >>> future = client.submit((torch.ones(2, 16), torch.ones(2, 16)))
            >>> int(future.result().OUTPUT0[0, 0])
            2
        """
        call, cancellation = self._call(options), Cancellation()
        kept = self._blocking_session().snapshot(batch)
        self._blocking_session().check_open()
        deadline = self._blocking_session().deadline(call.timeout, cancellation)

        def work() -> Outputs:
            return run_blocking(send.request(self._blocking_session(), kept, call, deadline))

        threads = self._threads.get(os.getpid()) or self._threads.setdefault(
            os.getpid(), ThreadPoolExecutor(_SUBMIT_THREADS, thread_name_prefix="fastnn")
        )
        return start_future(threads, work, cancellation, callback)

    def map(
        self, batches: Iterable[Any], concurrency: int | None = None, **options: Unpack[CallOptions]
    ) -> Generator[Outputs, None, None]:
        """Run many batches, several at once, on one version of the model.

        Args:
            batches: A DataLoader or any iterable. It is read at most `concurrency + 1` ahead.
            concurrency: Requests in flight. Left out, it is found from the throughput.
            **options: As for `request`. `timeout` is for each batch.

        Returns:
            A generator of each batch's outputs, in order. Closing it cancels the rest.

        Raises:
            FastNNError: As for `request`, with the batch's number, after the outputs before it.
                Also if the model gets other weights under the same version meanwhile.

        Examples:
            >>> batches = ((torch.full((2, 16), n), torch.ones(2, 16)) for n in range(3))
            >>> [int(outputs.OUTPUT0[0, 0]) for outputs in client.map(batches)]
            [1, 2, 3]
        """
        call = self._call(options)
        return self._drain(map_batches(self._blocking_session(), batches, call, concurrency))

    def stream(self, batch: Any, **options: Unpack[CallOptions]) -> Stream[Outputs]:
        """Send one batch to a decoupled model, and iterate over its responses.

        Args:
            batch: As for `request`. It cannot be split.
            **options: As for `request`. `timeout` is the longest silence.

        Returns:
            An iterator of outputs. Leaving or closing it cancels the request.

        Raises:
            FastNNError: As for `request`, after the responses that came before the failure.

        Examples:
            >>> with client.stream((torch.ones(1, 16), torch.ones(1, 16))) as responses:
            ...     [list(outputs) for outputs in responses]
            [['OUTPUT0', 'OUTPUT1']]
        """
        responses = ResponseStream(self._blocking_session(), snapshot(batch), self._call(options))
        return _started(Stream(responses, self))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generation:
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
            >>> for piece in llm.generate("One, two,", max_tokens=8):  # doctest: +SKIP
            ...     print(piece, end="")
        """
        source = TextSource(self._blocking_session(), prompt, options)
        return _started(Generation(source, self))

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        concurrency: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Completion, None, None]:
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
            >>> [done.text for done in llm.generate_many(["Paris is", "Ice is"])]  # doctest: +SKIP
        """
        return self._drain(complete_each(self._blocking_session(), prompts, options, concurrency))

    def speak(self, text: str, **options: Unpack[SpeakOptions]) -> Stream[AudioChunk]:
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
            >>> write_wav(tts.speak("Good morning."), "speech.wav")  # doctest: +SKIP
        """
        return _started(Stream(SpeechSource(self._blocking_session(), text, options), self))

    def sequence(self) -> Sequence:
        """Begin a sequence of requests to a stateful model. Use it in a `with` block.

        Returns:
            The sequence, whose `request` and `stream` send its steps. They are never retried.

        Raises:
            FastNNError: From a step, as for `request`. After one that may or may not have counted,
                later steps raise `InputError`.

        Examples:
            >>> with recognizer.sequence() as steps:  # doctest: +SKIP
            ...     steps.request(first_chunk)
            ...     steps.request(last_chunk, end=True)
        """
        return Sequence(self._blocking_session(), self._call)

    def as_module(self) -> torch.nn.Module:
        """The served model as a module: `model(**batch).logits`. No gradient flows through it."""
        return ServedModule(self, self._settings.device)

    def describe(self) -> ModelSpec:
        """Read the model's description anew, and return the new `spec`."""
        return run_blocking(
            self._blocking_session().describe(Deadline(self._settings.timeout))
        ).spec

    @property
    def server(self) -> Server:
        """The server's health, models and statistics."""
        return Server(self._blocking_session)

    def close(self) -> None:
        """Free connections, threads and shared memory. Requests still in flight fail."""
        self._closed = True
        _close_session(self._blocking_session())
        if threads := self._threads.pop(os.getpid(), None):
            threads.shutdown(wait=False)
        if triton_client := self._triton_clients.pop(os.getpid(), None):
            triton_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def _adopt(self, key: Any, session: Session) -> Session:
        weakref.finalize(self, _close_session, session)
        return super()._adopt(key, session)

    def _drain(self, results: OrderedMap[_Result]) -> Generator[_Result, None, None]:
        on_device = self._settings.device is not None
        try:
            while (result := run_blocking(results.next())) is not None:
                if on_device and isinstance(result, Outputs):
                    hand_over(result)
                yield result
        finally:
            results.close()


def _started(stream: _Stream) -> _Stream:
    """Send the request only once it has an owner, which cancels it on Ctrl-C."""
    run_blocking(stream._source.start())
    return stream


def _close_session(session: Session) -> None:
    run_blocking(session.close())

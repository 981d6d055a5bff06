"""Streams of text and of speech, on top of a model's responses."""

from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from copy import deepcopy
from time import perf_counter
from typing import Any, Generic, Protocol, TypeVar

from fastnn_client._binding.binding import Binder
from fastnn_client._clients.mapping import OrderedMap
from fastnn_client._clients.recovery import restarting
from fastnn_client._clients.responses import ResponseStream
from fastnn_client._clients.session import Session
from fastnn_client._clients.streams import AsyncStream, Stream
from fastnn_client._errors import ConnectError, FastNNError, InputError, TransportError
from fastnn_client._generation.options import GenerateOptions, Prompt, SpeakOptions
from fastnn_client._generation.speech import AudioChunk, SpeechDecoder, speech_batch
from fastnn_client._generation.text import Completion, TextDecoder
from fastnn_client._generation.text_request import text_request
from fastnn_client._protocol.call_options import Call, CallOptions
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.waiting import run_blocking

_Piece = TypeVar("_Piece", str, AudioChunk)
_Piece_co = TypeVar("_Piece_co", covariant=True)


class _Decoder(Protocol[_Piece_co]):
    @property
    def outputs_read(self) -> tuple[str, ...]: ...

    @property
    def is_done(self) -> bool: ...

    def feed(self, outputs: Mapping[str, Any]) -> _Piece_co | None: ...

    def finish(self) -> _Piece_co | None: ...


class _Decoded(Generic[_Piece]):
    """Responses as pieces. Their batch can be made only once the model has been described."""

    def __init__(
        self,
        session: Session,
        options: Mapping[str, Any],
        call: Call | None,
        parent: Cancellation | None,
    ) -> None:
        self._session, self._parent = session, parent
        self._call = _with_options(call or session.settings.call, options)
        self._responses: ResponseStream | None = None
        self._finished = False

    def _prepare(self, binder: Binder) -> tuple[Any, _Decoder[_Piece]]:
        raise NotImplementedError

    async def start(self) -> None:
        if self._responses is None:
            session = self._session
            deadline = Deadline.of(self._call, self._parent)
            binder = session.binder or await session.describe(deadline)
            batch, decoder = self._prepare(binder)
            self._decoder: _Decoder[_Piece] = decoder
            # Other outputs, such as logits, may be large, or of shapes that HTTP cannot stream.
            self._names = {
                n: m for n, m in binder.output_names.items() if n in decoder.outputs_read
            }
            call = self._call._replace(outputs=tuple(self._names.values()))
            self._responses = ResponseStream(session, batch, call, self._parent)
            await self._responses.start()

    async def next(self) -> _Piece | None:
        await self.start()
        assert self._responses is not None
        while not self._finished:
            outputs = None if self._decoder.is_done else await self._responses.next()
            if outputs is None:
                self._finished, piece = True, self._decoder.finish()
            else:
                named = {name: outputs[m] for name, m in self._names.items() if m in outputs}
                piece = self._decoder.feed(named)
            if piece:
                return piece
        return None

    def close(self) -> None:
        if self._responses is not None:
            self._responses.close()

    async def read_all(self, take: Callable[[_Piece], object]) -> None:
        try:
            while (piece := await self.next()) is not None:
                take(piece)
        finally:
            self.close()


class TextSource(_Decoded[str]):
    def __init__(
        self,
        session: Session,
        prompt: Prompt,
        options: GenerateOptions,
        call: Call | None = None,
        parent: Cancellation | None = None,
    ) -> None:
        super().__init__(session, options, call, parent)
        self.completion = Completion()
        self._prompt, self._options = prompt, options

    def _prepare(self, binder: Binder) -> tuple[Any, TextDecoder]:
        options = self._options.copy()
        options["inputs"] = _by_model_names(self._session, binder, options.get("inputs"))
        options["parameters"] = self._call.parameters
        batch, reading = text_request(binder, self._prompt, options)
        return batch, TextDecoder(self.completion, reading)


class SpeechSource(_Decoded[AudioChunk]):
    def __init__(
        self,
        session: Session,
        text: str,
        options: SpeakOptions,
        call: Call | None = None,
        parent: Cancellation | None = None,
    ) -> None:
        super().__init__(session, options, call, parent)
        for name in options.keys() - SpeakOptions.__annotations__.keys():
            raise TypeError(f"speak has no option {name!r}")
        self._text, self._options = text, options

    def _prepare(self, binder: Binder) -> tuple[Any, SpeechDecoder]:
        options = self._options
        inputs = _by_model_names(self._session, binder, options.get("inputs"))
        batch = speech_batch(binder.spec, self._text, inputs)
        return batch, SpeechDecoder(binder.spec, options.get("sample_rate"), options.get("overlap"))


class _Progress:
    """The fields of a `Completion` that is still growing."""

    _source: Any

    @property
    def finish_reason(self) -> str | None:
        """Why the model stopped."""
        return self._completion.finish_reason

    @property
    def prompt_tokens(self) -> int | None:
        """The tokens in the prompt."""
        return self._completion.prompt_tokens

    @property
    def completion_tokens(self) -> int | None:
        """The tokens generated."""
        return self._completion.completion_tokens

    @property
    def total_tokens(self) -> int | None:
        """The tokens of both."""
        return self._completion.total_tokens

    @property
    def time_to_first_piece(self) -> float | None:
        """Seconds from the request to the first text."""
        return self._completion.time_to_first_piece

    @property
    def tokens_per_second(self) -> float | None:
        """Tokens generated, over the time since the request."""
        return self._completion.tokens_per_second

    @property
    def _completion(self) -> Completion:
        completion: Completion = self._source.completion
        return completion


class Generation(Stream[str], _Progress):
    """A `Stream` of text pieces. It has the fields of a `Completion`, for all that it has read."""

    _read_ahead: deque[str] | None = None  # `None` until something is read

    @property
    def text(self) -> str:
        """The pieces so far, joined. Before any is read, this waits for the whole answer."""
        if self._read_ahead is None:
            if self._finished:
                raise FastNNError("this generation was closed before any of it was read")
            self._read_ahead = pieces = deque[str]()
            while (piece := run_blocking(super()._next())) is not None:
                pieces.append(piece)
        return self._completion.text

    async def _next(self) -> str | None:
        if self._read_ahead is None:
            self._read_ahead = deque()
        return self._read_ahead.popleft() if self._read_ahead else await super()._next()


class AsyncGeneration(AsyncStream[str], _Progress):
    """`Generation` for `async for`."""

    _was_read = False

    @property
    def text(self) -> str:
        """The pieces so far, joined. Before any is read, this is an error."""
        if not self._was_read:
            raise FastNNError("nothing of this generation has been read: loop with async for first")
        return self._completion.text

    async def _next(self) -> str | None:
        self._was_read = True
        return await super()._next()


async def complete(
    session: Session,
    prompt: Prompt,
    options: GenerateOptions,
    call: Call,
    deadline: Deadline,
    on_piece: Callable[[str], object] = lambda piece: None,
) -> Completion:
    """One whole answer. If the connection breaks, it is begun again."""
    call = session.counted(call)

    async def attempt() -> Completion:
        source = TextSource(session, prompt, options, call, deadline.cancellation)
        await source.read_all(on_piece)
        return source.completion

    return await restarting(session, attempt, deadline, _connection_broke)


async def speak_whole(
    session: Session,
    text: str,
    options: SpeakOptions,
    call: Call,
    deadline: Deadline,
    on_piece: Callable[[AudioChunk], object] = lambda piece: None,
) -> tuple[list[AudioChunk], float | None]:
    """All the audio for a text, and the seconds to its first chunk. Retried as `complete` is."""
    call = session.counted(call)

    async def attempt() -> tuple[list[AudioChunk], float | None]:
        chunks: list[AudioChunk] = []
        arrivals, started = [], perf_counter()

        def take(chunk: AudioChunk) -> None:
            arrivals.append(perf_counter() - started)
            chunks.append(chunk)
            on_piece(chunk)

        await SpeechSource(session, text, options, call, deadline.cancellation).read_all(take)
        return chunks, min(arrivals, default=None)

    return await restarting(session, attempt, deadline, _connection_broke)


def complete_each(
    session: Session,
    prompts: Iterable[Prompt] | AsyncIterable[Prompt],
    options: GenerateOptions,
    concurrency: int | None,
) -> OrderedMap[Completion]:
    async def work(session: Session, prompt: Prompt, call: Call, deadline: Deadline) -> Completion:
        return await complete(session, prompt, options | {"request_id": None}, call, deadline)

    call = _with_options(session.settings.call, options)
    return OrderedMap(session, work, prompts, deepcopy, "prompt", call, concurrency)


def _with_options(call: Call, options: Mapping[str, Any]) -> Call:
    """The call, with those of a verb's options that every request takes."""
    return call.with_options({k: v for k, v in options.items() if k in CallOptions.__annotations__})


def _by_model_names(session: Session, binder: Binder, inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs := inputs or {}, Mapping):
        raise InputError(f"inputs must be a mapping by name, not {type(inputs).__name__}")
    known = [tensor.name for tensor in binder.spec.inputs]
    named = {session.settings.input_names.get(key, key): value for key, value in inputs.items()}
    for name in named.keys() - known:
        raise InputError(
            f"model {binder.spec.name!r} has no input {name!r}; it has {', '.join(known)}"
        )
    if len(named) < len(inputs):
        raise InputError("inputs holds one input twice, under your name and under the model's")
    return named


def _connection_broke(error: FastNNError) -> bool:
    """The stream itself has retried what never reached the model."""
    return isinstance(error, TransportError) and not isinstance(error, ConnectError)

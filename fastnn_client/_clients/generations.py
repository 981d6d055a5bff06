"""Streams of text and of speech, on top of a model's chunks."""

from collections.abc import AsyncIterable, Iterable, Mapping
from copy import deepcopy
from typing import Any

from fastnn_client._clients.calls import Call, make_call
from fastnn_client._clients.mapping import OrderedMap
from fastnn_client._clients.responses import ResponseStream
from fastnn_client._clients.session import Session
from fastnn_client._clients.streams import AsyncStream, Stream
from fastnn_client._generation.conventions import text_request
from fastnn_client._generation.options import GenerateOptions, Prompt
from fastnn_client._generation.speech import AudioChunk, SpeechDecoder
from fastnn_client._generation.text import Completion, TextDecoder
from fastnn_client._rules.arguments import check_count
from fastnn_client._rules.binding import Binder
from fastnn_client._transports.deadline import Cancellation, Deadline


class _Decoded:
    """Chunks whose batch can be made only once the model has been described."""

    def __init__(self, session: Session, call: Call, parent: Cancellation | None = None) -> None:
        self._session, self._call, self._parent = session, call, parent
        self._chunks: ResponseStream | None = None
        self._their_names: dict[str, str] = {}

    def _batch(self, binder: Binder) -> Any:
        raise NotImplementedError

    async def start(self) -> None:
        if self._chunks is None:
            deadline = Deadline(self._call.timeout, self._parent)
            binder = self._session.binder or await self._session.describe(deadline)
            self._their_names = {mine: name for name, mine in binder.output_names.items()}
            self._chunks = ResponseStream(
                self._session, self._batch(binder), self._call, self._parent
            )
            await self._chunks.start()

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()

    async def _response(self) -> Mapping[str, Any] | None:
        """The next response, by the model's own names."""
        await self.start()
        assert self._chunks is not None
        if (outputs := await self._chunks.next()) is None:
            return None
        return {self._their_names.get(name, name): value for name, value in outputs.items()}


class TextSource(_Decoded):
    def __init__(
        self,
        session: Session,
        prompt: Prompt,
        options: GenerateOptions,
        call: Call | None = None,
        parent: Cancellation | None = None,
    ) -> None:
        super().__init__(session, call or _text_call(session, options), parent)
        self.completion = Completion()
        self._prompt, self._options = prompt, options
        self._flushed = False

    def _batch(self, binder: Binder) -> Any:
        over_http = any(r.endpoint.protocol == "http" for r in self._session.replicas.members)
        carries_bytes = not (over_http and binder.spec.decoupled)
        batch, output = text_request(
            binder.spec, binder.output_names, self._prompt, self._options, carries_bytes
        )
        self._decoder = TextDecoder(self.completion, output, self._options.get("cumulative", False))
        return batch

    async def next(self) -> str | None:
        while not self._flushed:
            response = await self._response()
            self._flushed = response is None
            if (
                piece := self._decoder.finish()
                if response is None
                else self._decoder.feed(response)
            ):
                return piece
        return None


class SpeechSource(_Decoded):
    def __init__(self, session: Session, text: str, sample_rate: int | None, call: Call) -> None:
        super().__init__(session, call)
        self._text = text
        self._rate = None if sample_rate is None else check_count("sample_rate", sample_rate, 1)

    def _batch(self, binder: Binder) -> Any:
        self._decoder = SpeechDecoder(binder.spec, self._rate)
        return {self._decoder.text_input: self._text}

    async def next(self) -> AudioChunk | None:
        while (response := await self._response()) is not None:
            if chunk := self._decoder.feed(response):
                return chunk
        return None


class _Progress:
    """The fields of a `Completion` that is still growing."""

    _source: Any

    @property
    def text(self) -> str:
        """The pieces so far, joined."""
        return self._completion.text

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


class AsyncGeneration(AsyncStream[str], _Progress):
    """`Generation` for `async for`."""


def _text_call(session: Session, options: GenerateOptions) -> Call:
    return make_call(
        session.settings,
        {"timeout": options.get("timeout"), "parameters": options.get("parameters")},
    )


def complete_each(
    session: Session,
    prompts: Iterable[Prompt] | AsyncIterable[Prompt],
    options: GenerateOptions,
    concurrency: int | None,
) -> OrderedMap[Completion]:
    async def complete(
        session: Session, prompt: Prompt, call: Call, deadline: Deadline
    ) -> Completion:
        source = TextSource(session, prompt, options, call, deadline.cancellation)
        try:
            while await source.next() is not None:
                pass
        finally:
            source.close()
        return source.completion

    call = _text_call(session, options)
    return OrderedMap(session, complete, prompts, deepcopy, "prompt", call, concurrency)

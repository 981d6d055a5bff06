"""A language model's responses as text and counts."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from fastnn_client._values.errors import InputError, ProtocolError


@dataclass
class Completion:
    """What a model has generated so far. A figure that the model does not give is `None`.

    Attributes:
        text: All the pieces, joined.
        finish_reason: Why it stopped, in the model's words, such as `"stop"` or `"length"`.
        prompt_tokens: The tokens in the prompt.
        completion_tokens: The tokens generated.
        total_tokens: The two together.
        time_to_first_piece: Seconds from the request to the first text.
        tokens_per_second: `completion_tokens` over the time from the request to the last response.
    """

    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    time_to_first_piece: float | None = None
    tokens_per_second: float | None = None


class TextDecoder:
    """Keeps `completion` up to date, and gives out whole characters only."""

    def __init__(self, completion: Completion, text_output: str, cumulative: bool) -> None:
        self._completion, self._text_output, self._cumulative = completion, text_output, cumulative
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._so_far = self._held = b""
        self._started = perf_counter()

    def feed(self, outputs: Mapping[str, Any]) -> str:
        """The new text in one response, whose outputs go by the model's names."""
        self._count(outputs)
        raw = _single(outputs, self._text_output)
        if raw is None:
            return ""
        return self._add(self._utf8.decode(self._unseen(raw) if self._cumulative else raw))

    def finish(self) -> str:
        return self._add(self._utf8.decode(self._held, final=True))

    def _unseen(self, whole: bytes) -> bytes:
        # Half a character is decoded as U+FFFD, which the next response takes back.
        settled = whole
        while settled.endswith(mark := "\ufffd".encode()):
            settled = settled[: -len(mark)]
        if not settled.startswith(self._so_far):
            raise ProtocolError(
                "cumulative=True, but a response does not begin with the text before it"
            )
        new, self._so_far, self._held = settled[len(self._so_far) :], settled, whole[len(settled) :]
        return new

    def _add(self, piece: str) -> str:
        if piece and self._completion.time_to_first_piece is None:
            self._completion.time_to_first_piece = perf_counter() - self._started
        self._completion.text += piece
        return piece

    def _count(self, outputs: Mapping[str, Any]) -> None:
        done = self._completion
        reason = _single(outputs, "finish_reason")
        if reason not in (None, b"", b"None"):  # vLLM sends the text "None" until it is done
            done.finish_reason = (
                reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)
            )
        for name in ("prompt_tokens", "num_input_tokens"):
            if (count := _single(outputs, name)) is not None:
                done.prompt_tokens = int(count)
        if (count := _single(outputs, "completion_tokens")) is not None:
            done.completion_tokens = int(count)
        elif (
            count := _single(outputs, "num_output_tokens")
        ) is not None:  # for this response alone
            done.completion_tokens = (done.completion_tokens or 0) + int(count)
        if (count := _single(outputs, "total_tokens")) is not None:
            done.total_tokens = int(count)
        elif done.prompt_tokens is not None and done.completion_tokens is not None:
            done.total_tokens = done.prompt_tokens + done.completion_tokens
        if done.completion_tokens is not None:
            done.tokens_per_second = done.completion_tokens / (perf_counter() - self._started)


def _single(outputs: Mapping[str, Any], name: str) -> Any:
    values = outputs[name].reshape(-1).tolist() if name in outputs else []
    if len(values) > 1:
        raise InputError(
            f"output {name!r} holds {len(values)} values at once: read them with stream()"
        )
    return values[0] if values else None

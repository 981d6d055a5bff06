"""A language model's responses as text and counts."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from fastnn_client._errors import InputError, ProtocolError

_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}".encode()
_FIGURES = (
    "finish_reason",
    "prompt_tokens",
    "num_input_tokens",
    "completion_tokens",
    "num_output_tokens",
    "total_tokens",
)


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
    time_to_first_piece: float | None = field(default=None, compare=False)
    tokens_per_second: float | None = field(default=None, compare=False)


class Reading(NamedTuple):
    """How to read the responses to one prompt.

    Attributes:
        text_output: The output that holds the text.
        cumulative: Whether each response repeats the text so far.
        echoes: The forms of the prompt to take off the start of the answer.
        stops: The strings at which the answer ends.
        cuts: Whether the model goes on past them, so that the text must be cut here.
    """

    text_output: str
    cumulative: bool = False
    echoes: Sequence[str] = ()
    stops: Sequence[str] = ()
    cuts: bool = False


class TextDecoder:
    """Keeps `completion` up to date, and gives out whole characters only."""

    def __init__(self, completion: Completion, reading: Reading) -> None:
        self.outputs_read = (reading.text_output, *_FIGURES)
        self.is_done = False
        self._completion, self._reading = completion, reading
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._so_far = self._held = b""
        self._echoes = [echo.encode() for echo in reading.echoes]
        self._stops = stops = [stop.encode() for stop in reading.stops]
        self._stop_starts = [stop[:size] for stop in stops for size in range(1, len(stop) + 1)]
        self._started = perf_counter()

    def feed(self, outputs: Mapping[str, Any]) -> str:
        """The new text in one response, whose outputs go by the model's names."""
        self._count(outputs)
        raw = _single(outputs, self._reading.text_output)
        if raw is None:
            return ""
        raw = raw.removeprefix(next(filter(raw.startswith, self._echoes), b""))
        if self._reading.cumulative:
            raw = self._unseen(raw)
        else:
            self._echoes = []
            if self._reading.cuts:
                raw = self._unseen(self._so_far + self._held + raw)
        return self._add(self._utf8.decode(raw))

    def finish(self) -> str:
        return self._add(self._utf8.decode(self._held, final=True))

    def _unseen(self, whole: bytes) -> bytes:
        """What is new in cumulative text, less the end that the next response may take back."""
        if self._reading.cuts and (ends := [whole.index(s) for s in self._stops if s in whole]):
            whole, self.is_done, self._completion.finish_reason = whole[: min(ends)], True, "stop"
        settled = whole
        while settled.endswith(_HALF_A_CHARACTER):
            settled = settled.removesuffix(_HALF_A_CHARACTER)
        if not settled.startswith(self._so_far):
            raise ProtocolError(
                "the text should be cumulative, but a response does not begin with the text "
                "before it: pass cumulative=False if each holds only its own piece"
            )
        # A backend trims a stop string off once it is whole.
        begun = max(map(len, filter(settled.endswith, self._stop_starts)), default=0)
        start, end = len(self._so_far), max(len(self._so_far), len(settled) - begun)
        self._so_far, self._held = whole[:end], whole[end:]
        return whole[start:end]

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
        elif (count := _single(outputs, "num_output_tokens")) is not None:  # of this response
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

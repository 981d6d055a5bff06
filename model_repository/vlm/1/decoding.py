"""Turns transformers' `generate` into pieces of text, with each request's own sampling.

vlm links to this file.
"""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
import triton_python_backend_utils as pb_utils
from decoupled import BadRequest, Cancelled

# transformers imports these if they are installed. It needs none of them to generate, they take
# seconds, and their newer releases refuse the numpy 1 that Triton's backend runs on.
for _unused in ("scipy", "sklearn", "pandas"):
    sys.modules.setdefault(_unused, None)  # type: ignore[arg-type]

_CONTEXT_TOKENS = 4  # some tokenizers drop the space before the first word that they decode


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Sampling":
        known = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - known):
            raise BadRequest(f"unknown sampling parameters {unknown}; the model takes {known}")
        given = {name: value for name, value in options.items() if value is not None}
        if given.keys() & {"top_k", "top_p", "seed"}:  # these would do nothing to a greedy choice
            given.setdefault("temperature", 1.0)
        stop = given.pop("stop", [])
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list) or not all(isinstance(s, str) and s for s in stop):
            raise BadRequest(f"stop must be a text or a list of texts, none empty, not {stop!r}")
        for name, value in given.items():
            types, fits, rule = _RULES[name]
            if type(value) not in types or not fits(value):
                raise BadRequest(f"{name} must be {rule}, not {value!r}")
        return cls(**given, stop=tuple(stop))


_RULES: dict[str, tuple[tuple[type, ...], Callable[[float], bool], str]] = {
    "max_tokens": ((int,), lambda x: x >= 1, "a whole number from 1 up"),
    "temperature": ((int, float), lambda x: 0 <= x < math.inf, "a number from 0 up"),
    "top_k": ((int,), lambda x: x >= -1, "a whole number from 1 up, or 0 or -1 for all"),
    "top_p": ((int, float), lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "frequency_penalty": ((int, float), lambda x: -2 <= x <= 2, "between -2 and 2"),
    "seed": ((int,), lambda x: -(2**63) <= x < 2**64, "a whole number of 64 bits"),
}


@dataclass(frozen=True)
class Piece:
    """What one token adds. The text is empty while a character or a stop text is incomplete."""

    text: str
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str | None


def generate(
    model: Any,
    tokenizer: Any,
    inputs: Mapping[str, torch.Tensor],
    sampling: Sampling,
    on_token: Callable[[Piece], None],
) -> None:
    """Call `on_token` after each token. An exception from it ends the generation."""
    prompt = inputs["input_ids"][0].tolist()
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if model.config.is_encoder_decoder:  # its answer follows a start token, not the prompt
        start, longest, context = 1, min(window, tokenizer.model_max_length), []
    else:
        start, longest, context = len(prompt), window - 1, prompt[-_CONTEXT_TOKENS:]
    if not 0 < len(prompt) <= longest:
        raise BadRequest(f"the prompt has {len(prompt)} tokens, and the model takes 1 to {longest}")
    most = min(sampling.max_tokens, window - start)
    end = model.generation_config.eos_token_id
    ends = end if isinstance(end, list) else [end]
    forces_end = model.generation_config.forced_eos_token_id is not None
    text = _Text(tokenizer, context, sampling.stop)

    def after_token(ids: torch.Tensor, scores: Any, **unused: Any) -> torch.Tensor:
        tokens = ids[0, start:].tolist()
        is_last = len(tokens) == most
        # Some models are made to end with their last token, which is a cut all the same.
        ended = tokens[-1] in ends and not (is_last and forces_end)
        reason = "stop" if ended else "length" if is_last else None
        new, stopped = text.advance(tokens, last=reason is not None)
        try:
            on_token(Piece(new, len(prompt), len(tokens), "stop" if stopped else reason))
        except Cancelled:
            pb_utils.Logger.log_info(f"generation cancelled after {len(tokens)} tokens")
            raise
        return torch.tensor([stopped])

    model.generate(
        **inputs,
        max_new_tokens=most,
        do_sample=False,
        num_beams=1,
        logits_processor=[_Sampler(sampling, start)],
        stopping_criteria=[after_token],
    )


class _Sampler:
    """Draws the token itself, since `generate` would share one random state between requests."""

    def __init__(self, sampling: Sampling, start: int) -> None:
        self._sampling = sampling
        self._start = start
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        sampling = self._sampling
        if sampling.frequency_penalty:
            counts = torch.bincount(ids[0, self._start :], minlength=scores.shape[1])
            scores = scores - sampling.frequency_penalty * counts
        if sampling.temperature < 1e-5:
            return scores
        logits: Any = scores / sampling.temperature
        history: Any = ids
        if sampling.top_k > 0:
            logits = TopKLogitsWarper(sampling.top_k)(history, logits)
        if sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(history, logits)
        token = torch.multinomial(logits.softmax(-1), 1, generator=self._random)
        return torch.full_like(scores, -math.inf).scatter(1, token, 0.0)


class _Text:
    def __init__(self, tokenizer: Any, context: list[int], stops: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._stops = stops
        self._skipped = len(self._decode(context))
        self._sent = 0

    def advance(self, tokens: list[int], *, last: bool) -> tuple[str, bool]:
        """Return the text that is now certain, and whether a stop text has come."""
        text = self._decode(self._context + tokens)[self._skipped :]
        found = [text.index(stop) for stop in self._stops if stop in text]
        if found:
            text = text[: min(found)]
        elif not last:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            begun = (n for s in self._stops for n in range(1, len(s)) if text.endswith(s[:n]))
            text = text[: len(text) - max(begun, default=0)]
        new = text[self._sent :]
        self._sent += len(new)
        return new, bool(found)

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

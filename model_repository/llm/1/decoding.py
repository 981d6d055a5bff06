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

_MAX_TOKENS = 256
_CONTEXT_TOKENS = 4  # some tokenizers drop the space before the first word that they decode


@dataclass(frozen=True)
class Sampling:
    """A request's options. With `None`, the checkpoint's own limit and beams apply."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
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
    "min_tokens": ((int,), lambda x: x >= 0, "a whole number from 0 up"),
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


def load_model(loader: Any, parameters: Mapping[str, str]) -> Any:
    """The checkpoint of a model's config, unless transformers would run another model for it."""
    checkpoint, dtype = parameters["fastnn_checkpoint"], getattr(torch, parameters["dtype"])
    model, report = loader.from_pretrained(
        checkpoint, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    name = (model.config.architectures or [type(model).__name__])[0]
    if name.lower() not in map(str.lower, sys.modules["transformers"].__all__):
        raise ValueError(
            f"{checkpoint} is a {name}, which transformers does not have: copy this model's "
            "folder, and load that class in its model.py"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{checkpoint} lacks the weights {', '.join(missing[:4])}")
    return model.to(parameters["fastnn_device"])


def generate(
    model: Any,
    tokenizer: Any,
    inputs: Mapping[str, torch.Tensor],
    sampling: Sampling,
    on_token: Callable[[Piece], None],
) -> None:
    """Call `on_token` after each token. An exception from it ends the generation.

    The checkpoint's saved settings apply, except that only a request turns sampling on.
    """
    prompt = inputs["input_ids"][0].tolist()
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if model.config.is_encoder_decoder:  # its answer follows a start token, not the prompt
        start, longest, context = 1, min(window, tokenizer.model_max_length), []
    else:
        start, longest, context = len(prompt), window - 1, prompt[-_CONTEXT_TOKENS:]
    if not 0 < len(prompt) <= longest:
        raise BadRequest(f"the prompt has {len(prompt)} tokens, and the model takes 1 to {longest}")
    saved = model.generation_config
    most = min(sampling.max_tokens or _saved_limit(saved, start), window - start)
    beams = (saved.num_beams or 1) if sampling.temperature is None else 1
    text = _Text(tokenizer, context, (*sampling.stop, *_as_list(saved.stop_strings)))
    # A chat model's turn ends with the tokenizer's end token, which its settings often lack.
    ends = {*_as_list(saved.eos_token_id), *_as_list(tokenizer.eos_token_id), *text.stop_tokens}

    def after_token(ids: torch.Tensor, scores: Any, **unused: Any) -> torch.Tensor:
        tokens = ids[0, start:].tolist()
        if beams == 1 and (tokens[-1] in ends or len(tokens) >= most or text.has_stop(tokens)):
            return torch.tensor([True], device=ids.device)
        # With beams, no text is certain until the search ends.
        new = text.advance(tokens, last=False) if beams == 1 else ""
        try:
            on_token(Piece(new, len(prompt), len(tokens), None))
        except Cancelled:
            pb_utils.Logger.log_info(f"generation cancelled after {len(tokens)} tokens")
            raise
        return ids.new_zeros(len(ids), dtype=torch.bool)

    ids = model.generate(
        **{name: tensor.to(model.device) for name, tensor in inputs.items()},
        max_new_tokens=most,
        min_new_tokens=saved.min_new_tokens if sampling.min_tokens is None else sampling.min_tokens,
        do_sample=False,
        num_beams=beams,
        num_return_sequences=1,
        return_dict_in_generate=False,
        eos_token_id=sorted(ends) or None,
        stop_strings=None,
        logits_processor=[_Sampler(sampling, start)],
        stopping_criteria=[after_token],
    )
    tokens = ids[0, start:].tolist()
    # Some models are made to end with their last token, which is a cut all the same.
    is_forced = len(tokens) == most and saved.forced_eos_token_id is not None
    has_ended = (tokens[-1] in ends and not is_forced) or text.has_stop(tokens)
    reason = "stop" if has_ended else "length"
    on_token(Piece(text.advance(tokens, last=True), len(prompt), len(tokens), reason))


def _saved_limit(saved: Any, start: int) -> int:
    # Only what was saved: transformers 4 gives every model a `max_length` of 20.
    room = (saved.to_diff_dict().get("max_length") or 0) - start
    return min(saved.max_new_tokens or max(room, 0) or _MAX_TOKENS, _MAX_TOKENS)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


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
            new = ids[:, self._start :]
            counts = torch.zeros_like(scores).scatter_add(1, new, torch.ones_like(new).to(scores))
            scores = scores - sampling.frequency_penalty * counts
        if sampling.temperature is None or sampling.temperature < 1e-5:
            return scores
        logits: Any = scores / sampling.temperature
        history: Any = ids
        if sampling.top_k > 0:
            logits = TopKLogitsWarper(sampling.top_k)(history, logits)
        if sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(history, logits)
        token = torch.multinomial(logits.softmax(-1).cpu(), 1, generator=self._random)
        return torch.full_like(scores, -math.inf).scatter(1, token.to(scores.device), 0.0)


class _Text:
    """An answer's text: without special tokens, and up to its first stop text."""

    def __init__(self, tokenizer: Any, context: list[int], stops: tuple[str, ...]) -> None:
        added = tokenizer.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        self.stop_tokens = [number for number, token in special.items() if token in stops]
        self._stops = [stop for stop in stops if stop not in special.values()]
        # One that is a part of a stop text must be seen before it is taken out.
        self._sought = {n: t for n, t in special.items() if any(t in stop for stop in self._stops)}
        self._hidden = special.keys() - self._sought.keys()
        self._tokenizer = tokenizer
        self._context = context
        self._skipped = len(self._decode([]))
        self._sent = 0

    def has_stop(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)[self._skipped :] if self._stops else ""
        return any(stop in text for stop in self._stops)

    def advance(self, tokens: list[int], *, last: bool) -> str:
        """The text that has become certain since the last call."""
        text = self._decode(tokens)[self._skipped :]
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            text = text[: min(found)]
        elif not last:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            begun = (n for s in self._stops for n in range(1, len(s)) if text.endswith(s[:n]))
            text = text[: len(text) - max(begun, default=0)]
        for token in self._sought.values():
            text = text.replace(token, "")
        new = text[self._sent :]
        self._sent += len(new)
        return new

    def _decode(self, tokens: list[int]) -> str:
        shown = [token for token in self._context + tokens if token not in self._hidden]
        return str(self._tokenizer.decode(shown, clean_up_tokenization_spaces=False))

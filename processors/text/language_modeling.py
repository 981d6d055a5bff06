"""Language modeling: how likely a causal model finds a text."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastnn_client import InputError, ServedModel
from fastnn_client.metrics import Metric
from fastnn_client.metrics.perplexity import Perplexity, perplexity
from fastnn_client.processors.cells import as_list, exact_text, number
from fastnn_client.processors.checkpoints import position_limit, token_limit
from fastnn_client.processors.dummy_inputs import takes
from fastnn_client.processors.examples import echo_inputs, require, require_text
from fastnn_client.processors.file_columns import TEXT_NAMES, CellReader, FileColumns
from fastnn_client.processors.heads import CheckpointFacts, Head
from fastnn_client.processors.outputs import find_output, require_numbers
from fastnn_client.processors.rows import Row, as_array
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.text.base import TextProcessor

if TYPE_CHECKING:
    from typing_extensions import Self

Ids = NDArray[np.int64]

_TOKEN_SCORES = ("token_logprobs", "token_is_greedy")
_TOKEN_COLUMNS = ("input_ids", "attention_mask")
_LOGITS = ("logits", "context_logits")
# The most logits for one request, unless a single row has more.
_REPLY_LOGITS_BYTES, _SERVER_LOGITS_BYTES = 256 * 2**20, 2**30
_IS_AN_ENCODER = "is an encoder: it sees the tokens that it should predict, so it has no perplexity"
_IGNORED_LABEL = -100
_UNSTATED_LENGTH = 2048  # as in lm-evaluation-harness
# TensorRT-LLM scores a prompt only on the way to generating a token.
_TENSORRT_LLM_INPUTS = {"return_context_logits": True, "request_output_len": 1, "max_tokens": 1}
_WORD_LISTS = ("stop_words", "bad_words")  # its older ensembles require them


@dataclass(frozen=True)
class Likelihood:
    """How likely the model finds a text.

    Attributes:
        logprob: The sum of its tokens' natural log-probabilities.
        tokens: How many tokens were scored.
        is_greedy: Whether each of them was the model's likeliest.
    """

    logprob: float
    tokens: int
    is_greedy: bool

    @property
    def perplexity(self) -> float:
        """The perplexity per token. NaN for an empty text."""
        return perplexity(self.logprob, self.tokens) if self.tokens else math.nan


@dataclass(frozen=True)
class _Window:
    """The tokens of one row. Those from `first` on are scored, and the others are their context."""

    ids: Ids
    first: int


class _TokenScorer(torch.nn.Module):
    """Scores each token given those before it. The first has none, and gets 0 and True."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._options = {"use_cache": False} if takes(model, "use_cache") else {}

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        # The last token is only predicted, so a row may be one longer than the model takes.
        logits = self.model(
            input_ids=input_ids[:, :-1], attention_mask=attention_mask[:, :-1], **self._options
        ).logits
        logprobs, likeliest = _score(logits, input_ids[:, 1:])
        first = input_ids[:, :1]
        return {
            "token_logprobs": torch.cat([(first * 0).to(logprobs.dtype), logprobs], 1),
            "token_is_greedy": torch.cat([first, likeliest], 1) == input_ids,
        }


def _score(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's log-probability, and the likeliest token in its place."""
    last = logits.dim() - 1
    logprobs = logits.float().log_softmax(last).gather(last, targets.unsqueeze(last))
    return logprobs.squeeze(last), logits.argmax(last)


class _CausalHead(Head):
    def suits(self, facts: CheckpointFacts) -> bool:
        # With modules.json, sentence-transformers uses the causal model as an encoder.
        return super().suits(facts) and not facts.has_file("modules.json")

    def wrap(self, model: Any, checkpoint: str | None) -> torch.nn.Module:
        # BERT and its kin also load as causal models, but then still read in both directions.
        is_bert = hasattr(model.config, "type_vocab_size")
        if is_bert and not getattr(model.config, "is_decoder", True):
            raise InputError(f"{model.name_or_path or 'the model'} {_IS_AN_ENCODER}")
        return _TokenScorer(model)

    def loss(
        self, outputs: Mapping[str, Any], inputs: Mapping[str, Any], config: Any
    ) -> torch.Tensor | None:
        if "token_logprobs" not in outputs:
            return super().loss(outputs, inputs, config)
        ids, labels = (torch.as_tensor(inputs[name])[:, 1:] for name in ("input_ids", "labels"))
        counted = labels != _IGNORED_LABEL
        if not torch.equal(ids[counted], labels[counted]):
            raise InputError("it scores only its input_ids, and the labels are other tokens")
        loss: torch.Tensor = -outputs["token_logprobs"][:, 1:][counted].mean()
        return loss


class LanguageModelingProcessor(TextProcessor[Likelihood]):
    """Scores every token of a `text`, or of its `input_ids`, given the tokens before it.

    An example is a string, or a mapping with either key. It begins after the start token, or the
    end token where there is none, unless it has `context_ids`: tokens to come before it that are
    not scored. A long one goes in windows, as in lm-evaluation-harness.

    The model is an export for this task, or gives `logits` or TensorRT-LLM's `context_logits`.

    Args:
        tokenizer: A fast tokenizer.
        max_length: The most tokens that the model reads at once. Left out, its limit.
        overlap: The tokens of each window that the next reads again as context.
        pad_widths: The widths to which batches are padded, for a server that joins requests.
    """

    task = "language-modeling"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"text": f"{TEXT_NAMES} page"},
        instead={"input_ids": "input_ids"},
        extras=("attention_mask",),
        keep_spaces=True,
    )
    head = _CausalHead(
        name=task,
        auto_class="AutoModelForCausalLM",
        classes=("ForCausalLM", "LMHeadModel"),
        outputs=_TOKEN_SCORES,
        max_batch_size=8,  # the server still holds the logits
    )

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        overlap: int = 0,
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        starts = [n for n in (tokenizer.bos_token_id, tokenizer.eos_token_id) if n is not None]
        if not starts:
            raise InputError(
                "the tokenizer has no start or end token for a text to follow: is it a causal "
                "model's?"
            )
        self.start_token_id: int = starts[0]
        self.overlap = overlap
        self._check_overlap()
        # On the right, a causal model never sees the padding, and positions do not move.
        self.padding_side = "right"
        self.pad_values = {"input_ids": self.start_token_id, "attention_mask": 0, "position_ids": 0}
        self._vocabulary = len(tokenizer)
        self._inputs = {"input_ids", "attention_mask"}
        self._scored_by_server = False

    def _check_overlap(self) -> None:
        if not 0 <= self.overlap < self.max_length:
            raise InputError(
                f"overlap must be from 0 to below max_length {self.max_length}, not {self.overlap}"
            )

    @classmethod
    def load_checkpoint(
        cls, checkpoint: str | os.PathLike[str], trust_remote_code: bool
    ) -> tuple[Any, Any]:
        tokenizer, config = super().load_checkpoint(checkpoint, trust_remote_code)
        if any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
            raise InputError(f"{os.fspath(checkpoint)} {_IS_AN_ENCODER}")
        # A perplexity depends on the window, so this takes the harness's: the config's limit first.
        limit = position_limit(config.get_text_config()) or token_limit(tokenizer)
        tokenizer.model_max_length = limit or _UNSTATED_LENGTH
        return tokenizer, config

    @classmethod
    def from_client(cls, client: Any, **options: Any) -> Self:
        require_scoring_model(ServedModel.of(client))  # before a checkpoint is asked for in vain
        return super().from_client(client, **options)

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        if "input_ids" in cells:
            return {name: as_list(cells[name], name) for name in _TOKEN_COLUMNS if name in cells}
        return {"text": exact_text(cells["text"], "text")}  # its spaces are tokens too

    def for_model(self, client: Any) -> Self:
        require_scoring_model(model := ServedModel.of(client))
        fitted = super().for_model(model)
        optional = {name for name, declared in model.inputs.items() if declared.optional}
        fitted._inputs = set(model.inputs) - (optional & set(_WORD_LISTS))
        outputs = set(model.outputs)
        fitted._scored_by_server = outputs >= set(_TOKEN_SCORES)
        if fitted._scored_by_server and fitted.fixed_width:
            fitted.max_length = min(fitted.max_length, fitted.fixed_width - 1)
        if "context_logits" in outputs:
            fitted.max_batch_rows = 1  # TensorRT-LLM takes no padding, and batches by itself
            fitted.pad_widths = ()
        logits_bytes = _SERVER_LOGITS_BYTES if fitted._scored_by_server else _REPLY_LOGITS_BYTES
        most_tokens = logits_bytes // (4 * self._vocabulary)
        fitted.max_batch_tokens = min(most_tokens, self.max_batch_tokens or most_tokens)
        fitted._check_overlap()
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> list[list[Row]]:
        texts = [require_text(one, "text") for one in examples if one.get("input_ids") is None]
        encodings, encoded = iter(self.batch_tokenizer.whole(texts, special=False)), []
        for example in examples:
            if example.get("input_ids") is None:
                ids = np.array(next(encodings).ids, np.int64)
            else:
                ids = self._unmasked_ids(example)
            windows = self._cut_windows(*self._with_context(example, ids))
            encoded.append(list(map(self._window_row, windows)))
        return encoded

    def _unmasked_ids(self, example: Mapping[str, Any]) -> Ids:
        ids = self._checked_ids(example, "input_ids")
        if example.get("attention_mask") is None:
            return ids
        mask = as_array("attention_mask", example["attention_mask"])
        if mask.shape != ids.shape:
            raise InputError("its attention_mask and input_ids differ in length")
        return ids.compress(mask != 0)

    def _with_context(self, example: Mapping[str, Any], ids: Ids) -> tuple[Ids, Ids]:
        """The context, and the tokens to score."""
        if example.get("context_ids") is not None and len(example["context_ids"]):
            return self._checked_ids(example, "context_ids"), ids
        has_start = len(ids) and ids[0] == self.start_token_id
        return np.array([self.start_token_id], np.int64), ids[1:] if has_start else ids

    def _checked_ids(self, example: Mapping[str, Any], key: str) -> Ids:
        ids = as_array(key, example[key])
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"{key!r} must be a flat list of whole numbers")
        if (unknown := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise InputError(
                f"{key!r} holds {unknown[0]}, but the tokenizer has {self._vocabulary} tokens"
            )
        return ids.astype(np.int64)

    def _cut_windows(self, context: Ids, ids: Ids) -> Iterator[_Window]:
        """Windows that score each token once. The last is filled up with context."""
        if not len(ids):  # every example needs a row, so one is sent and none of it counts
            yield _Window(np.repeat(context[-1:], 2), first=2)
        tokens, done, step = np.concatenate([context, ids]), len(context), self.max_length
        while done < len(tokens):
            end = min(done + step, len(tokens))
            start = max(end - self.max_length - 1, 0)
            yield _Window(tokens[start:end], first=done - start)
            done, step = end, self.max_length - self.overlap

    def _window_row(self, window: _Window) -> Row:
        # Logits for the last token would be of no use, but it is left out only for lack of room.
        ids = window.ids if self._scored_by_server else window.ids[: self.max_length]
        offered: dict[str, Any] = {"attention_mask": np.ones_like(ids)}
        offered |= {name: np.array([value]) for name, value in _TENSORRT_LLM_INPUTS.items()}
        offered["input_lengths"] = np.array([len(ids)])
        offered["position_ids"] = np.arange(len(ids))
        inputs = {name: value for name, value in offered.items() if name in self._inputs}
        if "text_input" in self._inputs and "input_ids" not in self._inputs:
            texts = {"text_input": self._as_prompt(ids), **dict.fromkeys(_WORD_LISTS, "")}
            inputs |= {n: np.array([x], object) for n, x in texts.items() if n in self._inputs}
        else:  # also where the model has another name for it, so that the client's error says so
            inputs["input_ids"] = ids
        return Row(inputs, context=window, length=len(ids))

    def _as_prompt(self, ids: Ids) -> str:
        """The text from which a server that tokenizes gets these very tokens."""
        for own in (ids, ids[1:]):  # its tokenizer may add the start token
            text = self.batch_tokenizer.decode(own.tolist(), skip_special_tokens=False)
            if self.batch_tokenizer.whole([text])[0].ids == ids.tolist():
                return text
        raise InputError(
            "the model takes text, and no text gives exactly the tokens of one of its windows; "
            "score it on the inner model, tensorrt_llm, which takes input_ids"
        )

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        if self._scored_by_server:
            return _TOKEN_SCORES
        return [name for name in _LOGITS if name in available][:1] or available

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Likelihood]:
        if all(name in outputs for name in _TOKEN_SCORES):
            logprobs, greedy = (outputs[name] for name in _TOKEN_SCORES)
            return list(map(_from_token_scores, logprobs, greedy, rows))
        # A row at a time: a batch's log-softmax would double its memory.
        return list(map(_from_logits, find_output(outputs, *_LOGITS, or_only=True), rows))

    def join_rows(self, parts: Sequence[Likelihood], rows: Sequence[Row]) -> Likelihood:
        logprob = math.fsum(part.logprob for part in parts)
        if math.isnan(logprob):
            raise InputError("the model gave NaN for it")
        tokens = sum(part.tokens for part in parts)
        return Likelihood(logprob, tokens, all(part.is_greedy for part in parts))

    def prediction_fields(self, example: Any, result: Likelihood) -> dict[str, Any]:
        finite = result.perplexity if math.isfinite(result.perplexity) else None
        scores = {"logprob": result.logprob, "tokens": result.tokens, "perplexity": finite}
        return echo_inputs(example, "text") | scores | {"is_greedy": result.is_greedy}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Likelihood:
        logprob, tokens = (number(require(fields, key), key) for key in ("logprob", "tokens"))
        return Likelihood(logprob, int(tokens), bool(fields.get("is_greedy")))

    def target(self, example: Mapping[str, Any]) -> tuple[int, int]:
        """The text's words and bytes, counted as lm-evaluation-harness counts them."""
        text = self._scored_text(example)
        return len(re.split(r"\s+", text)) if text else 0, len(text.encode(errors="replace"))

    def _scored_text(self, example: Mapping[str, Any]) -> str:
        if example.get("input_ids") is None:
            return require_text(example, "text")
        _, ids = self._with_context(example, self._unmasked_ids(example))
        return self.batch_tokenizer.decode(ids.tolist())

    def default_metrics(self) -> dict[str, Metric]:
        return {"perplexity": Perplexity()}

    def metric_inputs(
        self, results: Sequence[Likelihood], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        return [(result.logprob, result.tokens) for result in results], list(targets)

    def judge(self, example: Any, result: Likelihood, target: Any) -> Verdict | None:
        if not result.tokens:
            return None
        surprise = -result.logprob / result.tokens
        return Verdict(
            self._scored_text(example), "", f"perplexity {result.perplexity:.1f}", surprise
        )

    def same_prediction(self, first: Likelihood, second: Likelihood) -> bool:
        return math.isclose(first.logprob, second.logprob, rel_tol=1e-3, abs_tol=1e-3)

    def distance(self, first: Likelihood, second: Likelihood) -> float:
        return abs(first.logprob - second.logprob) / max(first.tokens, 1)


def require_scoring_model(model: ServedModel) -> None:
    """Refuse a model that can only generate."""
    name, inputs = model.name, list(model.inputs)
    if "sampling_parameters" in inputs:
        raise InputError(
            f"model {name!r} has the signature of the vLLM backend, which never returns the "
            "log-probabilities of a prompt, so it cannot score a text. Serve the checkpoint for "
            "that with: fastnn export CHECKPOINT --task language-modeling"
        )
    takes_text = any(declared.datatype == "BYTES" for declared in model.spec.inputs)
    if takes_text and "input_ids" not in inputs and "context_logits" not in model.outputs:
        raise InputError(
            f"model {name!r} cannot score a text: it neither takes input_ids nor gives "
            f"context_logits. It takes {', '.join(inputs)}"
        )


def _from_token_scores(logprobs: torch.Tensor, greedy: torch.Tensor, row: Row) -> Likelihood:
    window: _Window = row.context
    if row.length < len(window.ids):
        raise InputError(
            "the batch was made for a model that gives logits: build the processor with from_client"
        )
    scored = slice(window.first, len(window.ids))
    return _likelihood(logprobs[scored], greedy[scored])


def _from_logits(logits: torch.Tensor, row: Row) -> Likelihood:
    window: _Window = row.context
    # A server that tokenizes must have found our tokens. A batch of ids may be padded.
    fits = logits.ndim == 2 and (
        len(logits) >= row.length if "input_ids" in row else len(logits) == row.length
    )
    if not fits or logits.shape[1] <= window.ids.max() or not logits[0].any():
        advice = (
            "was the engine built with gather_context_logits, and has it this tokenizer?"
            if "return_context_logits" in row
            else "is it a causal language model with this tokenizer?"
        )
        raise InputError(
            f"expected logits for each of {row.length} tokens, but the model gave "
            f"{'' if logits.any() else 'zeros of '}shape {list(logits.shape)}: {advice}"
        )
    targets = torch.from_numpy(window.ids[window.first :])
    own = require_numbers(logits[window.first - 1 : len(window.ids) - 1])
    logprobs, likeliest = _score(own, targets)
    return _likelihood(logprobs, likeliest == targets)


def _likelihood(logprobs: torch.Tensor, greedy: torch.Tensor) -> Likelihood:
    return Likelihood(float(logprobs.cpu().double().sum()), len(logprobs), bool(greedy.all()))

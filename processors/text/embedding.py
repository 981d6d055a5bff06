"""Sentence embeddings."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.spearman import Spearman
from fastnn_client.processors.cells import number
from fastnn_client.processors.checkpoints import position_limit, read_settings
from fastnn_client.processors.examples import MissingKey, echo_inputs, require
from fastnn_client.processors.file_columns import TEXT_NAMES, CellReader, FileColumns
from fastnn_client.processors.heads import CheckpointFacts, Head
from fastnn_client.processors.labels import as_number, require_score
from fastnn_client.processors.outputs import find_output, output_name, require_numbers
from fastnn_client.processors.rows import Array, Columns, Row
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.text.pooling import (
    POOLINGS,
    WithPooling,
    pool,
    pooled_name,
    read_pooling,
)
from fastnn_client.processors.text.token_ids import BESIDE_IDS, by_kind, holds_ids
from fastnn_client.processors.text.whole_text import WholeTextProcessor, read_texts, text_cells

if TYPE_CHECKING:
    from typing_extensions import Self

_READY = "sentence_embedding"  # of a model that pools by itself, in whatever way
_STATES = ("last_hidden_state", "token_embeddings")
_STS_TOP_LABEL = 5.0
_SAME_DIRECTION = 0.9999


@dataclass(frozen=True, eq=False)
class Embedding:
    """A text as a vector.

    Attributes:
        vector: The embedding of `text`.
        pair_vector: The embedding of `text_pair`, if the example has one.
        similarity: The cosine between the two.
    """

    vector: torch.Tensor
    pair_vector: torch.Tensor | None = None
    similarity: float | None = None


class _EmbeddingHead(Head):
    def suits(self, facts: CheckpointFacts) -> bool:
        if re.search(
            r"For(\w+Classification|QuestionAnswering|ObjectDetection)", facts.architecture
        ):
            return False
        headless = re.search(r"(?<!Head)Model$", facts.architecture)
        return bool(headless and "vocab_size" in facts.config) or facts.has_file("modules.json")

    def loader(self, facts: CheckpointFacts) -> tuple[str, dict[str, Any]]:
        if facts.architecture.endswith("EncoderModel"):
            return "AutoModelForTextEncoding", {}  # AutoModel would add a decoder
        return super().loader(facts)

    def wrap(self, model: Any, checkpoint: str | None) -> torch.nn.Module:
        pooling = None
        with suppress(InputError):  # layers that the processor refuses: export the states alone
            pooling = (read_pooling(checkpoint) if checkpoint else {}).get("pooling", "mean")
        return (
            WithPooling(model, pooling) if pooling in POOLINGS else super().wrap(model, checkpoint)
        )


class EmbeddingProcessor(WholeTextProcessor[Embedding]):
    """Embeds a `text`, or it and a `text_pair` apart. Text that is too long is cut.

    An example is a mapping with those keys, a string or a pair. It may hold `input_ids` in place
    of one text. To be scored it has both texts, and their similarity as its `label`.
    `from_pretrained` follows the settings of a sentence-transformers checkpoint.

    Args:
        tokenizer: A fast tokenizer. A model that takes raw text needs none.
        pooling: `mean`, `cls`, `max`, `lasttoken`, `weightedmean` or `mean_sqrt_len_tokens`.
        normalize: Scale each vector to length 1.
        lowercase: Lowercase each text first.
        max_length: The most tokens in a row. Left out, the model's limit.
        prompt: Put this before each text, as `query: `. An empty one replaces the checkpoint's.
        prompt_name: Without `prompt`, the one of `prompts` to use.
        prompts: Prompts by name.
        include_prompt: Whether the prompt's tokens are pooled too.
        truncate_dim: Keep only this many numbers of each vector, before it is scaled.
        pad_widths: Pad to the least of these widths, so that Triton can join requests.
    """

    task = "embedding"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"text": TEXT_NAMES, "text_pair": ""},
        label="score similarity similarity_score relatedness_score label",
        optional=("text_pair",),
        needed_to_score=("text_pair",),
        instead={"input_ids": "input_ids"},
        extras=BESIDE_IDS,
    )
    head = _EmbeddingHead(
        name=task,
        outputs=("last_hidden_state", *map(pooled_name, POOLINGS)),
        unused_weights=("pooler.",),
        auto_class="AutoModel",
        unused_heads=("ForMaskedLM", "ForPreTraining"),
    )
    shown_options = ("pooling", "prompt", "prompt_name", "prompts")
    _top_label = _STS_TOP_LABEL  # the label that stands for a cosine of 1, to rank errors

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        lowercase: bool = False,
        max_length: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        prompts: Mapping[str, str] | None = None,
        include_prompt: bool = True,
        truncate_dim: int | None = None,
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        if pooling not in POOLINGS:
            raise InputError(f"pooling {pooling!r} is none of {', '.join(POOLINGS)}")
        if truncate_dim is not None and truncate_dim < 1:
            raise InputError(f"truncate_dim must be at least 1, not {truncate_dim}")
        if prompt is None and prompt_name is not None:
            if not prompts or prompt_name not in prompts:
                known = ", ".join(prompts or ()) or "none"
                raise InputError(f"there is no prompt named {prompt_name!r}; the names: {known}")
            prompt = prompts[prompt_name]
        self.pooling, self.normalize, self.lowercase = pooling, normalize, lowercase
        self.prompt, self.truncate_dim = prompt or "", truncate_dim
        self.include_prompt, self._unpooled_tokens = include_prompt, 0
        if self.prompt and not include_prompt and tokenizer is not None:
            ids = self.batch_tokenizer.whole([self._prepared("")])[0].ids
            self._unpooled_tokens = len(ids) - (ids[-1] in tokenizer.all_special_ids)

    @classmethod
    def load_checkpoint(
        cls, checkpoint: str | os.PathLike[str], trust_remote_code: bool
    ) -> tuple[Any, Any]:
        tokenizer, config = super().load_checkpoint(checkpoint, trust_remote_code)
        # For sentence-transformers, its own length overrides the tokenizer's.
        if length := _text_settings(checkpoint).get("max_seq_length"):
            length = min(length, position_limit(config) or length)
            tokenizer.model_max_length = max(tokenizer.model_max_length, length)
        return tokenizer, config

    @classmethod
    def saved_options(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        text = _text_settings(checkpoint)
        model = read_settings(checkpoint, "config_sentence_transformers.json") or {}
        length = text.get("max_seq_length")
        settings = {
            "max_length": length and min(length, position_limit(config) or length),
            "lowercase": text.get("do_lower_case"),
            "prompts": model.get("prompts"),
            "prompt_name": model.get("default_prompt_name"),
            "truncate_dim": model.get("truncate_dim"),
            **read_pooling(checkpoint, mode_given="pooling" in options),
        }
        return {name: value for name, value in settings.items() if value is not None}

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example = text_cells(cells)
        if "label" in cells and "text_pair" in cells:  # only a pair has a similarity
            example["label"] = number(reader.label(cells["label"]), "score")
        return example

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        ranks = {name: len(output.shape) for name, output in fitted.served_model.outputs.items()}
        if self.tokenizer is not None and (_READY in ranks or set(ranks.values()) == {2}):
            fitted.padding_side = self.tokenizer.padding_side  # it may read the last column
        return fitted

    def for_scoring(self, examples: Iterable[Mapping[str, Any]]) -> Self:
        """Labels come on any scale, and the highest tells which."""
        labels = (as_number(example.get("label")) for example in examples)
        fitted = copy.copy(self)
        fitted._top_label = max(chain([1.0], filter(None, labels)))
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        return by_kind(examples, self.encode_ids, self._encode_apart)

    def _encode_apart(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        texts = [(own,) if isinstance(own, str) else own for own in map(read_texts, examples)]
        prepared = list(map(self._prepared, chain.from_iterable(texts)))
        return self.encode_texts(prepared, list(map(len, texts)))

    def _prepared(self, text: str) -> str:
        text = self.prompt + text
        return text.lower() if self.lowercase else text

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        name = output_name(available, *self._output_names())
        return [name] if name else available

    def _output_names(self) -> tuple[str, ...]:
        # An export's pooled vector is named for its pooling, and holds the prompt's tokens too.
        ours = () if self._unpooled_tokens else (pooled_name(self.pooling),)
        return _READY, *ours, *_STATES

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Array]:
        output = find_output(outputs, *self._output_names(), or_only=True)
        if output.ndim == 2:
            vectors = require_numbers(output).numpy()
        elif self.text_inputs:
            raise InputError(
                "a model that takes raw text must give one vector for each, but its output has "
                f"shape {list(output.shape)}"
            )
        else:
            states, places = self.per_token(output, rows, rank=2)
            tokens = (own[place] for own, place in zip(states, places, strict=True))
            vectors = np.array(
                [pool(own, self.pooling, self._unpooled_tokens) for own in tokens], np.float32
            )
        vectors = vectors[:, : self.truncate_dim]
        if self.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return [vector.copy() for vector in vectors]  # a view would keep the whole batch

    def join_rows(self, parts: Sequence[Array], rows: Sequence[Row]) -> Embedding:
        if len(parts) == 1:
            return Embedding(torch.from_numpy(parts[0]))
        first, second = parts[:2]
        return Embedding(torch.from_numpy(first), torch.from_numpy(second), _cosine(first, second))

    def prediction_fields(self, example: Any, result: Embedding) -> dict[str, Any]:
        inputs = echo_inputs(example, "text", "text_pair")
        if result.pair_vector is not None:
            return {**inputs, "similarity": result.similarity}
        return {**inputs, "embedding": result.vector.tolist()}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Embedding:
        if "embedding" in fields:
            return Embedding(torch.tensor(fields["embedding"]))
        nothing = torch.empty(0)  # a pair's line holds no vectors
        return Embedding(nothing, nothing, require_score(require(fields, "similarity")))

    def prediction_array(self, result: Embedding) -> torch.Tensor:
        if result.pair_vector is None:
            return result.vector
        return torch.stack([result.vector, result.pair_vector])

    def target(self, example: Mapping[str, Any]) -> float:
        if holds_ids(example) or isinstance(read_texts(example), str):
            raise MissingKey("it has no 'text_pair': embeddings are scored on pairs of texts")
        return require_score(require(example, "label"))

    def default_metrics(self) -> dict[str, Metric]:
        return {"spearman": Spearman()}

    def metric_inputs(
        self, results: Sequence[Embedding], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        similarities = [result.similarity for result in results]
        return torch.tensor(similarities), torch.tensor(targets)

    def judge(self, example: Any, result: Embedding, target: Any) -> Verdict:
        error = abs((result.similarity or 0.0) - target / self._top_label)
        return Verdict(self.show(example), f"{target:g}", f"cosine {result.similarity:.3f}", error)

    def same_prediction(self, first: Embedding, second: Embedding) -> bool:
        if not len(second.vector):
            return math.isclose(first.similarity or 0, second.similarity or 0, abs_tol=1e-3)
        pairs = (first.vector, second.vector), (first.pair_vector, second.pair_vector)
        return first.vector.shape == second.vector.shape and all(
            a is None or b is None or _cosine(a, b) > _SAME_DIRECTION for a, b in pairs
        )

    def distance(self, first: Embedding, second: Embedding) -> float | None:
        if first.vector.shape != second.vector.shape or not len(first.vector):
            return None
        return float((self.prediction_array(first) - self.prediction_array(second)).abs().max())


def _cosine(first: Any, second: Any) -> float:
    norms = math.sqrt(float(first @ first) * float(second @ second))
    return float(first @ second) / max(norms, 1e-16)


def _text_settings(checkpoint: str | os.PathLike[str]) -> Mapping[str, Any]:
    return read_settings(checkpoint, "sentence_bert_config.json") or {}

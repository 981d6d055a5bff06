"""Sentence embeddings."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client import FastNNError, InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.spearman import Spearman
from fastnn_client.processors.cells import number
from fastnn_client.processors.examples import MissingKey, echo_inputs, require
from fastnn_client.processors.file_columns import TEXT_NAMES, CellReader, FileColumns
from fastnn_client.processors.heads import CheckpointFacts, Head, RawText
from fastnn_client.processors.labels import as_number, require_score
from fastnn_client.processors.outputs import find_output, output_name, require_numbers
from fastnn_client.processors.rows import Array, Columns, Row
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.text.pooling import READY, SentenceEncoder, pool, pooled_name
from fastnn_client.processors.text.sentence_settings import POOLINGS, SentenceSettings
from fastnn_client.processors.text.token_ids import BESIDE_IDS, by_kind, holds_ids
from fastnn_client.processors.text.whole_text import WholeTextProcessor, read_texts, text_cells

if TYPE_CHECKING:
    from typing_extensions import Self

_STATES = ("last_hidden_state", "token_embeddings")
_STS_TOP_LABEL = 5.0
_SAME_DIRECTION = 0.9999
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_GO_WITHOUT = "To pool its token states in your own way, give the option pooling"


@dataclass(frozen=True, eq=False)
class Embedding:
    """A text as a vector.

    Attributes:
        vector: The embedding of `text`.
        pair_vector: The embedding of `text_pair`, if the example has one.
        similarity: How alike the two are: their cosine, unless the processor says otherwise.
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
        return SentenceEncoder(model, checkpoint)

    def check(self, checkpoint: str, examples: Sequence[Any], results: Sequence[Any]) -> None:
        if not (SentenceSettings.of(checkpoint).poolings and find_spec("sentence_transformers")):
            return
        from sentence_transformers import SentenceTransformer

        options: dict[str, Any] = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
        try:
            library = SentenceTransformer(checkpoint, **options)
        except Exception:  # this release of it cannot load the checkpoint, so it has no say
            return
        texts = [example["text"] for example in examples]
        vectors = library.encode(texts, convert_to_tensor=True, show_progress_bar=False)
        for theirs, ours in zip(vectors, (result.vector for result in results), strict=True):
            if theirs.shape != ours.shape or (theirs - ours).norm() > 1e-3 * theirs.norm():
                raise FastNNError("its vectors differ from those of sentence-transformers")


class EmbeddingProcessor(WholeTextProcessor[Embedding]):
    """Embeds a `text`, or it and a `text_pair` apart. Text that is too long is cut.

    An example is a mapping with those keys, a string or a pair. It may hold `input_ids` in place
    of one text. To be scored it has both texts, and their similarity as its `label`.
    `from_pretrained` follows the settings of a sentence-transformers checkpoint.

    Args:
        tokenizer: A fast tokenizer. A model that takes raw text needs none.
        pooling: `mean`, `cls`, `max`, `lasttoken`, `weightedmean` or `mean_sqrt_len_tokens`.
        normalize: Scale each vector to length 1.
        similarity: How a pair is compared: `cosine`, `dot`, or the negated distance, `euclidean`
            or `manhattan`.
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
        outputs=("last_hidden_state", READY, *map(pooled_name, POOLINGS)),
        unused_weights=("pooler.",),
        auto_class="AutoModel",
        unused_heads=("ForMaskedLM", "ForPreTraining"),
    )
    shown_options = ("pooling", "similarity", "prompt", "prompt_name", "prompts")
    _top_label = _STS_TOP_LABEL  # the label that stands for a cosine of 1, to rank errors
    _saved = SentenceSettings()

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        similarity: str = "cosine",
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
        if similarity not in _SIMILARITIES:
            raise InputError(f"similarity {similarity!r} is none of {', '.join(_SIMILARITIES)}")
        if truncate_dim is not None and truncate_dim < 1:
            raise InputError(f"truncate_dim must be at least 1, not {truncate_dim}")
        if prompt is None and prompt_name is not None:
            if not prompts or prompt_name not in prompts:
                known = ", ".join(prompts or ()) or "none"
                raise InputError(f"there is no prompt named {prompt_name!r}; the names: {known}")
            prompt = prompts[prompt_name]
        self.pooling, self.normalize, self.lowercase = pooling, normalize, lowercase
        self.prompt, self.truncate_dim = prompt or "", truncate_dim
        self.similarity, self.prompts = similarity, dict(prompts or {})
        self.include_prompt, self._unpooled_tokens = include_prompt, 0
        if self.prompt and not include_prompt and tokenizer is not None:
            ids = self.batch_tokenizer.whole([self._prepared("")])[0].ids
            self._unpooled_tokens = len(ids) - (ids[-1] in tokenizer.all_special_ids)

    @classmethod
    def from_pretrained(cls, checkpoint: str | os.PathLike[str], **options: Any) -> Self:
        """As for every text processor. It follows what sentence-transformers saved."""
        saved = SentenceSettings.of(checkpoint)
        if "pooling" not in options:
            saved.require_known(_GO_WITHOUT)
        made = super().from_pretrained(checkpoint, **options)
        made._saved = saved
        return made

    @classmethod
    def load_checkpoint(
        cls, checkpoint: str | os.PathLike[str], trust_remote_code: bool
    ) -> tuple[Any, Any]:
        tokenizer, config = super().load_checkpoint(checkpoint, trust_remote_code)
        # For sentence-transformers, its own length overrides the tokenizer's.
        if length := SentenceSettings.of(checkpoint).max_length(config):
            tokenizer.model_max_length = max(tokenizer.model_max_length, length)
        return tokenizer, config

    @classmethod
    def saved_options(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        saved = SentenceSettings.of(checkpoint)
        settings = {
            "max_length": saved.max_length(config),
            "lowercase": saved.text.get("do_lower_case"),
            "prompts": saved.model.get("prompts"),
            "prompt_name": saved.model.get("default_prompt_name"),
            "truncate_dim": saved.model.get("truncate_dim"),
            "similarity": saved.model.get("similarity_fn_name"),
            "include_prompt": saved.include_prompt,
        }
        if saved.poolings:
            settings |= {"pooling": saved.poolings[0], "normalize": saved.normalizes}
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
        if self.tokenizer is not None and (READY in ranks or set(ranks.values()) == {2}):
            fitted.padding_side = self.tokenizer.padding_side  # it may read the last column
        record = fitted.served_model.record
        if "modules.json" in record.settings:
            fitted._saved = SentenceSettings.read(record.settings.get)
        if self.prompt and record.options.get("include_prompt") is False:
            raise InputError(
                f"model {fitted.served_model.name!r} adds or leaves out a prompt by itself: for "
                "another prompt, name the model that takes input_ids"
            )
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
        # An export's vectors are made as its checkpoint says, and hold the prompt's tokens too.
        if self._unpooled_tokens:
            return _STATES
        saved, size = self._saved, self._saved.model.get("truncate_dim")
        departs = saved.poolings and (
            self.pooling != saved.poolings[0]
            or (saved.normalizes and not self.normalize)
            or (size and (self.truncate_dim or math.inf) > size)
        )
        return *[READY] * (not departs), pooled_name(self.pooling), *_STATES

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Array]:
        output = find_output(outputs, *self._output_names(), or_only=True)
        is_unfinished = output.ndim > 2 or output is outputs.get(pooled_name(self.pooling))
        if is_unfinished and self._saved.beyond_pooling and "pooling" not in self.options_given:
            raise InputError(
                f"the checkpoint has {self._saved.beyond_pooling}, which only the {READY} of a "
                "new export includes, and only as it was saved and with the prompt pooled too. "
                + _GO_WITHOUT
            )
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
        return [vector.copy() for vector in self._finished(vectors)]  # a view keeps the batch

    @property
    def _scales_last(self) -> bool:
        """Whether a vector is scaled after it is cut. sentence-transformers scales it before."""
        size = self._saved.model.get("truncate_dim")
        is_as_saved = size and self._saved.normalizes and self.truncate_dim == size
        return self.normalize and not is_as_saved

    def _finished(self, vectors: Array) -> Array:
        if self._scales_last:
            return _unit(vectors[:, : self.truncate_dim])
        is_cut = vectors.shape[1] == self.truncate_dim  # and so scaled, by the export
        return (_unit(vectors) if self.normalize and not is_cut else vectors)[
            :, : self.truncate_dim
        ]

    def raw_text(self, output: str) -> RawText:
        """For `export_model(with_tokenizer=True)`."""
        cut: list[str | int] = [self.truncate_dim] if self.truncate_dim else []
        scale = ["normalize"] * (self._scales_last or (self.normalize and output != READY))
        takes_prompts = self.include_prompt and not self.prompt
        options = {"normalize": False, "similarity": self.similarity, "prompts": self.prompts}
        steps = [*cut, *scale] if self._scales_last else [*scale, *cut]
        return RawText(steps, options | {"include_prompt": takes_prompts})

    def join_rows(self, parts: Sequence[Array], rows: Sequence[Row]) -> Embedding:
        if len(parts) == 1:
            return Embedding(torch.from_numpy(parts[0]))
        first, second = parts[:2]
        similarity = _similarity(first, second, self.similarity)
        return Embedding(torch.from_numpy(first), torch.from_numpy(second), similarity)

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
        has_vectors = self.similarity != "cosine" and len(result.vector)
        cosine = _cosine(result.vector, result.pair_vector) if has_vectors else result.similarity
        error = abs((cosine or 0.0) - target / self._top_label)
        shown = f"{self.similarity} {result.similarity:.3f}"
        return Verdict(self.show(example), f"{target:g}", shown, error)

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


def _similarity(first: Array, second: Array, kind: str) -> float:
    if kind in ("euclidean", "manhattan"):
        return -float(np.linalg.norm(first - second, 2 if kind == "euclidean" else 1))
    return float(first @ second) if kind == "dot" else _cosine(first, second)


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))

"""Sentence embeddings."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from fastnn_client._values.errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.spearman import Spearman
from fastnn_client.processors._shared.base import Verdict
from fastnn_client.processors._shared.batches import Row, find_output, require_numbers
from fastnn_client.processors._shared.cells import (
    number,
)
from fastnn_client.processors._shared.checkpoints import read_settings
from fastnn_client.processors._shared.example_errors import echo_inputs, require
from fastnn_client.processors._shared.export_recipe import CheckpointFacts, ExportRecipe
from fastnn_client.processors._shared.file_columns import (
    TEXT_NAMES,
    CellReader,
    FileColumns,
)
from fastnn_client.processors._shared.labels import require_score
from fastnn_client.processors._shared.text import TextProcessor, clean_texts, read_texts, show_texts

# In numpy, as torch would wake a thread pool for each row.
_POOLINGS: dict[str, Callable[[Any], Any]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
}
_OLD_NAMES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "weightedmean_tokens": "weightedmean",
}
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


class _EmbeddingExport(ExportRecipe):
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


class EmbeddingProcessor(TextProcessor[Embedding]):
    """Embeds a `text`, or it and a `text_pair` apart. Text that is too long is cut.

    An example is a mapping with those keys, a string or a pair. To be scored it has both texts,
    and their similarity as its `label`. `from_pretrained` follows the pooling, length and
    lowercasing of a sentence-transformers checkpoint.

    Args:
        tokenizer: A fast tokenizer.
        pooling: `mean`, `cls`, `max`, `lasttoken`, `weightedmean` or `mean_sqrt_len_tokens`.
        normalize: Scale each vector to length 1.
        lowercase: Lowercase each text first.
        max_length: The most tokens in a row. Left out, the model's limit.
    """

    task = "embedding"
    file_columns = FileColumns(
        inputs={"text": TEXT_NAMES, "text_pair": ""},
        label="score similarity similarity_score relatedness_score label",
        optional=("text_pair",),
        needed_to_score=("text_pair",),
    )
    export_recipe = _EmbeddingExport(
        outputs=("last_hidden_state",), unused_weights=("pooler.",), auto_class="AutoModel"
    )

    def __init__(
        self,
        tokenizer: Any,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        lowercase: bool = False,
        max_length: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length=max_length)
        if pooling not in _POOLINGS:
            raise InputError(f"pooling {pooling!r} is none of {', '.join(_POOLINGS)}")
        self.pooling, self.normalize, self.lowercase = pooling, normalize, lowercase
        # Labels come on any scale. The highest so far stands for a cosine of 1, to rank errors.
        self._top_label = 1.0

    @classmethod
    def _settings(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        modules = read_settings(checkpoint, "modules.json")
        if not modules:
            return {}
        text = read_settings(checkpoint, "sentence_bert_config.json") or {}
        settings = {
            "max_length": text.get("max_seq_length"),
            "lowercase": text.get("do_lower_case"),
        }
        for module in [] if "pooling" in options else modules:
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                file_name = str(PurePosixPath(module["path"], "config.json"))
                settings["pooling"] = _read_pooling(read_settings(checkpoint, file_name) or {})
            elif kind not in ("Transformer", "Normalize"):
                raise InputError(
                    f"{os.fspath(checkpoint)!r} has a {kind} module, which this processor does not "
                    "run; pass pooling=... to go without it, or if the served model includes it"
                )
        return {name: value for name, value in settings.items() if value is not None}

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example = clean_texts(cells)
        if "label" in cells and "text_pair" in cells:  # only a pair has a similarity
            example["label"] = number(reader.label(cells["label"]), "score")
        return example

    def encode(self, example: Mapping[str, Any]) -> list[Row]:
        texts = [text.strip() for text in read_texts(example)]
        return [self._cut_row(text.lower() if self.lowercase else text) for text in texts]

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> Embedding:
        first, *rest = map(self._pool, outputs, rows)
        return Embedding(first, rest[0], _cosine(first, rest[0])) if rest else Embedding(first)

    def _pool(self, outputs: Mapping[str, Any], row: Row) -> torch.Tensor:
        names = "sentence_embedding", "last_hidden_state", "token_embeddings"
        output = find_output(outputs, *names, or_only=True)
        if output.ndim == 1:  # the model pools by itself
            vector = require_numbers(output).numpy()
        else:
            vector = _POOLINGS[self.pooling](self._per_token(output, row, rank=2))
        if self.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return torch.tensor(vector, dtype=torch.float32)  # a copy, which frees the batch

    def prediction_fields(self, example: Any, result: Embedding) -> dict[str, Any]:
        inputs = echo_inputs(example, "text", "text_pair")
        if result.pair_vector is not None:
            return {**inputs, "similarity": result.similarity}
        return {**inputs, "embedding": result.vector.tolist()}

    def prediction_array(self, result: Embedding) -> torch.Tensor:
        if result.pair_vector is None:
            return result.vector
        return torch.stack([result.vector, result.pair_vector])

    def target(self, example: Mapping[str, Any]) -> float:
        if len(read_texts(example)) < 2:
            raise InputError("it has no 'text_pair': embeddings are scored on pairs of texts")
        score = require_score(require(example, "label"))
        self._top_label = max(self._top_label, score)
        return score

    def default_metrics(self) -> dict[str, Metric]:
        return {"spearman": Spearman()}

    def metric_inputs(
        self, results: Sequence[Embedding], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        similarities = [result.similarity for result in results]
        return torch.tensor(similarities), torch.tensor(targets)

    def judge(self, example: Any, result: Embedding, target: Any) -> Verdict:
        error = abs((result.similarity or 0.0) - target / self._top_label)
        return Verdict(show_texts(example), f"{target:g}", f"cosine {result.similarity:.3f}", error)

    def same_prediction(self, first: Embedding, second: Embedding) -> bool:
        pairs = (first.vector, second.vector), (first.pair_vector, second.pair_vector)
        return all(a is None or b is None or _cosine(a, b) > _SAME_DIRECTION for a, b in pairs)


def _cosine(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(torch.cosine_similarity(first, second, dim=0))


def _read_pooling(settings: Mapping[str, Any]) -> str:
    prefix = "pooling_mode_"
    flags = [key[len(prefix) :] for key, on in settings.items() if key.startswith(prefix) and on]
    modes = settings.get("pooling_mode") or [_OLD_NAMES.get(flag, flag) for flag in flags]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1:
        raise InputError(f"the checkpoint names {len(modes)} poolings: choose one with pooling=...")
    return str(modes[0])

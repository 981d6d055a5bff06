"""Text classification, regression and reranking."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from fastnn_client._errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import MultiLabelScores
from fastnn_client.metrics.spearman import Spearman
from fastnn_client.processors.base import Verdict
from fastnn_client.processors.cells import as_list
from fastnn_client.processors.classification import Classification, Classifier, by_name
from fastnn_client.processors.examples import echo_inputs, require
from fastnn_client.processors.file_columns import (
    CLASS_NAMES,
    TEXT_NAMES,
    CellReader,
    FileColumns,
)
from fastnn_client.processors.heads import ExportRecipe
from fastnn_client.processors.labels import (
    CheckpointLabels,
    ClassId,
    Labels,
    as_number,
    require_score,
)
from fastnn_client.processors.rows import Row
from fastnn_client.processors.text.token_ids import BESIDE_IDS, by_kind
from fastnn_client.processors.text.whole_text import WholeTextProcessor, read_texts, text_cells

_SINGLE, _MULTI, _REGRESSION = _PROBLEM_TYPES = (
    "single_label_classification",
    "multi_label_classification",
    "regression",
)


class TextClassificationProcessor(WholeTextProcessor[Classification], Classifier):
    """Labels or scores a `text`, alone or with a `text_pair`. Text that is too long is cut.

    An example is a mapping with those keys, a string or a pair. It may hold `input_ids` in place
    of text. To be scored it has a `label`.

    Args:
        tokenizer: A fast tokenizer. A model that takes raw text needs none.
        labels: The names of the model's labels, by id.
        problem_type: As in transformers: `single_label_classification`,
            `multi_label_classification` or `regression`. Left out, a model with one label is a
            regression, as a reranker is.
        threshold: The probability above which a label of a multi-label model applies.
        max_length: The most tokens in a row. Left out, the model's limit.
        pad_widths: Pad to the least of these widths, so that Triton can join requests.
    """

    task = "text-classification"
    file_columns = FileColumns(
        inputs={"text": TEXT_NAMES, "text_pair": ""},
        label=CLASS_NAMES,
        optional=("text_pair",),
        instead={"input_ids": "input_ids"},
        extras=BESIDE_IDS,
    )
    export_recipe = ExportRecipe(
        auto_class="AutoModelForSequenceClassification", heads=("ForSequenceClassification",)
    )

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        labels: Sequence[str] | Mapping[int, str],
        problem_type: str | None = None,
        threshold: float = 0.5,
        max_length: int | None = None,
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        self.labels = Labels(labels)
        self.problem_type = problem_type or (_REGRESSION if len(self.labels) == 1 else _SINGLE)
        if self.problem_type not in _PROBLEM_TYPES:
            raise InputError(
                f"problem_type {problem_type!r} is none of {', '.join(_PROBLEM_TYPES)}"
            )
        if self.problem_type == _SINGLE and len(self.labels) < 2:
            raise InputError(f"{_SINGLE} needs two labels or more; for one logit use {_MULTI}")
        self.threshold = threshold

    @classmethod
    def _settings(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        labels = CheckpointLabels(config.id2label)
        return {"labels": labels, "problem_type": getattr(config, "problem_type", None)}

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example = text_cells(cells)
        if "label" in cells:
            example["label"] = reader.labels(cells["label"])
        return example

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> list[Row]:
        return by_kind(
            examples, self._id_rows, lambda own: self._text_rows(list(map(read_texts, own)))
        )

    def _applying(self, scores: torch.Tensor, best: list[int]) -> list[tuple[str, ...]]:
        if self.problem_type != _MULTI:
            return super()._applying(scores, best)
        above = (scores > self.threshold).tolist()
        return [tuple(compress(self.labels.names, flags)) for flags in above]

    def _activate(self, logits: torch.Tensor) -> torch.Tensor:
        if self.problem_type == _SINGLE:
            return super()._activate(logits)
        return logits.sigmoid() if self.problem_type == _MULTI else logits

    def prediction_fields(self, example: Any, result: Classification) -> dict[str, Any]:
        inputs = echo_inputs(example, "text", "text_pair")
        if self.problem_type == _SINGLE:
            return inputs | super().prediction_fields(example, result)
        if self._is_regression and len(self.labels) == 1:
            return inputs | {"score": result.score}
        labels = {} if self._is_regression else {"labels": result.labels}
        return inputs | labels | {"scores": by_name(self.labels.names, result.scores)}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Classification:
        if self.problem_type == _SINGLE:
            return super().read_prediction(example, fields)
        names = self.labels.names
        if self._is_regression and len(names) == 1:
            score = require_score(require(fields, "score"))
            return Classification(names[0], score, names, (score,), names)
        scores = self._read_scores(fields)
        best = int(scores.argmax())
        chosen = [best]
        if self.problem_type == _MULTI:
            chosen = sorted(map(self._named, as_list(require(fields, "labels"), "labels")))
            # Scores are rounded in a line, and must stay on their side of the threshold.
            applies, least = np.isin(np.arange(len(names)), chosen), np.float32(self.threshold)
            above = np.maximum(scores, np.nextafter(least, np.float32(np.inf)))
            scores = np.where(applies, above, np.minimum(scores, least))
        applying = tuple(names[label_id] for label_id in chosen)
        return Classification(
            names[best], float(scores[best]), applying, tuple(scores.tolist()), names
        )

    def target(self, example: Mapping[str, Any]) -> Any:
        if "label" not in example and "labels" in example:  # as transformers' Trainer names it
            example = {"label": example["labels"]}
        if self.problem_type == _SINGLE:
            return super().target(example)
        if self.problem_type == _MULTI:
            return self._flags(require(example, "label"))
        if len(self.labels) > 1:
            label = require(example, "label")
            label = label.tolist() if hasattr(label, "tolist") else label
            if not isinstance(label, list | tuple) or len(label) != len(self.labels):
                raise InputError(f"the label must be {len(self.labels)} numbers, not {label!r:.80}")
            return [require_score(number) for number in label]
        return require_score(require(example, "label"))

    def _flags(self, label: Any) -> list[int]:
        """0 or 1 for each label, from names, ids or flags, in a list or in one string."""
        label = label.tolist() if hasattr(label, "tolist") else label
        if isinstance(label, str) and label not in self.labels:
            label = [item.strip(" '\"") for item in re.split(r"[,;|]", label.strip("[] "))]
            label = [item for item in label if item]
        items = list(label) if isinstance(label, list | tuple | set) else [label]
        numbers = [as_number(item) for item in items]
        named = any(isinstance(item, ClassId) for item in items)
        if len(items) == len(self.labels) and set(numbers) <= {0, 1} and not named:
            as_ids = len(set(numbers)) == 2 == len(items)
            if as_ids and not any(isinstance(i, bool | float) or "." in str(i) for i in items):
                raise InputError(f"the label {label!r} may be ids or flags: give names, or floats")
            return [int(number or 0) for number in numbers]
        ids = {self.labels.find(item) for item in items}
        return [int(label_id in ids) for label_id in range(len(self.labels))]

    def default_metrics(self) -> dict[str, Metric]:
        if self.problem_type == _MULTI:
            return {"classification": MultiLabelScores(self.threshold, self.labels.names)}
        if self.problem_type == _REGRESSION:
            return {"spearman": Spearman()} if len(self.labels) == 1 else {}
        return super().default_metrics()

    def metric_inputs(
        self, results: Sequence[Classification], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        scores, expected = super().metric_inputs(results, targets)
        return (scores.reshape(expected.shape) if self._is_regression else scores), expected

    def judge(self, example: Any, result: Classification, target: Any) -> Verdict | None:
        if self.problem_type == _SINGLE:
            return super().judge(example, result, target)
        wanted = target if isinstance(target, list) else [target]
        distance = math.dist(result.scores, wanted)
        if self._is_regression:
            shown = [", ".join(f"{x:.4g}" for x in numbers) for numbers in (wanted, result.scores)]
            return Verdict(self._show(example), shown[0], shown[1], distance)
        names = tuple(name for name, flag in zip(self.labels.names, wanted, strict=True) if flag)
        error = distance if names != result.labels else 0.0
        return Verdict(self._show(example), ", ".join(names), ", ".join(result.labels), error)

    def same_prediction(self, first: Classification, second: Classification) -> bool:
        if self._is_regression:
            scores = torch.tensor(first.scores), torch.tensor(second.scores)
            return torch.allclose(*scores, rtol=1e-3, atol=1e-3)
        return super().same_prediction(first, second)

    @property
    def _is_regression(self) -> bool:
        return self.problem_type == _REGRESSION

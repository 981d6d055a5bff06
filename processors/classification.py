"""What text and image classification share: the result, its targets and its scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from math import exp
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client._errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import ClassificationScores
from fastnn_client.processors.base import Described, Processor, Verdict
from fastnn_client.processors.cells import fold
from fastnn_client.processors.examples import require
from fastnn_client.processors.labels import Labels, require_score
from fastnn_client.processors.rows import (
    Array,
    Row,
    find_output,
    output_name,
    require_numbers,
)

if TYPE_CHECKING:
    from typing_extensions import Self

_LISTED_SCORES = 5
_PROBABILITIES = ("probabilities", "probs")


@dataclass(frozen=True, init=False)
class Classification:
    """A classifier's answer.

    Attributes:
        label: The name of the likeliest label.
        score: Its probability. For regression and reranking, the model's raw output.
        labels: Every label that applies: just `label`, unless the model is multi-label. They do
            not line up with `scores`: use `scores_by_name`.
        scores: The score of each of the model's labels, by id.
    """

    label: str
    score: float
    labels: tuple[str, ...]
    scores: tuple[float, ...]
    _names: InitVar[Sequence[str]] = ()  # no field, so a saved result does not repeat them

    def __init__(
        self,
        label: str,
        score: float,
        labels: tuple[str, ...],
        scores: tuple[float, ...],
        _names: Sequence[str] = (),
    ) -> None:
        # A frozen dataclass's own __init__ takes twice as long.
        vars(self).update(label=label, score=score, labels=labels, scores=scores, _names=_names)

    @property
    def scores_by_name(self) -> dict[str, float]:
        """The score of each of the model's labels by its name, the highest first."""
        if not (names := vars(self).get("_names")):
            raise InputError("only a result that a processor made knows the names of the labels")
        return by_name(names, self.scores)


def by_name(
    names: Sequence[str], scores: Sequence[float], most: int | None = None
) -> dict[str, float]:
    """The highest scores by name. Of two labels with one name, the higher counts."""
    ranked: dict[str, float] = {}
    for label_id in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:most]:
        ranked.setdefault(names[label_id], scores[label_id])
    return ranked


def judge_logits(logits: torch.Tensor, targets: torch.Tensor) -> list[Verdict]:
    """A verdict for each row of class scores, where the labels are known by their ids alone."""
    rows = zip(logits.float().tolist(), targets.long().tolist(), strict=True)
    return [judge_row(own, target) for own, target in rows]


def judge_row(
    logits: list[float], target: int, text: str = "", names: Sequence[str] = ()
) -> Verdict:
    """A verdict for one example's class scores."""
    top = max(logits)
    best, counts = logits.index(top), 0 <= target < len(logits)
    named = counts and len(names) == len(logits)
    pair = (names[target], names[best]) if named else (str(target), str(best))
    error = 0.0
    if counts and best != target:
        error = 1 - exp(logits[target] - top) / sum([exp(logit - top) for logit in logits])
    return Verdict(text, *pair, error, [pair] if counts else [])


class Classifier(Processor[Classification]):
    """Decodes and scores one label for each example. A subclass sets `labels` and encodes."""

    single_row = True
    _matches_class_names = True
    labels: Labels

    def for_model(self, client: Described) -> Self:
        fitted = super().for_model(client)
        fitted.labels = self.labels.for_model(client)
        return fitted

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        name = output_name(available, "logits", *_PROBABILITIES)
        return [name] if name else available

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Classification]:
        scores, names = self._scores(outputs), self.labels.names
        best = scores.numpy().argmax(1).tolist()
        return [
            Classification(names[i], own[i], labels, tuple(own), names)
            for i, own, labels in zip(
                best, scores.tolist(), self._applying(scores, best), strict=True
            )
        ]

    def _applying(self, scores: torch.Tensor, best: list[int]) -> list[tuple[str, ...]]:
        """The labels of each row."""
        return [(self.labels.names[i],) for i in best]

    def prediction_fields(self, example: Any, result: Classification) -> dict[str, Any]:
        scores = by_name(self.labels.names, result.scores, _LISTED_SCORES)
        return {"label": result.label, "score": result.score, "scores": scores}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Classification:
        best, scores = self._named(require(fields, "label")), self._read_scores(fields)
        scores[best] = require_score(require(fields, "score"))
        # Scores are rounded in a line, and the label must still win.
        below = np.nextafter(scores[best], np.float32(-np.inf))
        scores = np.where(np.arange(len(scores)) == best, scores, np.minimum(scores, below))
        label, names = self.labels.names[best], self.labels.names
        return Classification(label, float(scores[best]), (label,), tuple(scores.tolist()), names)

    def _read_scores(self, fields: Mapping[str, Any]) -> Array:
        """A line's scores by our ids, with 0 for those that it does not list."""
        listed = require(fields, "scores")
        if not isinstance(listed, Mapping):
            raise InputError(f"'scores' must give a score for each name, not {listed!r:.80}")
        folded = {fold(name): require_score(score) for name, score in listed.items()}
        return np.array([folded.get(fold(name), 0) for name in self.labels.names], np.float32)

    def _named(self, name: Any) -> int:
        if not isinstance(name, str) or name not in self.labels:
            raise InputError(f"its prediction {name!r:.80} is none of this model's labels")
        return self.labels.find(name)

    def target(self, example: Any) -> Any:
        return self.labels.find(require(example, "label"))

    def default_metrics(self) -> dict[str, Metric]:
        return {"classification": ClassificationScores(self.labels.names)}

    def metric_inputs(
        self, results: Sequence[Classification], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        scores = np.array([result.scores for result in results], np.float32)
        return torch.from_numpy(scores), torch.tensor(targets)

    def judge(self, example: Any, result: Classification, target: Any) -> Verdict | None:
        expected = self.labels.names[target]
        # The surer the model is of a wrong label, the worse.
        error = 0.0 if expected == result.label else 1 - result.scores[target]
        return Verdict(
            self._show(example), expected, result.label, error, [(expected, result.label)]
        )

    def same_prediction(self, first: Classification, second: Classification) -> bool:
        return first.labels == second.labels

    def _show(self, example: Mapping[str, Any]) -> str:
        """The example as text, for the list of worst errors."""
        raise NotImplementedError

    def _scores(self, outputs: Mapping[str, Any]) -> torch.Tensor:
        """The score of each label for each row."""
        output = find_output(outputs, "logits", *_PROBABILITIES, or_only=True)
        if output.ndim > 2:
            raise InputError(
                f"{self.task} needs one logit for each label, but the model gives shape "
                f"{list(output.shape[1:])} for each example: is the model for another task?"
            )
        output = require_numbers(output).reshape(len(output), -1)
        self.labels.check_count(output.shape[1])
        ready = output_name(outputs, *_PROBABILITIES) and not output_name(outputs, "logits")
        return output if ready else self._activate(output)

    def _activate(self, logits: torch.Tensor) -> torch.Tensor:
        # In numpy, as torch would wake its threads, which then spin on the tokenizer's cores.
        values = logits.numpy()
        with np.errstate(invalid="ignore"):
            raised = np.exp(values - values.max(-1, keepdims=True))
        return torch.from_numpy(raised / raised.sum(-1, keepdims=True))

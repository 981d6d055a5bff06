"""What text and image classification share: the result, its targets and its scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastnn_client._values.errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import ClassificationScores
from fastnn_client.processors._shared.base import Processor, Verdict
from fastnn_client.processors._shared.batches import Row, find_output, require_numbers
from fastnn_client.processors._shared.example_errors import require
from fastnn_client.processors._shared.labels import Labels

_LISTED_SCORES = 5


@dataclass(frozen=True)
class Classification:
    """A classifier's answer.

    Attributes:
        label: The name of the likeliest label.
        score: Its probability. For regression and reranking, the model's raw output.
        labels: Every label that applies: just `label`, unless the model is multi-label.
        scores: The score of each label, by id.
    """

    label: str
    score: float
    labels: tuple[str, ...]
    scores: tuple[float, ...]


def judge_logits(logits: torch.Tensor, targets: torch.Tensor, text: str = "") -> list[Verdict]:
    """A verdict for each row of class scores, where the labels are known by their ids alone."""
    verdicts = []
    for scores, target in zip(logits.float().softmax(-1).tolist(), targets.tolist(), strict=True):
        pair = str(int(target)), str(scores.index(max(scores)))
        counts = 0 <= target < len(scores)
        error = 1 - scores[target] if counts and pair[0] != pair[1] else 0.0
        verdicts.append(Verdict(text, *pair, error, [pair] if counts else []))
    return verdicts


class Classifier(Processor[Classification]):
    """Decodes and scores one label for each example. A subclass sets `labels` and encodes."""

    single_row = True
    labels: Labels

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> Classification:
        scores = self._logits(outputs[0]).softmax(-1)
        best = int(scores.argmax())
        label = self.labels.names[best]
        return Classification(label, float(scores[best]), (label,), tuple(scores.tolist()))

    def prediction_fields(self, example: Any, result: Classification) -> dict[str, Any]:
        scores = dict(self._ranked(result)[:_LISTED_SCORES])
        return {"label": result.label, "score": result.score, "scores": scores}

    def _ranked(self, result: Classification) -> list[tuple[str, float]]:
        return sorted(zip(self.labels.names, result.scores, strict=True), key=lambda pair: -pair[1])

    def target(self, example: Any) -> Any:
        return self.labels.find(require(example, "label"))

    def default_metrics(self) -> dict[str, Metric]:
        return {"classification": ClassificationScores()}

    def metric_inputs(
        self, results: Sequence[Classification], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        return torch.tensor([result.scores for result in results]), torch.tensor(targets)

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

    def _logits(self, outputs: Mapping[str, Any]) -> torch.Tensor:
        logits: torch.Tensor = find_output(outputs, "logits", or_only=True)
        logits = torch.atleast_1d(logits)
        if logits.ndim > 1:
            raise InputError(
                f"{self.task} needs one logit for each label, but the model gives shape "
                f"{list(logits.shape)} for each example: is the model for another task?"
            )
        self.labels.check_count(len(logits))
        return require_numbers(logits)

"""What text and image classification share: the result, its targets and its scores."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from itertools import compress, repeat
from math import exp
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from fastnn_client import InputError
from fastnn_client.metrics import Metric, NumberScores
from fastnn_client.metrics.classification import ClassificationScores, MultiLabelScores
from fastnn_client.processors.base import Processor
from fastnn_client.processors.cells import as_list, fold
from fastnn_client.processors.examples import require
from fastnn_client.processors.file_columns import doubt_about
from fastnn_client.processors.labels import ClassId, Labels, as_number, require_score
from fastnn_client.processors.outputs import find_output, output_name, require_numbers
from fastnn_client.processors.rows import Array, Row
from fastnn_client.processors.scoring import Verdict

if TYPE_CHECKING:
    from typing_extensions import Self

_LISTED_SCORES = 5
_PROBABILITIES = ("probabilities", "probs")
_OUTPUTS = ("logits", *_PROBABILITIES, "scores")
_ACTIVATIONS = ("softmax", "sigmoid", "none")
_TELLING_NUMBERS = 16  # so many logits do not all lie between 0 and 1 by chance
_SINGLE, _MULTI, _REGRESSION = _PROBLEM_TYPES = (
    "single_label_classification",
    "multi_label_classification",
    "regression",
)


@dataclass(frozen=True)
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

    def __post_init__(self, _names: Sequence[str]) -> None:
        object.__setattr__(self, "_names", _names)

    @property
    def scores_by_name(self) -> dict[str, float]:
        """The score of each of the model's labels by its name, the highest first."""
        if not (names := getattr(self, "_names", ())):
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
    """Decodes and scores one label, several, or a number for each example.

    A subclass encodes, calls `set_labels` in its constructor, and defines `show`.
    """

    single_row = True
    shown_options: ClassVar[tuple[str, ...]] = ("labels", "problem_type", "activation")

    def set_labels(
        self,
        labels: Sequence[str] | Mapping[int, str],
        problem_type: str | None = None,
        threshold: float = 0.5,
        activation: str | None = None,
    ) -> None:
        """Check and keep the options that every classifier takes."""
        self.labels = Labels(labels)
        self.problem_type = problem_type or (_REGRESSION if len(self.labels) == 1 else _SINGLE)
        if self.problem_type not in _PROBLEM_TYPES:
            raise InputError(
                f"problem_type {problem_type!r} is none of {', '.join(_PROBLEM_TYPES)}"
            )
        if self.problem_type == _SINGLE and len(self.labels) < 2:
            raise InputError(f"{_SINGLE} needs two labels or more; for one logit use {_MULTI}")
        if activation not in (None, *_ACTIVATIONS):
            raise InputError(f"activation {activation!r} is none of {', '.join(_ACTIVATIONS)}")
        self.threshold, self.activation = threshold, activation
        self._may_be_binary = problem_type is None
        self._seen: set[bool] = set()  # whether a nameless output has held logits, or not

    def show(self, example: Mapping[str, Any]) -> str:
        """The example as text, for the list of worst errors."""
        raise NotImplementedError

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        fitted.labels = self.labels.for_model(fitted.served_model)
        if fitted.served_model is not self.served_model:
            fitted._seen = set()
        return fitted

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        name = output_name(available, *_OUTPUTS)
        return [name] if name else available

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Classification]:
        scores, names = self._scores(outputs), self.labels.names
        best = list(map(names.__getitem__, scores.argmax(1).tolist()))
        applying: Iterable[tuple[str, ...]] = zip(best)
        if self.problem_type == _MULTI:
            above = (scores > self.threshold).tolist()
            applying = (tuple(compress(names, flags)) for flags in above)
        highest, listed = scores.max(1).tolist(), map(tuple, scores.tolist())
        return list(map(Classification, best, highest, applying, listed, repeat(names)))

    def _scores(self, outputs: Mapping[str, Any]) -> Array:
        """The score of each label for each row."""
        output = find_output(outputs, *_OUTPUTS, or_only=True)
        if output.ndim > 2:
            raise InputError(
                f"{self.task} needs one logit for each label, but the model gives shape "
                f"{list(output.shape[1:])} for each example: is the model for another task?"
            )
        # In numpy, as torch would wake its threads, which then spin on the tokenizer's cores.
        values: Array = require_numbers(output).numpy().reshape(len(output), -1)
        self.labels.check_count(values.shape[1])
        usual = {_SINGLE: "softmax", _MULTI: "sigmoid", _REGRESSION: "none"}[self.problem_type]
        activation = self.activation or usual
        if activation == "none" or output_name(outputs, "logits"):
            return activate(values, activation)
        ready = output_name(outputs, *_PROBABILITIES)
        if ready or not (self.activation or self._are_logits(values)):
            return values
        return activate(values, activation)

    def _are_logits(self, values: Array) -> bool:
        """Whether an output whose name does not tell holds logits, and not probabilities."""
        is_bounded = bool(values.min() >= 0 and values.max() <= 1)
        adds_up = values.shape[1] > 1 and bool(np.abs(values.sum(1) - 1).max() < 0.01)
        if not (is_bounded and (adds_up or self.problem_type == _MULTI)):
            self._seen.add(True)
        elif not self._seen and (adds_up or values.size >= _TELLING_NUMBERS):
            self._seen.add(False)
        if len(self._seen) != 1:
            raise InputError(
                "the model's output may hold logits or probabilities. Say which with the option "
                "activation: none for probabilities, else softmax or sigmoid"
            )
        return True in self._seen

    def target(self, example: Mapping[str, Any]) -> Any:
        # transformers' Trainer calls it `labels`.
        label = require(
            example, "labels" if "labels" in example and "label" not in example else "label"
        )
        if self.problem_type == _MULTI:
            if len(self.labels) > 1 and (doubt := doubt_about(example, "label")):
                raise InputError(doubt)
            return self._flags(label)
        if self.problem_type == _REGRESSION and len(self.labels) > 1:
            label = label.tolist() if hasattr(label, "tolist") else label
            if not isinstance(label, list | tuple) or len(label) != len(self.labels):
                raise InputError(f"the label must be {len(self.labels)} numbers, not {label!r:.80}")
            return [require_score(number) for number in label]
        if type(label) is list:  # as annotation tools write it
            if len(label) != 1:
                raise InputError(
                    f"it has {len(label)} labels, and the model gives one. For a model that "
                    f"gives several, set the option problem_type={_MULTI}"
                )
            (label,) = label
        return self.find_label(label) if self.problem_type == _SINGLE else require_score(label)

    def find_label(self, label: Any) -> int:
        """The model's id for a label of the data."""
        return self.labels.find(label)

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
        ids = {self.find_label(item) for item in items}
        return [int(label_id in ids) for label_id in range(len(self.labels))]

    def default_metrics(self) -> dict[str, Metric]:
        if self.problem_type == _MULTI:
            return {"classification": MultiLabelScores(self.threshold, self.labels.names)}
        if self.problem_type == _REGRESSION:
            return {"numbers": NumberScores(self._numbers, outputs=self.labels.names)}
        return {"classification": ClassificationScores(self.labels.names)}

    @property
    def _numbers(self) -> Any:
        """What a lone output means, which decides its scores where the labels are 0 and 1."""
        outputs = self.served_model.outputs if self.served_model else ()
        if self.activation == "sigmoid" or output_name(outputs, *_PROBABILITIES):
            return "probabilities"
        if not self._may_be_binary:
            return "values"
        return "logits" if output_name(outputs, "logits") else "unknown"

    def metric_inputs(
        self, results: Sequence[Classification], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        scores = torch.from_numpy(np.array([result.scores for result in results], np.float32))
        expected = torch.tensor(targets)
        is_regression = self.problem_type == _REGRESSION
        return (scores.reshape(expected.shape) if is_regression else scores), expected

    def judge(self, example: Any, result: Classification, target: Any) -> Verdict | None:
        text, names = self.show(example), self.labels.names
        if self.problem_type == _SINGLE:
            # The surer the model is of a wrong label, the worse.
            error = 0.0 if names[target] == result.label else 1 - result.scores[target]
            pair = names[target], result.label
            return Verdict(text, *pair, error, [pair])
        wanted = target if isinstance(target, list) else [target]
        distance = math.dist(result.scores, wanted)
        if self.problem_type == _REGRESSION:
            shown = [", ".join(f"{x:.4g}" for x in numbers) for numbers in (wanted, result.scores)]
            return Verdict(text, shown[0], shown[1], distance)
        expected = tuple(compress(names, wanted))
        error = distance if expected != result.labels else 0.0
        return Verdict(text, ", ".join(expected), ", ".join(result.labels), error)

    def same_prediction(self, first: Classification, second: Classification) -> bool:
        if self.problem_type == _REGRESSION:
            return bool(np.allclose(first.scores, second.scores, rtol=1e-3, atol=1e-3))
        return set(first.labels) == set(second.labels)

    def distance(self, first: Classification, second: Classification) -> float | None:
        # By name, as two models may number their labels differently.
        ours, theirs = (getattr(one, "_names", ()) or self.labels.names for one in (first, second))
        if ours == theirs or self.problem_type == _REGRESSION:
            return max(abs(a - b) for a, b in zip(first.scores, second.scores, strict=False))
        other = dict(zip(theirs, second.scores, strict=True))
        pairs = zip(ours, first.scores, strict=True)
        return max(abs(score - other.get(name, 0.0)) for name, score in pairs)

    def prediction_fields(self, example: Any, result: Classification) -> dict[str, Any]:
        names = self.labels.names
        if self.problem_type == _SINGLE:
            scores = by_name(names, result.scores, _LISTED_SCORES)
            return {"label": result.label, "score": result.score, "scores": scores}
        if self.problem_type == _MULTI:
            return {"labels": result.labels, "scores": by_name(names, result.scores)}
        return {"scores": by_name(names, result.scores)} if names[1:] else {"score": result.score}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Classification:
        names = self.labels.names
        if self.problem_type == _REGRESSION and len(names) == 1:
            score = require_score(require(fields, "score"))
            return Classification(names[0], score, names, (score,), names)
        scores, ids = self._read_scores(fields), np.arange(len(names))
        chosen = [best := int(scores.argmax())]
        # Scores are rounded in a line, and must still give its labels.
        if self.problem_type == _SINGLE:
            chosen = [best := self._named(require(fields, "label"))]
            scores[best] = require_score(require(fields, "score"))
            below = np.nextafter(scores[best], np.float32(-np.inf))
            scores = np.where(ids == best, scores, np.minimum(scores, below))
        elif self.problem_type == _MULTI:
            chosen = sorted(map(self._named, as_list(require(fields, "labels"), "labels")))
            least = np.float32(self.threshold)
            above = np.maximum(scores, np.nextafter(least, np.float32(np.inf)))
            scores = np.where(np.isin(ids, chosen), above, np.minimum(scores, least))
        applying = tuple(names[label_id] for label_id in chosen)
        return Classification(
            names[best], float(scores[best]), applying, tuple(scores.tolist()), names
        )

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


def activate(logits: Array, activation: str) -> Array:
    """The scores of rows of logits under `softmax`, `sigmoid` or `none`."""
    if activation == "none":
        return logits
    with np.errstate(invalid="ignore", over="ignore"):
        if activation == "sigmoid":
            return np.asarray(1 / (1 + np.exp(-logits)))
        raised = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(raised / raised.sum(-1, keepdims=True))

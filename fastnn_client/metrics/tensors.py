"""The default score for plain tensors, where no task says what they mean."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import BuiltInMetric, ClassScores, Score
from fastnn_client.metrics.classification import ClassificationScores
from fastnn_client.metrics.intervals import Estimate
from fastnn_client.metrics.spearman import Spearman


def is_classification(output: Any, targets: Any) -> bool:
    """Whether these are scores with two or more classes on the last axis, and class ids."""
    return (
        isinstance(output, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and output.is_floating_point()
        and not targets.is_floating_point()
        and output.shape[:-1] == targets.shape
        and output.shape[-1:] > (1,)
    )


class TensorScores(BuiltInMetric):
    """`accuracy` and `f1` for class scores with ids; `spearman` for one float against another."""

    scores: ClassVar[Mapping[str, Score]] = {**ClassificationScores.scores, **Spearman.scores}

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        super().__init__()
        self._labels = labels

    def reset(self) -> None:
        self._chosen: ClassificationScores | Spearman | None = None

    def update(self, output: Any, targets: Any) -> None:
        if self._chosen is None:
            self._chosen = self._choose(output, targets)
        self._chosen.update(output, targets)

    def compute(self) -> dict[str, float]:
        return self._chosen.compute() if self._chosen else {}

    def estimates(self) -> dict[str, Estimate]:
        return self._chosen.estimates() if self._chosen else {}

    def per_class(self) -> list[ClassScores]:
        return self._chosen.per_class() if self._chosen else []

    def _choose(self, output: Any, targets: Any) -> ClassificationScores | Spearman:
        if is_classification(output, targets):
            return ClassificationScores(self._labels)
        both = (output, targets)
        if all(
            isinstance(t, torch.Tensor) and t.is_floating_point() and t.numel() == len(t)
            for t in both
        ):
            return Spearman()
        shown = [
            f"{t.dtype} {list(t.shape)}" if isinstance(t, torch.Tensor) else type(t).__name__
            for t in both
        ]
        raise InputError(
            f"there is no default metric for an output of {shown[0]} and targets of {shown[1]}: "
            "pass metrics={name: metric}"
        )

"""The default score for plain tensors, where no task says what they mean."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import BuiltInMetric, ClassScores, Score
from fastnn_client.metrics.classification import ClassificationScores
from fastnn_client.metrics.intervals import Estimate
from fastnn_client.metrics.regression import Numbers, NumberScores

_MOST_OUTPUTS = 100  # of a regression, all of which are kept


def _are_tensors(*values: Any) -> bool:
    import torch  # reports import this package, and need no torch

    return all(isinstance(value, torch.Tensor) for value in values)


def is_classification(output: Any, targets: Any) -> bool:
    """Whether these are scores with two or more classes on the last axis, and class ids."""
    return (
        _are_tensors(output, targets)
        and output.is_floating_point()
        and not targets.is_floating_point()
        and output.shape[:-1] == targets.shape
        and output.shape[-1:] > (1,)
    )


def _are_numbers(output: Any, targets: Any, numbers: Numbers) -> bool:
    """Whether each example has one number and its label, or a few of a regression."""
    if not (_are_tensors(output, targets) and output.is_floating_point()):
        return False
    if output.numel() == len(output) == targets.numel():
        return True
    fits = output.shape == targets.shape and output.ndim == 2 and output.shape[1] <= _MOST_OUTPUTS
    # Rows of 0 and 1 may be one class, several labels or a label for each token.
    are_values = targets.is_floating_point() and ((targets != 0) & (targets != 1)).any()
    return bool(fits and (numbers == "values" or are_values))


class TensorScores(BuiltInMetric):
    """`ClassificationScores` for class scores with ids, and `NumberScores` for plain numbers.

    Args:
        labels: The names of the classes, or of a regression's outputs.
        numbers: As for `NumberScores`.
    """

    scores: ClassVar[Mapping[str, Score]] = NumberScores.scores

    def __init__(self, labels: Sequence[str] | None = None, numbers: Numbers = "unknown") -> None:
        super().__init__()
        self._labels, self._numbers = labels, numbers

    def reset(self) -> None:
        self._chosen: ClassificationScores | NumberScores | None = None

    def update(
        self, output: Any, targets: Any, tokens_by_example: Sequence[int] | None = None
    ) -> None:
        """Take an output and its targets. `tokens_by_example` is as for `ClassificationScores`."""
        self._chosen = self._chosen or self._choose(output, targets)
        if isinstance(self._chosen, ClassificationScores):
            self._chosen.update(output, targets, tokens_by_example)
        else:
            self._chosen.update(output, targets)

    def compute(self) -> dict[str, float]:
        return self._chosen.compute() if self._chosen else {}

    def estimates(self) -> dict[str, Estimate]:
        return self._chosen.estimates() if self._chosen else {}

    def per_class(self) -> list[ClassScores]:
        return self._chosen.per_class() if self._chosen else []

    def notes(self) -> list[str]:
        return self._chosen.notes() if self._chosen else []

    def _choose(self, output: Any, targets: Any) -> ClassificationScores | NumberScores:
        if is_classification(output, targets):
            return ClassificationScores(self._labels)
        if _are_numbers(output, targets, self._numbers):
            return NumberScores(self._numbers, self._labels)
        shown = [
            f"{t.dtype} {list(t.shape)}" if _are_tensors(t) else type(t).__name__
            for t in (output, targets)
        ]
        raise InputError(
            f"there is no default metric for an output of {shown[0]} and targets of {shown[1]}: "
            "pass metrics={name: metric}"
        )

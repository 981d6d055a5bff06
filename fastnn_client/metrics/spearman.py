"""Spearman's rank correlation."""

from array import array
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import BuiltInMetric, Score
from fastnn_client.metrics.intervals import Estimate, Floats

_FEWEST_FOR_AN_INTERVAL = 10


class _Ranks:
    """Ranks with mean 0 and variance 1. Equal values share their mean rank."""

    def __init__(self, name: str, values: "array[float]") -> None:
        if np.isnan(values).any():
            raise InputError(f"Spearman's correlation is undefined: a {name} is NaN")
        _, self._places, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) < 2:
            raise InputError(f"Spearman's correlation is undefined: every {name} is the same")
        ranks = (counts.cumsum() - counts / 2)[self._places]
        self._spread = ranks.std()
        self.standard: Floats = (ranks - ranks.mean()) / self._spread

    def pull(self, slopes: Floats) -> Floats:
        """What each example adds to `slopes @ standard` by raising the ranks of those above it."""
        tied = np.bincount(self._places, slopes)
        pulls: Floats = (tied.sum() - tied.cumsum() + tied / 2)[self._places] / self._spread
        return pulls


class Spearman(BuiltInMetric):
    """`spearman`, from -100 to 100. It keeps two numbers for each example."""

    scores: ClassVar[Mapping[str, Score]] = {"spearman": Score("correlation")}

    def reset(self) -> None:
        self._predictions, self._targets = array("d"), array("d")

    def update(self, predictions: torch.Tensor, targets: torch.Tensor) -> None:
        """Take one predicted and one expected number for each example."""
        if predictions.numel() != targets.numel():
            raise InputError(
                f"predictions of shape {list(predictions.shape)} do not fit targets of "
                f"{list(targets.shape)}"
            )
        self._predictions.extend(predictions.flatten().tolist())
        self._targets.extend(targets.flatten().tolist())

    def compute(self) -> dict[str, float]:
        return {"spearman": 100 * self._correlate()[0]}

    def estimates(self) -> dict[str, Estimate]:
        """From each example's influence, since ranking anew without each would take n² steps."""
        examples = len(self._targets)
        if examples < _FEWEST_FOR_AN_INTERVAL:
            return {}
        value, first, second = self._correlate()
        x, y = first.standard, second.standard
        influence = x * y - value * (x**2 + y**2) / 2
        influence += first.pull(y - value * x) + second.pull(x - value * y)
        shifts = 100 * (influence.mean() - influence) / (examples - 2)
        return {"spearman": Estimate(100 * value, "correlation", examples, examples, shifts)}

    def _correlate(self) -> tuple[float, _Ranks, _Ranks]:
        first, second = _Ranks("label", self._targets), _Ranks("prediction", self._predictions)
        return float(np.corrcoef(first.standard, second.standard)[0, 1]), first, second

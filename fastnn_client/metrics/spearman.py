"""Spearman's rank correlation."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import BuiltInMetric, Score
from fastnn_client.metrics.intervals import Estimate, Floats

if TYPE_CHECKING:
    import torch

FEWEST_PAIRS = 10  # for a correlation to have an interval


class _Ranks:
    """Ranks with mean 0 and variance 1. Equal values share their mean rank."""

    def __init__(self, name: str, values: Floats) -> None:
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


def rank_correlation(predicted: Floats, expected: Floats) -> Estimate:
    """Its shifts come from each example's influence: ranking anew without each takes n² steps."""
    first, second = _Ranks("label", expected), _Ranks("prediction", predicted)
    x, y, examples = first.standard, second.standard, len(expected)
    value = round(float(np.corrcoef(x, y)[0, 1]), 14) + 0.0  # or no correlation is -1e-17
    influence = x * y - value * (x**2 + y**2) / 2
    influence += first.pull(y - value * x) + second.pull(x - value * y)
    freedom = examples - 2 if examples >= FEWEST_PAIRS else np.nan
    shifts = 100 * (influence.mean() - influence) / freedom
    return Estimate.by_example(100 * value, "correlation", shifts)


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
        return {name: estimate.value for name, estimate in self.estimates().items()}

    def estimates(self) -> dict[str, Estimate]:
        return {"spearman": rank_correlation(np.array(self._predictions), np.array(self._targets))}

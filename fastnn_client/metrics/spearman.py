"""Spearman's rank correlation."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray

from fastnn_client._values.errors import InputError


def _ranks(values: "array[float]") -> NDArray[np.float64]:
    """Ranks, with equal values sharing their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = (counts.cumsum() - (counts - 1) / 2)[inverse]
    return ranks


class Spearman:
    """`spearman`, from -100 to 100. It keeps two numbers for each example."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every update."""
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
        """The score so far."""
        for name, values in ("label", self._targets), ("prediction", self._predictions):
            if np.isnan(values).any():
                raise InputError(f"Spearman's correlation is undefined: a {name} is NaN")
            if len(np.unique(values)) < 2:
                raise InputError(f"Spearman's correlation is undefined: every {name} is the same")
        correlation = np.corrcoef(_ranks(self._predictions), _ranks(self._targets))[0, 1]
        return {"spearman": 100 * float(correlation)}

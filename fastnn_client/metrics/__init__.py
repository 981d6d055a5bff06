"""Accumulators behind the default score of each task."""

from typing import Any, Protocol

__all__ = ["Metric"]


class Metric(Protocol):
    """Anything with torchmetrics' `update` and `compute`."""

    def update(self, predictions: Any, targets: Any, /) -> None:
        """Take in some predictions and their targets."""

    def compute(self) -> Any:
        """The score so far, or a mapping of several by name."""

"""The metrics of one evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fastnn_client._values.errors import InputError
from fastnn_client.metrics import Metric


class MetricSet:
    """Updates several metrics, and gives their scores as plain numbers by name."""

    def __init__(
        self, chosen: Mapping[str, Metric] | Metric | None, defaults: Mapping[str, Metric]
    ) -> None:
        # Only names that the caller chose are put in front of a metric's own.
        self._prefixed = isinstance(chosen, Mapping)
        if chosen is None or isinstance(chosen, Mapping):
            self._metrics = dict(defaults if chosen is None else chosen)
        else:
            self._metrics = {type(chosen).__name__: chosen}
        if not self._metrics:
            raise InputError("there is no metric to compute: pass metrics={name: metric}")
        for name, metric in self._metrics.items():
            usable = hasattr(metric, "update") and hasattr(metric, "compute")
            if not usable or isinstance(metric, type):
                raise InputError(
                    f"metric {name!r} must be an object with update and compute, not {metric!r:.80}"
                )
            if hasattr(metric, "reset"):
                metric.reset()  # or an earlier run would count in this one's score

    def update(self, predictions: Any, targets: Any) -> None:
        for metric in {id(metric): metric for metric in self._metrics.values()}.values():
            device = getattr(metric, "device", None)
            with _alone(metric):
                metric.update(_moved(predictions, device), _moved(targets, device))

    def compute(self) -> dict[str, Any]:
        scores = {}
        for name, metric in self._metrics.items():
            with _alone(metric):
                value = _plain(metric.compute())
            if isinstance(value, dict):
                prefix = f"{name}_" if self._prefixed else ""
                for key, score in value.items():
                    scores[key if key == name else f"{prefix}{key}"] = score
            else:
                scores[name] = value
        return scores


@contextmanager
def _alone(metric: Metric) -> Iterator[None]:
    """Keep torchmetrics from synchronising: the other ranks may be elsewhere, or have the same."""
    parts = metric.modules() if isinstance(metric, torch.nn.Module) else [metric]
    setting = "distributed_available_fn"
    before = [(part, getattr(part, setting)) for part in parts if hasattr(part, setting)]
    for part, _ in before:
        setattr(part, setting, bool)  # bool() is False, and unlike a lambda it pickles
    try:
        yield
    finally:
        for part, original in before:
            setattr(part, setting, original)


def _moved(value: Any, device: Any) -> Any:
    movable = isinstance(value, torch.Tensor) and isinstance(device, torch.device)
    return value.to(device) if movable else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value

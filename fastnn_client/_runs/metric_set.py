"""The metrics of one evaluation."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._reports.report import Against
from fastnn_client.metrics import ClassificationScores, Metric, TensorScores
from fastnn_client.metrics.base import BuiltInMetric, ClassScores
from fastnn_client.metrics.intervals import (
    TAIL,
    Estimate,
    Interval,
    interval,
    paired_interval,
    paired_spread,
)

_FALSE_ALARMS = 0.05  # the most that equally good models may be called worse, over all scores

_Key = tuple[str, str]  # a metric's name, and its own name for one of its scores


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
        self._scores: dict[_Key, Any] | None = None
        self._estimates: dict[str, Estimate] | None = None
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

    @property
    def names(self) -> tuple[str, ...] | None:
        """The scores that a run can give, or `None` if a user's metric leaves that unknown."""
        if len(self._built_in()) < len(self._metrics):
            return None
        return tuple(self._reported_names(self._declared()).values())

    @property
    def lower_is_better(self) -> frozenset[str]:
        """The names of the built-in scores that should be low."""
        built_in = self._built_in()
        names = self._reported_names(self._computed() if self._scores else self._declared())
        return frozenset(
            reported
            for (name, key), reported in names.items()
            if name in built_in and built_in[name].scores[key].lower_is_better
        )

    def update(
        self, predictions: Any, targets: Any, tokens_by_example: Sequence[int] | None = None
    ) -> None:
        """`tokens_by_example` goes only to the metrics that take it, for their intervals."""
        self._scores = self._estimates = None
        for metric in {id(metric): metric for metric in self._metrics.values()}.values():
            device = getattr(metric, "device", None)
            inputs = _moved(predictions, device), _moved(targets, device)
            if tokens_by_example and isinstance(metric, ClassificationScores | TensorScores):
                metric.update(*inputs, tokens_by_example)
                continue
            with _alone(metric):
                metric.update(*inputs)

    def compute(self) -> dict[str, Any]:
        scores = self._computed()
        return {reported: scores[key] for key, reported in self._reported_names(scores).items()}

    def intervals(self) -> dict[str, Interval]:
        """The 95% interval of each score that has one."""
        found = {name: interval(estimate) for name, estimate in self._estimated().items()}
        return {name: ends for name, ends in found.items() if ends}

    def per_class(self) -> tuple[ClassScores, ...]:
        """Each class's scores, from the first metric that has any."""
        found = (metric.per_class() for metric in self._built_in().values())
        return tuple(next(filter(None, found), ()))

    def notes(self, other: "MetricSet | None" = None) -> tuple[str, ...]:
        """What the built-in metrics say about how they scored, also in a comparison to `other`."""
        said = [note for metric in self._built_in().values() for note in metric.notes()]
        if other:
            said += [f"For the other model: {note}" for note in other.notes() if note not in said]
            said += [
                f"{name} gets no verdict, as the two models split the texts into other tokens."
                for name, (ours, theirs) in self._pairs(other).items()
                if ours.unit != theirs.unit
            ]
        return tuple(dict.fromkeys(said))

    def against(self, other: "MetricSet") -> Against:
        """How these scores differ from `other`'s, which saw the same examples in the same order."""
        ours, theirs, pairs = self.compute(), other.compute(), self._pairs(other)
        intervals = {n: ends for n, pair in pairs.items() if (ends := paired_interval(*pair))}
        # Each score is one more chance of a false alarm, so the scores share the allowance.
        tail = min(TAIL, _FALSE_ALARMS / max(len(intervals), 1))
        lower = self.lower_is_better
        strict = {n: ends for n in intervals if (ends := paired_interval(*pairs[n], tail))}
        rose = {name for name, (low, _) in strict.items() if low > 0}
        fell = {name for name, (_, high) in strict.items() if high < 0}
        return Against(
            metrics=theirs,
            differences={
                name: value - theirs[name]
                for name, value in ours.items()
                if isinstance(value, int | float) and isinstance(theirs.get(name), int | float)
            },
            intervals=intervals,
            spreads={n: spread for n, pair in pairs.items() if (spread := paired_spread(*pair))},
            lower_is_better=tuple(name for name in ours if name in lower),
            better=tuple(name for name in strict if name in (fell if name in lower else rose)),
            worse=tuple(name for name in strict if name in (rose if name in lower else fell)),
        )

    def _pairs(self, other: "MetricSet") -> dict[str, tuple[Estimate, Estimate]]:
        ours, theirs = self._estimated(), other._estimated()
        return {name: (own, theirs[name]) for name, own in ours.items() if name in theirs}

    def _built_in(self) -> dict[str, BuiltInMetric]:
        return {name: m for name, m in self._metrics.items() if isinstance(m, BuiltInMetric)}

    def _declared(self) -> list[_Key]:
        return [(name, key) for name, metric in self._built_in().items() for key in metric.scores]

    def _computed(self) -> dict[_Key, Any]:
        if self._scores is None:
            scores: dict[_Key, Any] = {}
            for name, metric in self._metrics.items():
                with _alone(metric):
                    value = _plain(metric.compute())
                named = value if isinstance(value, dict) else {name: value}
                scores |= {(name, key): score for key, score in named.items()}
            self._scores = scores
        return self._scores

    def _estimated(self) -> dict[str, Estimate]:
        if self._estimates is None:
            names = self._reported_names(self._computed())
            self._estimates = {
                names[name, key]: estimate
                for name, metric in self._built_in().items()
                for key, estimate in metric.estimates().items()
            }
        return self._estimates

    def _reported_names(self, keys: Collection[_Key]) -> dict[_Key, str]:
        """A name of its own for each score. Where two metrics give one, theirs go in front."""
        uses = Counter(key for _, key in keys)
        names: dict[_Key, str] = {}
        for name, key in keys:
            prefixed = key != name and (self._prefixed or uses[key] > 1)
            reported = f"{name}_{key}" if prefixed else key
            while reported in names.values():
                reported = f"{name}_{reported}"
            names[name, key] = reported
        return names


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

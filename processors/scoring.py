"""The optional hooks by which `evaluate` scores a processor's results."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from fastnn_client.processors.examples import MissingKey

if TYPE_CHECKING:
    from typing_extensions import Self

    from fastnn_client.metrics import Metric

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Verdict:
    """How one result compares with its target, for the report.

    Attributes:
        input: The example, as text.
        expected: The target, as text.
        predicted: The result, as text.
        error: 0 where the result is right. The report lists the largest.
        confusion: Pairs of expected and predicted label names, to count in the confusion matrix.
    """

    input: str
    expected: str
    predicted: str
    error: float
    confusion: Sequence[tuple[str, str]] = ()


class RunFigures(Protocol):
    """Figures about a run that are no scores, such as token counts."""

    def update(self, results: Sequence[Any], /) -> None: ...

    def compute(self, seconds: float, /) -> dict[str, float]: ...


class ScoringHooks(Generic[ResultT]):
    """What `evaluate` asks a processor. Every `Processor` has these, with usual defaults.

    Attributes:
        options_given: The options as the user gave them, for the model to compare against.
        notes: Sentences for the report, on how this processor departs from the usual.
    """

    notes: tuple[str, ...] = ()
    options_given: Mapping[str, Any] = {}

    def target(self, example: Any) -> Any:
        """The right answer to an example. A missing or unknown label raises `InputError`."""
        if not isinstance(example, Mapping) or example.get("label") is None:
            raise MissingKey("it has no 'label' to score against")
        return example["label"]

    def default_metrics(self) -> dict[str, Metric]:
        """New accumulators for the task's usual scores."""
        return {}

    def metric_inputs(self, results: Sequence[ResultT], targets: Sequence[Any]) -> tuple[Any, Any]:
        """The two arguments of each metric's `update`, for some results and their targets."""
        return list(results), list(targets)

    def judge(self, example: Any, result: ResultT, target: Any) -> Verdict | None:
        """Compare a result with its target, for the worst errors and the confusion matrix."""
        return None

    def same_prediction(self, first: ResultT, second: ResultT) -> bool:
        """Whether two results say the same, their scores aside. `compare` counts these."""
        return bool(first == second)

    def distance(self, first: ResultT, second: ResultT) -> float | None:
        """The largest difference between two results' numbers, where they have any."""
        return None

    def run_figures(self) -> RunFigures | None:
        """A new accumulator of the report's figures that are no scores, if the task has any."""
        return None

    @classmethod
    def options_for(cls, examples: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """The options that labelled data calls for, unless the user gives others."""
        return {}

    def for_scoring(self, examples: Iterable[Mapping[str, Any]]) -> Self:
        """A copy for scoring these examples. It is called where they can be read ahead."""
        fitted = copy.copy(self)
        for name, value in self.options_for(examples).items():
            if name not in self.options_given:
                setattr(fitted, name, value)
        return fitted

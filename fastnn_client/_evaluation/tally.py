"""What an evaluation keeps of its examples, in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastnn_client._reports.report import ConfusionMatrix, Mistake
from fastnn_client.processors._shared.base import Verdict

_WORST_ERRORS = 20
_MOST_LABELS = 64  # a larger confusion matrix cannot be read
_LONGEST_TEXT = 500


@dataclass(frozen=True)
class Outcome:
    """An example or a batch, ready to be scored. Ranks send these to each other."""

    prediction: Any
    target: Any
    verdicts: Sequence[tuple[str, Verdict]] = ()  # each after its example's name
    examples: int = 1
    truncated: int = 0


class Tally:
    """Counts examples, confusions and the worst errors."""

    def __init__(self) -> None:
        self.examples = self.truncated = 0
        self._confusions: Counter[tuple[str, str]] = Counter()
        self._labels: set[str] = set()
        self._worst: list[tuple[float, int, str, Verdict]] = []
        self._errors = 0

    def add(self, outcome: Outcome) -> None:
        self.examples += outcome.examples
        self.truncated += outcome.truncated
        for source, verdict in outcome.verdicts:
            if len(self._labels) <= _MOST_LABELS:
                self._confusions.update(verdict.confusion)
                self._labels.update(*verdict.confusion)
            if verdict.error > 0:
                self._errors += 1
                push = heapq.heappush if len(self._worst) < _WORST_ERRORS else heapq.heappushpop
                push(self._worst, (verdict.error, -self._errors, source, verdict))

    def confusion(self) -> ConfusionMatrix | None:
        if not 0 < len(self._labels) <= _MOST_LABELS:
            return None
        labels = sorted(self._labels, key=lambda name: (len(name) * name.isdigit(), name))
        counts = [tuple(self._confusions[row, column] for column in labels) for row in labels]
        return ConfusionMatrix(labels=tuple(labels), counts=tuple(counts))

    def worst_errors(self) -> tuple[Mistake, ...]:
        return tuple(
            Mistake(
                source=source,
                input=_shortened(verdict.input),
                expected=_shortened(verdict.expected),
                predicted=_shortened(verdict.predicted),
                severity=float(error),
            )
            for error, _, source, verdict in sorted(self._worst, reverse=True)
        )


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."

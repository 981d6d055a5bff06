"""What an evaluation keeps of its examples, in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from fastnn_client._reports.report import ConfusionMatrix, Mistake
from fastnn_client._runs.outcomes import Outcome
from fastnn_client.processors.scoring import Verdict

_WORST_ERRORS = 20
_MOST_LABELS = 64  # a larger confusion matrix cannot be read
_MOST_PAIRS = 50_000
_LONGEST_TEXT = 500


class Tally:
    """Counts examples, confusions and the worst errors."""

    def __init__(self) -> None:
        self.examples = self.truncated = 0
        self._confusions: Counter[tuple[str, str]] = Counter()
        self._worst: list[tuple[float, int, str, Verdict]] = []
        self._errors = 0

    def add(self, outcomes: Sequence[Outcome]) -> None:
        self.examples += sum(outcome.examples for outcome in outcomes)
        self.truncated += sum(outcome.truncated for outcome in outcomes)
        verdicts = [named for outcome in outcomes for named in outcome.verdicts]
        if len(self._confusions) <= _MOST_PAIRS:
            self._confusions.update(chain.from_iterable(own.confusion for _, own in verdicts))
        for source, verdict in verdicts:
            if verdict.error > 0:
                self._errors += 1
                push = heapq.heappush if len(self._worst) < _WORST_ERRORS else heapq.heappushpop
                push(self._worst, (verdict.error, -self._errors, source, verdict))

    def confusion(self) -> ConfusionMatrix | None:
        if not 0 < len(names := set(chain.from_iterable(self._confusions))) <= _MOST_LABELS:
            return None
        labels = sorted(names, key=lambda name: (len(name) * name.isdigit(), name))
        counts = [tuple(self._confusions[row, column] for column in labels) for row in labels]
        return ConfusionMatrix(labels=tuple(labels), counts=tuple(counts))

    def better_pairing(self) -> dict[str, str]:
        """The model's label for some of the data's, if that would be right far more often."""
        pairs, taken = dict[str, str](), set[str]()
        for (expected, predicted), _ in self._confusions.most_common():
            if expected not in pairs and predicted not in taken:
                pairs[expected] = predicted
                taken.add(predicted)
        moved = {old: new for old, new in pairs.items() if old != new}
        total = sum(count for (old, _), count in self._confusions.items() if old in moved)
        gain = sum(
            self._confusions[pair] - self._confusions[pair[0], pair[0]] for pair in moved.items()
        )
        # Each label can gain one example by chance, and more among many.
        return moved if gain > max(total / 4, len(moved) + 2 * total**0.5) else {}

    def worst_errors(self) -> tuple[Mistake, ...]:
        return tuple(
            Mistake(
                source=source,
                input=shortened(verdict.input),
                expected=shortened(verdict.expected),
                predicted=shortened(verdict.predicted),
                severity=float(error),
            )
            for error, _, source, verdict in sorted(self._worst, reverse=True)
        )


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."

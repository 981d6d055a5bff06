"""SQuAD's exact match and F1, for versions 1.1 and 2.0."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import ClassVar

from fastnn_client.metrics.base import Score, SummedMetric
from fastnn_client.metrics.intervals import Floats

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_UNIT = 2**28


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _accepted(answers: Sequence[str]) -> list[list[str]]:
    """The words of each answer that has any. Without one, only no words are right."""
    return [words for words in map(_words, answers) if words] or [[]]


def answer_matches(prediction: str, answers: Sequence[str]) -> bool:
    """Whether it is one of the answers, apart from case, punctuation and articles."""
    return _words(prediction) in _accepted(answers)


def answer_f1(prediction: str, answers: Sequence[str]) -> Fraction:
    """The best overlap in words with one of the answers, from 0 to 1."""
    predicted = Counter(_words(prediction))
    return max(
        Fraction(2 * (predicted & Counter(words)).total(), predicted.total() + len(words))
        if predicted or words
        else Fraction(1)
        for words in _accepted(answers)
    )


class SquadScores(SummedMetric):
    """`exact_match` and `f1`, as SQuAD's own scorer gives them."""

    scores: ClassVar[Mapping[str, Score]] = {"exact_match": Score(), "f1": Score()}

    def statistics(
        self, predictions: Sequence[str], targets: Sequence[Sequence[str]]
    ) -> list[tuple[int, int, int, int]]:
        """Take answers, and for each the accepted ones: none if the question has no answer."""
        rows = []
        for prediction, answers in zip(predictions, targets, strict=True):
            # Two whole numbers add up exactly, so the order of the questions does not matter.
            high, low = divmod(int(float(answer_f1(prediction, answers)) * _UNIT**2), _UNIT)
            rows.append((1, int(answer_matches(prediction, answers)), high, low))
        return rows

    def scores_from(self, totals: Floats) -> dict[str, float]:
        questions, matches, high, low = map(int, totals.tolist())
        return {
            "exact_match": 100 * matches / questions,
            "f1": 100 * (high * _UNIT + low) / (questions * _UNIT**2),
        }

"""SQuAD's exact match and F1, for versions 1.1 and 2.0."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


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


class SquadScores:
    """`exact_match` and `f1`, as SQuAD's own scorer gives them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every update."""
        self._questions = self._matches = 0
        self._f1 = Fraction()  # exact, so the order of the questions does not matter

    def update(self, predictions: Sequence[str], targets: Sequence[Sequence[str]]) -> None:
        """Take answers, and for each the accepted ones: none if the question has no answer."""
        for prediction, answers in zip(predictions, targets, strict=True):
            self._questions += 1
            self._matches += answer_matches(prediction, answers)
            self._f1 += answer_f1(prediction, answers)

    def compute(self) -> dict[str, float]:
        """The scores so far."""
        return {
            "exact_match": 100 * self._matches / self._questions,
            "f1": float(100 * self._f1 / self._questions),
        }

"""SQuAD's exact match and F1, for versions 1.1 and 2.0."""

import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import ClassVar

import regex

from fastnn_client.metrics.base import Score
from fastnn_client.metrics.intervals import Floats
from fastnn_client.metrics.writing_systems import Script, ScriptMetric, script_of, split_mixed

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNICODE_PUNCTUATION = regex.compile(r"\p{P}")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_UNIT = 2**28

_Splitter = Callable[[str], list[str]]


def _squad_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _mlqa_words(text: str) -> list[str]:
    return split_mixed(_UNICODE_PUNCTUATION.sub("", text.lower().translate(_NO_PUNCTUATION)))


def _splitter(answers: Sequence[str]) -> _Splitter:
    is_latin = not answers or any(script_of(one) in (Script.LATIN, None) for one in answers)
    return _squad_words if is_latin else _mlqa_words


def _match_and_f1(
    prediction: str, answers: Sequence[str], split: _Splitter
) -> tuple[bool, Fraction]:
    # Where no answer has words, only no words are right.
    given, accepted = split(prediction), [words for words in map(split, answers) if words] or [[]]
    if given in accepted:
        return True, Fraction(1)
    predicted = Counter(given)
    return False, max(
        Fraction(2 * (predicted & Counter(words)).total(), len(given) + len(words))
        for words in accepted
    )


def answer_f1(prediction: str, answers: Sequence[str]) -> Fraction:
    """The best overlap in words with one of the answers, from 0 to 1."""
    return _match_and_f1(prediction, answers, _splitter(answers))[1]


class SquadScores(ScriptMetric):
    """`exact_match` and `f1`, by SQuAD's own rules, or by MLQA's for a script other than Latin."""

    scores: ClassVar[Mapping[str, Score]] = {"exact_match": Score(), "f1": Score()}

    def statistics(
        self, predictions: Sequence[str], targets: Sequence[Sequence[str]]
    ) -> list[tuple[int, ...]]:
        """Take answers, and for each the accepted ones: none if the question has no answer."""
        rows: list[tuple[int, ...]] = []
        for prediction, answers in zip(predictions, targets, strict=True):
            split = _splitter(answers) if self._script is Script.LATIN else _mlqa_words
            matches, f1 = _match_and_f1(prediction, answers, split)
            # Two whole numbers add up exactly, so the order of the questions does not matter.
            high, low = divmod(int(float(f1) * _UNIT**2), _UNIT)
            rows.append((1, matches, high, low, split is _mlqa_words))
        return rows

    def scores_from(self, totals: Floats) -> dict[str, float]:
        questions, matches, high, low, _ = map(int, totals.tolist())
        return {
            "exact_match": 100 * matches / questions,
            "f1": 100 * (high * _UNIT + low) / (questions * _UNIT**2),
        }

    def notes(self) -> list[str]:
        if not (others := int(self._totals()[-1:].sum())):
            return []
        return [
            f"{others:,} of the answers were scored as in MLQA: all Unicode punctuation is "
            "dropped, and each character of a script without spaces counts as a word."
        ]

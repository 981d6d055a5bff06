"""Word and character error rates, by jiwer."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fastnn_client._errors import InputError, require_extra
from fastnn_client.metrics.base import Score, SummedMetric
from fastnn_client.metrics.intervals import Floats


def word_errors(prediction: str, reference: str) -> tuple[int, int]:
    """The words that are wrong, missing or added, and the words of the reference."""
    import jiwer

    return _errors_and_length(jiwer.process_words(reference, prediction))


def _character_errors(prediction: str, reference: str) -> tuple[int, int]:
    import jiwer

    return _errors_and_length(jiwer.process_characters(reference, prediction))


def _errors_and_length(alignment: Any) -> tuple[int, int]:
    missed = alignment.substitutions + alignment.deletions
    return missed + alignment.insertions, missed + alignment.hits


class ErrorRates(SummedMetric):
    """`wer` and `cer`: all errors over all references. Added words can take them past 100."""

    scores: ClassVar[Mapping[str, Score]] = dict.fromkeys(
        ("wer", "cer"), Score("positive", lower_is_better=True)
    )

    def __init__(self) -> None:
        require_extra("speech", "scoring transcripts", "jiwer")
        super().__init__()

    def statistics(
        self, predictions: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[int, ...]]:
        """Take transcripts and their references, both already normalised."""
        pairs = zip(predictions, targets, strict=True)
        return [(*word_errors(*pair), *_character_errors(*pair)) for pair in pairs]

    def scores_from(self, totals: Floats) -> dict[str, float]:
        wrong_words, words, wrong_characters, characters = totals.tolist()
        if not words:
            raise InputError("there are no words to score against: every reference is empty")
        return {"wer": 100 * wrong_words / words, "cer": 100 * wrong_characters / characters}

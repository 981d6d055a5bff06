"""Word and character error rates, by jiwer."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fastnn_client._errors import InputError, require_extra
from fastnn_client.metrics.base import Score, SummedMetric
from fastnn_client.metrics.intervals import Floats
from fastnn_client.metrics.writing_systems import has_unspaced, split_mixed, without_needless_spaces

_NORMALIZING = {
    "english": "Texts went through Whisper's English normaliser, or through the basic one, which "
    "keeps marks, where the reference is plainly not English.",
    "basic": "Texts went through the basic normaliser, which drops case and punctuation, and "
    "keeps marks.",
}


def word_errors(prediction: str, reference: str) -> tuple[int, int]:
    """The words that are wrong, missing or added, and the words of the reference."""
    import jiwer

    if _goes_by_characters(reference):
        prediction, reference = (" ".join(split_mixed(text)) for text in (prediction, reference))
    return _errors_and_length(jiwer.process_words(reference, prediction))


def _character_errors(prediction: str, reference: str) -> tuple[int, int]:
    import jiwer

    if _goes_by_characters(reference):
        prediction, reference = map(without_needless_spaces, (prediction, reference))
    return _errors_and_length(jiwer.process_characters(reference, prediction))


def _goes_by_characters(reference: str) -> bool:
    return not reference or has_unspaced(reference)  # silence may be heard as any language


def _errors_and_length(alignment: Any) -> tuple[int, int]:
    missed = alignment.substitutions + alignment.deletions
    return missed + alignment.insertions, missed + alignment.hits


class ErrorRates(SummedMetric):
    """`wer` and `cer`: all errors over all references. Added words can take them past 100.

    In a script without spaces, each character counts as a word, and spaces do not count.

    Args:
        normalized_by: `english` or `basic`, for the report to say what was done to the texts.
    """

    scores: ClassVar[Mapping[str, Score]] = dict.fromkeys(
        ("wer", "cer"), Score("rate", lower_is_better=True)
    )

    def __init__(self, normalized_by: str = "") -> None:
        require_extra("speech", "scoring transcripts", "jiwer")
        super().__init__()
        self._normalized_by = normalized_by

    def statistics(
        self, predictions: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[int, ...]]:
        """Take transcripts and their references, both already normalised."""
        pairs = zip(predictions, targets, strict=True)
        return [
            (*word_errors(*pair), *_character_errors(*pair), has_unspaced(pair[1]))
            for pair in pairs
        ]

    def scores_from(self, totals: Floats) -> dict[str, float]:
        wrong_words, words, wrong_characters, characters, _ = totals.tolist()
        if not words:
            raise InputError("there are no words to score against: every reference is empty")
        return {"wer": 100 * wrong_words / words, "cer": 100 * wrong_characters / characters}

    def notes(self) -> list[str]:
        notes = [_NORMALIZING[self._normalized_by]] if self._normalized_by in _NORMALIZING else []
        if unspaced := int(self._totals()[-1:].sum()):
            notes.append(
                f"{unspaced:,} of the references are in a script without spaces. WER counts each "
                "of its characters as a word, and CER leaves out the spaces beside them."
            )
        return notes

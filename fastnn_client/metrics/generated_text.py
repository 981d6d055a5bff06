"""Exact match, BLEU and chrF of generated text."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import ClassVar

from fastnn_client._errors import InputError, require_extra
from fastnn_client.metrics.base import Score, SummedMetric
from fastnn_client.metrics.intervals import Floats

_BLEU_COLUMNS = 10  # two lengths, then the matches and the totals of four n-gram orders


def matches_exactly(text: str, references: Sequence[str]) -> bool:
    """Whether the text is one of the references, apart from the spaces around it."""
    return text.strip() in map(str.strip, references)


class GeneratedTextScores(SummedMetric):
    """`exact_match`, and sacrebleu's `bleu` and `chrf` over the corpus, with its defaults.

    Args:
        bleu_tokenizer: sacrebleu's name for how BLEU splits words, such as `zh` for Chinese.
    """

    scores: ClassVar[Mapping[str, Score]] = dict.fromkeys(("exact_match", "bleu", "chrf"), Score())

    def __init__(self, bleu_tokenizer: str = "13a") -> None:
        super().__init__()
        require_extra("generation", "scoring generated text", "sacrebleu")
        from sacrebleu import BLEU, CHRF

        if bleu_tokenizer not in BLEU.TOKENIZERS:
            raise InputError(
                f"bleu_tokenizer must be one of {', '.join(BLEU.TOKENIZERS)}, "
                f"not {bleu_tokenizer!r}"
            )
        self._bleu, self._chrf = BLEU(tokenize=bleu_tokenizer, force=True), CHRF()

    def statistics(
        self, predictions: Sequence[str], targets: Sequence[Sequence[str]]
    ) -> list[list[int]]:
        """Take texts, and for each its references."""
        if not predictions:
            return []
        # sacrebleu takes a stream for each reference, and gives counts only through this method.
        streams = list(zip_longest(*targets))
        bleu = self._bleu._extract_corpus_statistics(predictions, streams)
        chrf = self._chrf._extract_corpus_statistics(predictions, streams)
        return [
            [1, matches_exactly(text, references), *words, *characters]
            for text, references, words, characters in zip(
                predictions, targets, bleu, chrf, strict=True
            )
        ]

    def scores_from(self, totals: Floats) -> dict[str, float]:
        examples, matches, *counts = map(int, totals.tolist())
        return {
            "exact_match": 100 * matches / examples,
            # Rounding can take a perfect BLEU just past 100.
            "bleu": min(self._bleu._compute_score_from_stats(counts[:_BLEU_COLUMNS]).score, 100.0),
            "chrf": self._chrf._compute_score_from_stats(counts[_BLEU_COLUMNS:]).score,
        }

    def sentence_chrf(self, text: str, references: Sequence[str]) -> float:
        return float(self._chrf.sentence_score(text, references).score)

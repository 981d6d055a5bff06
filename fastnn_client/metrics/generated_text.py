"""Exact match, BLEU and chrF of generated text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

from fastnn_client._errors import FastNNError, InputError, require_extra
from fastnn_client.metrics.base import Score
from fastnn_client.metrics.intervals import Floats
from fastnn_client.metrics.writing_systems import Script, ScriptMetric, script_of

_BLEU_COLUMNS = 10  # two lengths, then the matches and the totals of four n-gram orders

_TOKENIZERS: dict[Script | None, str] = {
    Script.CHINESE: "zh",
    Script.JAPANESE: "ja-mecab",
    Script.OTHER_WITHOUT_SPACES: "char",
}
_PACKAGES = {"ja-mecab": "sacrebleu[ja]", "ko-mecab": "sacrebleu[ko]"}


def matches_exactly(text: str, references: Sequence[str]) -> bool:
    """Whether the text is one of the references, apart from the spaces around it."""
    return text.strip() in map(str.strip, references)


@cache
def _bleu(tokenizer: str) -> Any:
    from sacrebleu import BLEU

    if tokenizer not in BLEU.TOKENIZERS:
        raise InputError(
            f"bleu_tokenizer must be one of {', '.join(BLEU.TOKENIZERS)}, not {tokenizer!r}"
        )
    try:
        return BLEU(tokenize=tokenizer, force=True)
    except (RuntimeError, ImportError) as error:
        raise FastNNError(
            f"BLEU needs sacrebleu's {tokenizer} tokenizer for these texts: run pip install "
            f'"{_PACKAGES.get(tokenizer, "sentencepiece")}", or choose bleu_tokenizer=char'
        ) from error


class GeneratedTextScores(ScriptMetric):
    """`exact_match`, and sacrebleu's `bleu` and `chrf` over the corpus.

    Args:
        bleu_tokenizer: sacrebleu's name for how BLEU splits words. Left out, the references
            decide: `zh` for Chinese, `ja-mecab` for Japanese, `char` for other scripts without
            spaces, and otherwise `13a`.
    """

    scores: ClassVar[Mapping[str, Score]] = dict.fromkeys(("exact_match", "bleu", "chrf"), Score())

    def __init__(self, bleu_tokenizer: str | None = None) -> None:
        super().__init__()
        require_extra("generation", "scoring generated text", "sacrebleu")
        from sacrebleu import CHRF

        self._chosen = bleu_tokenizer
        self._bleu, self._chrf = _bleu(bleu_tokenizer or "13a"), CHRF()

    def reset(self) -> None:
        super().reset()
        self._split_by: Counter[str] = Counter()

    def statistics(
        self, predictions: Sequence[str], targets: Sequence[Sequence[str]]
    ) -> list[list[int]]:
        """Take texts, and for each its references."""
        rows = []
        for text, references in zip(predictions, targets, strict=True):
            tokenizer = self._chosen or self._tokenizer_for(references)
            self._split_by[tokenizer] += 1
            # sacrebleu takes a stream for each reference, and gives counts only by this method.
            streams = [[reference] for reference in references]
            (words,) = _bleu(tokenizer)._extract_corpus_statistics([text], streams)
            (characters,) = self._chrf._extract_corpus_statistics([text], streams)
            rows.append([1, matches_exactly(text, references), *words, *characters])
        return rows

    def scores_from(self, totals: Floats) -> dict[str, float]:
        examples, matches, *counts = map(int, totals.tolist())
        return {
            "exact_match": 100 * matches / examples,
            # Rounding can take a perfect BLEU just past 100.
            "bleu": min(self._bleu._compute_score_from_stats(counts[:_BLEU_COLUMNS]).score, 100.0),
            "chrf": self._chrf._compute_score_from_stats(counts[_BLEU_COLUMNS:]).score,
        }

    def notes(self) -> list[str]:
        notes, totals = [], self._totals()
        if self._chosen or self._split_by.keys() - {"13a"}:
            used = (f"{name} for {count:,}" for name, count in self._split_by.most_common())
            notes.append(f"BLEU used sacrebleu's tokenizer {' and '.join(used)} of the texts.")
        if len(totals) and not totals[1 + _BLEU_COLUMNS]:
            notes.append("BLEU is 0, as it needs texts of four words or more.")
        return notes

    def sentence_chrf(self, text: str, references: Sequence[str]) -> float:
        """The chrF of one text, from 0 to 100."""
        return float(self._chrf.sentence_score(text, references).score)

    def _tokenizer_for(self, references: Sequence[str]) -> str:
        """The dataset's, unless that would leave these references in one piece."""
        usual, own = _TOKENIZERS.get(self._script, "13a"), script_of(" ".join(references))
        lacks_only_kana = (self._script, own) == (Script.JAPANESE, Script.CHINESE)
        return usual if _TOKENIZERS.get(own, usual) == usual or lacks_only_kana else "char"

"""What is taken out of a transcript and its reference before their words are compared."""

import unicodedata
from collections.abc import Callable, Mapping

import regex

Normalizer = Callable[[str], str]

_ASIDE = regex.compile(r"[<\[][^>\]]*[>\]]|\([^)]+\)")  # such as [noise]
_SYMBOL = regex.compile(r"[\p{S}\p{P}\s]\p{M}*")
_NON_LATIN_LETTER = regex.compile(r"[^\P{L}\p{Latin}\p{Common}]")
_ACCENT = regex.compile(r"[^\P{Latin}\p{ASCII}]|\p{Latin}\p{M}")


def normalize_basic(text: str) -> str:
    """Lower case, without punctuation, symbols and asides in brackets.

    Unlike Whisper's basic normaliser it keeps combining marks, which are vowels and tones in many
    scripts.
    """
    text = unicodedata.normalize("NFKC", _ASIDE.sub("", text)).lower()
    text = text.replace("i\N{COMBINING DOT ABOVE}", "i")  # from the Turkish capital İ
    return " ".join(_SYMBOL.sub(" ", text).split())


class EnglishNormalizer:
    """Whisper's English normaliser. It drops marks, so other languages get `normalize_basic`.

    Args:
        spellings: American spellings by British ones, as in Whisper's `normalizer.json`.
    """

    def __init__(self, spellings: Mapping[str, str]) -> None:
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        self._english: Normalizer = EnglishTextNormalizer(spellings)

    def __call__(self, text: str) -> str:
        return self.suiting(text)(text)

    def suiting(self, reference: str) -> Normalizer:
        """The normaliser for this reference, and for what is compared with it."""
        words = reference.split()
        accented = sum(bool(_ACCENT.search(word)) for word in words)
        is_foreign = _NON_LATIN_LETTER.search(reference) or accented > max(1, len(words) / 10)
        return normalize_basic if is_foreign else self._english


def normalize_pair(normalizer: Normalizer, prediction: str, reference: str) -> tuple[str, str]:
    """A transcript and its reference, normalised in the same way and with single spaces."""
    if isinstance(normalizer, EnglishNormalizer):
        normalizer = normalizer.suiting(reference)
    return " ".join(normalizer(prediction).split()), " ".join(normalizer(reference).split())

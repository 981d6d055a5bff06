"""Which script a text is in, and how to split one that is written without spaces."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any

import regex

from fastnn_client.metrics.base import SummedMetric
from fastnn_client.metrics.intervals import Floats

_HAN, _KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}\u30fc"
# Unicode's line-breaking class SA holds Thai, Lao, Khmer, Burmese and the Tai scripts.
_UNSPACED = rf"{_HAN}{_KANA}\p{{Line_Break=SA}}\p{{Tibetan}}\p{{Yi}}\p{{Javanese}}\p{{Balinese}}"

_HAN_CHARACTER, _KANA_CHARACTER = regex.compile(_HAN), regex.compile(f"[{_KANA}]")
_UNSPACED_CHARACTER = regex.compile(rf"[{_UNSPACED}]\p{{M}}*")
_SPACED_WORD = regex.compile(rf"[^\P{{L}}{_UNSPACED}][^\s{_UNSPACED}]*")
_NEEDLESS_SPACE = regex.compile(rf"(?<=[{_UNSPACED}])[\s\u200b]+|[\s\u200b]+(?=[{_UNSPACED}])")
_LATIN_LETTER = regex.compile(r"\p{Latin}")

_DECIDING_EXAMPLES = 200


class Script(Enum):
    """Scripts, as far as scoring tells them apart."""

    LATIN = auto()
    OTHER_WITH_SPACES = auto()
    CHINESE = auto()
    JAPANESE = auto()
    OTHER_WITHOUT_SPACES = auto()


def script_of(text: str) -> Script | None:
    """The script of most of the text's words, or `None` if it has no letters."""
    words, unspaced = _SPACED_WORD.findall(text), len(_UNSPACED_CHARACTER.findall(text))
    if unspaced and unspaced >= len(words):
        han, kana = (len(kind.findall(text)) for kind in (_HAN_CHARACTER, _KANA_CHARACTER))
        if han + kana < unspaced / 2:
            return Script.OTHER_WITHOUT_SPACES
        return Script.JAPANESE if kana > han / 10 else Script.CHINESE
    if not words:
        return None
    latin = sum(bool(_LATIN_LETTER.search(word)) for word in words)
    return Script.LATIN if latin > len(words) / 2 else Script.OTHER_WITH_SPACES


def _main_script(texts: Iterable[str]) -> Script:
    votes = Counter(filter(None, map(script_of, texts)))
    if votes[Script.JAPANESE] > votes[Script.CHINESE] / 4:  # a short Japanese text may lack kana
        votes[Script.JAPANESE] += votes.pop(Script.CHINESE, 0)
    return max(Script, key=votes.__getitem__)


def has_unspaced(text: str) -> bool:
    """Whether any of the text is in a script that is written without spaces."""
    return bool(_UNSPACED_CHARACTER.search(text))


def without_needless_spaces(text: str) -> str:
    """The text without the spaces beside characters of such a script, which mean nothing."""
    return str(_NEEDLESS_SPACE.sub("", text))


def split_mixed(text: str) -> list[str]:
    """The text's words. Each character of such a script is one, together with its marks."""
    return str(_UNSPACED_CHARACTER.sub(r" \g<0> ", without_needless_spaces(text))).split()


class ScriptMetric(SummedMetric):
    """A metric of texts against lists of references, whose rules depend on the references' script.

    Published scores use one rule for a whole dataset, its numbers and foreign names included. So
    the first examples wait until there are enough to tell the script, however they are batched.
    """

    def reset(self) -> None:
        super().reset()
        self._script: Script | None = None
        self._waiting: list[tuple[str, Sequence[str]]] = []

    def update(self, predictions: Any, targets: Any, /) -> None:
        self._waiting += zip(predictions, targets, strict=True)
        if self._script or len(self._waiting) >= _DECIDING_EXAMPLES:
            self._score_waiting()

    def _totals(self) -> Floats:
        self._score_waiting()
        return super()._totals()

    def _score_waiting(self) -> None:
        if self._waiting:
            texts, references = zip(*self._waiting, strict=True)
            first = map(" ".join, references[:_DECIDING_EXAMPLES])
            self._script, self._waiting = self._script or _main_script(first), []
            super().update(texts, references)

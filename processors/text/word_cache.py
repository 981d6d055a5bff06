"""Tokenizing each distinct word once, where a word's tokens do not depend on its neighbours."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MOST_WORDS = 2**16
_LONGEST_WORD = 40  # text without spaces would fill the memory, and never come again


def splits_at_spaces(backend: Any) -> bool:
    """Whether a text's tokens are those of its words in turn, as with BERT and its kin."""
    parts = backend.normalizer, backend.pre_tokenizer, backend.model
    if [type(part).__name__ for part in parts] != [
        "BertNormalizer",
        "BertPreTokenizer",
        "WordPiece",
    ]:
        return False
    added = (token.content for token in backend.get_added_tokens_decoder().values())
    return not any(" " in backend.normalizer.normalize_str(token) + token for token in added)


class WordCache(Generic[T]):
    """What was computed for recent words. A lookup is ten times as fast as the tokenizer."""

    def __init__(self) -> None:
        self._known: dict[str, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def lookup(
        self, texts: Sequence[Sequence[str]], compute: Callable[[list[str]], Sequence[T]]
    ) -> Mapping[str, T]:
        """A value for every word of these texts."""
        known = self._known
        if new := list(set(chain.from_iterable(texts)).difference(known)):
            known.update(zip(new, compute(new), strict=True))
            # Replaced and never cleared, as another thread may be reading it.
            if len(known) > _MOST_WORDS or sum(map(len, new)) > _LONGEST_WORD * max(len(new), 100):
                self._known = {}
        return known

"""Tokenizing many texts at once, with the ids that transformers gives."""

import copy
import os
from collections.abc import Sequence
from itertools import chain, compress
from operator import not_
from typing import Any

import numpy as np
from tokenizers.normalizers import BertNormalizer, Lowercase
from torch.utils.data import get_worker_info

from fastnn_client import InputError
from fastnn_client.processors.rows import Array

Texts = str | tuple[str, str]

_CHARACTERS_A_TOKEN = 6  # a first guess, on the high side
_SPARE_TOKENS = 128  # the last tokens before a cut may differ from those of the whole text
_MANY_TEXTS = 64  # a run that encodes more at once repays another copy of the tokenizer
_IMPORTED_IN = os.getpid()


class BatchTokenizer:
    """Calls a fast tokenizer's own batch function, which is safe in threads only on a copy."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._copies: dict[tuple[Any, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer,)

    def whole(
        self, texts: Sequence[Texts], *, special: bool = True, offsets: bool = False
    ) -> list[Any]:
        """The tokenizer's result for each text or pair, however long."""
        return self._encode(texts, None, special, offsets)

    def cut(self, texts: Sequence[Texts], max_length: int) -> tuple[list[Any], list[bool]]:
        """Each text or pair cut to `max_length` tokens, and whether it was longer."""
        plenty = (max_length + _SPARE_TOKENS) * _CHARACTERS_A_TOKEN
        shortened = [
            own
            if (len(own) if isinstance(own, str) else max(map(len, own))) <= plenty
            else self._shortened(own, max_length)
            for own in texts
        ]
        encodings = self._encode(shortened, max_length, True, False)
        return encodings, [len(one) == max_length and bool(one.overflowing) for one in encodings]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens))

    def _shortened(self, texts: Texts, max_length: int) -> Texts:
        """Without most of what would be cut, so that a huge text costs no more than a long one."""
        if isinstance(texts, str):
            return self._head(texts, max_length)[0]
        heads, counts = zip(*(self._head(text, max_length) for text in texts), strict=True)
        if min(counts) <= max_length:
            return heads[0], heads[1]
        # Of two long texts, the longer gets the odd token, and so must stay the longer.
        first, second = map(len, self.whole(texts, special=False))
        if first > second:
            return self._head(texts[0], counts[1])[0], heads[1]
        return heads[0], self._head(texts[1], counts[0])[0]

    def _head(self, text: str, tokens: int) -> tuple[str, int]:
        """A part of the text with well over its first `tokens` tokens, and how many it has."""
        wanted, from_end = tokens + _SPARE_TOKENS, self.tokenizer.truncation_side == "left"
        size = wanted * _CHARACTERS_A_TOKEN
        while True:
            head = text[-size:] if from_end else text[:size]
            count = len(self.whole([head], special=False)[0])
            if count >= wanted or size >= len(text):
                return head, count
            size *= 4

    def _encode(
        self, texts: Sequence[Texts], max_length: int | None, special: bool, offsets: bool
    ) -> list[Any]:
        usual = self._backend(max_length)
        if len(texts) <= _MANY_TEXTS or not _only_folds_ascii(usual):
            return _encode(usual, texts, special, offsets)
        joined = (own if type(own) is str else "".join(own) for own in texts)
        flags = [own.isascii() and own.isprintable() for own in joined]
        others = list(compress(texts, map(not_, flags)))
        quick, plain = self._backend(max_length, for_ascii=True), list(compress(texts, flags))
        parts = [iter(_encode(*own, special, offsets)) for own in ((usual, others), (quick, plain))]
        return [next(parts[flag]) for flag in flags]

    def _backend(self, max_length: int | None, for_ascii: bool = False) -> Any:
        """A copy with these settings. The caller may add tokens to the original at any time."""
        tokenizer = self.tokenizer
        state = len(tokenizer), tokenizer.split_special_tokens, tokenizer.truncation_side
        if (backend := self._copies.get((state, max_length, for_ascii))) is None:
            backend = copy.deepcopy(tokenizer.backend_tokenizer)
            backend.encode_special_tokens = tokenizer.split_special_tokens  # copying loses it
            backend.no_padding()
            backend.no_truncation()
            if max_length:
                backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
            if for_ascii:
                backend.normalizer = Lowercase() if backend.normalizer.lowercase else None
            kept = {key: one for key, one in self._copies.items() if key[0] == state}
            self._copies = kept | {(state, max_length, for_ascii): backend}
        return backend


def _only_folds_ascii(backend: Any) -> bool:
    """BERT's normalizer takes a third of the time, and does nothing to ASCII but lowercase it."""
    if not isinstance(backend.normalizer, BertNormalizer):
        return False
    added = "".join(token.content for token in backend.get_added_tokens_decoder().values())
    return added.isascii() and added.isprintable()


def _encode(backend: Any, texts: Sequence[Texts], special: bool, offsets: bool) -> list[Any]:
    # The tokenizer's threads do not survive a fork, and a worker has only its share of the cores.
    threads = len(texts) > 1 and os.getpid() == _IMPORTED_IN and get_worker_info() is None
    try:
        if threads:
            encode = backend.encode_batch if offsets else backend.encode_batch_fast
            return list(encode(texts, add_special_tokens=special))
        pairs = ((own,) if isinstance(own, str) else own for own in texts)
        return [backend.encode(*pair, add_special_tokens=special) for pair in pairs]
    except (TypeError, UnicodeError) as error:
        raise InputError("its text is not valid Unicode: it holds a lone surrogate") from error


def flattened(lists: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """The numbers of all lists in one array, and the length of each list."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(chain.from_iterable(lists), np.int64, lengths.sum()), lengths


def place_of(encoding: Any, text: int) -> range:
    """Where the tokens of a pair's text 0 or 1 lie among the special ones."""
    texts = encoding.sequence_ids
    start = texts.index(text) if text in texts else len(texts)
    return range(start, start + texts.count(text))

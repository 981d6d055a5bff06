"""Tokenizing many texts at once, and putting the model's special tokens around them."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch.utils.data import get_worker_info

from fastnn_client._errors import InputError

_TEXTS_A_CALL = 512  # a tokenizer's result takes some 150 bytes for each token
_CHARACTERS_A_TOKEN = 6  # a first guess, on the high side
_SPARE_TOKENS = 128  # the last tokens before a cut may differ from those of the whole text
_IMPORTED_IN = os.getpid()


def encode_texts(backend: Any, texts: Sequence[str], *, offsets: bool = False) -> Iterator[Any]:
    """The tokenizer's result for each text, without special tokens."""
    # The tokenizer's threads do not survive a fork, and a worker has only its share of the cores.
    threads = len(texts) > 1 and os.getpid() == _IMPORTED_IN and get_worker_info() is None
    encode = backend.encode_batch if offsets else backend.encode_batch_fast
    try:
        if threads:
            for start in range(0, len(texts), _TEXTS_A_CALL):
                yield from encode(texts[start : start + _TEXTS_A_CALL], add_special_tokens=False)
        else:
            yield from (backend.encode(text, add_special_tokens=False) for text in texts)
    except (TypeError, UnicodeError) as error:
        raise InputError("its text is not valid Unicode: it holds a lone surrogate") from error


def enough_ids(
    encode: Callable[[Sequence[str]], list[list[int]]],
    texts: Sequence[str],
    tokens: int,
    *,
    from_end: bool = False,
) -> list[list[int]]:
    """The ids of each text. Of a long one, they may stop anywhere after the first `tokens`."""
    wanted = tokens + _SPARE_TOKENS

    def read(texts: Sequence[str], size: int) -> list[list[int]]:
        pieces = [text[-size:] for text in texts] if from_end else [text[:size] for text in texts]
        ids = encode(pieces)
        if short := [
            i for i, text in enumerate(texts) if len(text) > size and len(ids[i]) < wanted
        ]:
            for i, more in zip(short, read([texts[i] for i in short], 4 * size), strict=True):
                ids[i] = more
        return ids

    return read(texts, wanted * _CHARACTERS_A_TOKEN)


@dataclass(frozen=True)
class Template:
    """Where a tokenizer puts its special tokens, for one text or for a pair.

    Attributes:
        pieces: In order, the ids of a run of special tokens, or the number of a text.
        type_ids: For each piece, those of its tokens, or the one that a text's tokens share.
        special: How many special tokens there are.
    """

    pieces: tuple[list[int] | int, ...]
    type_ids: tuple[list[int], ...]
    special: int

    @classmethod
    def of(cls, backend: Any, texts: int) -> "Template":
        """Read it off a sample."""
        sample = f"a {backend.id_to_token(backend.get_vocab_size() - 1)}"
        encoding = backend.encode(*[sample] * texts)
        tokens = zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True)
        pieces: list[list[int] | int] = []
        type_ids = []
        for text, run in groupby(tokens, lambda token: token[0]):
            _, ids, types = map(list, zip(*run, strict=True))
            pieces.append(ids if text is None else text)
            type_ids.append(types if text is None else types[:1])
        if sorted(piece for piece in pieces if isinstance(piece, int)) != [*range(texts)]:
            raise InputError("the tokenizer does not show where a text lies among special tokens")
        return cls(tuple(pieces), tuple(type_ids), encoding.sequence_ids.count(None))

    def fill(self, texts: Sequence[list[int]]) -> list[int]:
        """A row's ids, from those of its texts."""
        ids: list[int] = []
        for piece in self.pieces:
            ids += texts[piece] if isinstance(piece, int) else piece
        return ids

    def fill_type_ids(self, texts: Sequence[list[int]]) -> list[int]:
        ids: list[int] = []
        for piece, types in zip(self.pieces, self.type_ids, strict=True):
            ids += types * len(texts[piece]) if isinstance(piece, int) else types
        return ids

    def start_of(self, text: int, texts: Sequence[list[int]]) -> int:
        """The position in the row of a text's first token."""
        before = self.pieces[: self.pieces.index(text)]
        return sum(len(texts[piece] if isinstance(piece, int) else piece) for piece in before)


def cut_to_fit(texts: Sequence[list[int]], room: int, *, from_end: bool) -> list[list[int]]:
    """One text or a pair, cut as transformers cuts: the longer text first."""
    sizes = [min(len(ids), room) for ids in texts]
    if sum(sizes) > room:
        shorter = int(len(texts[0]) > len(texts[1]))
        sizes[shorter] = min(sizes[shorter], room // 2)
        sizes[1 - shorter] = room - sizes[shorter]
    pairs = zip(texts, sizes, strict=True)
    return [ids[len(ids) - size :] if from_end else ids[:size] for ids, size in pairs]

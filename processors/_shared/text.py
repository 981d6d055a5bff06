"""What the text processors share: tokenizing, cutting and windows."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastnn_client._values.errors import InputError
from fastnn_client.processors._shared.base import Described, Processor, ResultT
from fastnn_client.processors._shared.batches import Row, require_numbers
from fastnn_client.processors._shared.cells import clean_text
from fastnn_client.processors._shared.checkpoints import load_text_checkpoint, token_limit
from fastnn_client.processors._shared.example_errors import require_text

if TYPE_CHECKING:
    from typing_extensions import Self

_FALLBACK_LENGTH = 512
_USUAL_OVERLAP = 128


@dataclass(frozen=True)
class Tokens:
    """A text or a pair of texts, tokenized whole, with the model's special tokens.

    Attributes:
        encoding: The tokenizer's own result.
        ids: Token ids in the first row, and type ids in the second.
        parts: Where the tokens of each text lie.
    """

    encoding: Any
    ids: NDArray[np.int64]
    parts: tuple[range, ...]

    @property
    def special(self) -> int:
        """How many tokens belong to no text."""
        return int(self.ids.shape[1]) - sum(map(len, self.parts))

    def offsets(self, part: int) -> NDArray[np.int64]:
        """The first and past-the-last character of each token of one text."""
        own = self.encoding.offsets[self.parts[part].start : self.parts[part].stop]
        return np.array(own, dtype=np.int64).reshape(-1, 2)

    def keep(self, kept: Sequence[range]) -> NDArray[np.int64]:
        """The ids with every special token, and of each text only the range in `kept`."""
        pieces, done = [], 0
        for part, own in zip(self.parts, kept, strict=True):
            if part:
                first, last = part.start + own.start, part.start + own.stop
                pieces += [self.ids[:, done : part.start], self.ids[:, first:last]]
                done = part.stop
        return np.concatenate([*pieces, self.ids[:, done:]], axis=1)


class TextProcessor(Processor[ResultT]):
    """A processor with a fast tokenizer and a longest row."""

    bare_key = "text"

    def __init__(self, tokenizer: Any, *, max_length: int | None = None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                f"{type(self).__name__} takes a fast tokenizer, not {type(tokenizer).__name__}; "
                "for a checkpoint use from_pretrained, and for other tokenizers TokenizedProcessor"
            )
        limit = token_limit(tokenizer)
        if max_length is not None and limit is not None and max_length > limit:
            raise InputError(f"max_length is {max_length}, but the model takes {limit} tokens")
        self.max_length = (limit or _FALLBACK_LENGTH) if max_length is None else max_length
        if self.max_length < tokenizer.num_special_tokens_to_add(pair=True) + 2:
            raise InputError(f"max_length {self.max_length} leaves no room for text")
        self.tokenizer = tokenizer
        self.padding_side = tokenizer.padding_side
        self.pad_values = {
            "input_ids": tokenizer.pad_token_id or 0,
            "attention_mask": 0,
            "token_type_ids": tokenizer.pad_token_type_id,
        }
        # A copy whose settings never change is safe in threads. Given one text at a time it also
        # starts no thread pool, which would compete with a local server and break in a fork.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._has_type_ids = self._sends_type_ids = "token_type_ids" in tokenizer.model_input_names

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Build the processor from a checkpoint's tokenizer and config.

        Args:
            checkpoint: A Hub id or a folder.
            trust_remote_code: Allow the checkpoint's own Python code to run.
            **options: As for the constructor. They override the checkpoint's settings.
        """
        tokenizer, config = load_text_checkpoint(checkpoint, trust_remote_code)
        return cls(tokenizer, **{**cls._settings(checkpoint, config, options), **options})

    @classmethod
    def _settings(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The constructor's arguments that the checkpoint gives."""
        return {}

    def for_model(self, client: Described) -> Self:
        fitted = super().for_model(client)
        fitted.max_length = min(self.max_length, fitted.fixed_width or self.max_length)
        fitted._sends_type_ids = self._has_type_ids or "token_type_ids" in fitted._shapes
        return fitted

    def _tokenize(self, *texts: str) -> Tokens:
        try:
            encoding = self._backend.encode(*texts)
        except TypeError as error:
            raise InputError("its text is not valid Unicode: it holds a lone surrogate") from error
        owners = encoding.sequence_ids
        starts = [owners.index(n) if n in owners else 0 for n in range(len(texts))]
        parts = tuple(range(start, start + owners.count(n)) for n, start in enumerate(starts))
        return Tokens(encoding, np.array([encoding.ids, encoding.type_ids], dtype=np.int64), parts)

    def _row(self, tokens: Tokens, *kept: range, context: Any = None, cut: bool = False) -> Row:
        ids, type_ids = tokens.keep(kept)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self._sends_type_ids:
            # Zeros are what a model uses when its tokenizer gives none.
            inputs["token_type_ids"] = type_ids if self._has_type_ids else np.zeros_like(ids)
        return Row(inputs, context=context, truncated=cut)

    def _cut_row(self, *texts: str) -> Row:
        """One row, cut to fit as transformers cuts: the longer text first."""
        tokens = self._tokenize(*texts)
        room = self.max_length - tokens.special
        whole = [len(part) for part in tokens.parts]
        sizes = [min(size, room) for size in whole]
        if sum(sizes) > room:
            shorter = int(whole[0] > whole[1])
            sizes[shorter] = min(sizes[shorter], room // 2)
            sizes[1 - shorter] = room - sizes[shorter]
        if self.tokenizer.truncation_side == "left":
            kept = [range(n - size, n) for n, size in zip(whole, sizes, strict=True)]
        else:
            kept = [range(size) for size in sizes]
        return self._row(tokens, *kept, cut=sizes != whole)

    def _windows(self, tokens: int, room: int, overlap: int | None) -> Iterator[range]:
        """Overlapping ranges of at most `room` that cover `tokens`."""
        wanted = min(_USUAL_OVERLAP, self.max_length // 3) if overlap is None else overlap
        shared = min(wanted, room * 3 // 4)
        for start in range(0, max(tokens - shared, 1), room - shared):
            yield range(start, min(start + room, tokens))

    def _per_token(self, output: Any, row: Row, rank: int) -> NDArray[np.float32]:
        """One row's output, which has `rank` axes and the tokens on the first, without padding."""
        if output.ndim != rank or len(output) < row.length:
            raise InputError(
                f"{self.task} needs an output for each of its {row.length} tokens, but the "
                f"model's has shape {list(output.shape)}: is the model for another task?"
            )
        start = len(output) - row.length if self.padding_side == "left" else 0
        values: NDArray[np.float32] = require_numbers(output[start : start + row.length]).numpy()
        return values


def read_texts(example: Mapping[str, Any]) -> list[str]:
    """An example's text and, if it has one, the pair. `text` may also hold both."""
    text = example.get("text")
    if isinstance(text, tuple | list) and len(text) == 2 and example.get("text_pair") is None:
        example = {"text": text[0], "text_pair": text[1]}
    keys = ["text"] if example.get("text_pair") is None else ["text", "text_pair"]
    return [require_text(example, key) for key in keys]


def show_texts(example: Mapping[str, Any]) -> str:
    """The example's texts on one line."""
    return " | ".join(read_texts(example))


def check_overlap(overlap: int | None, max_length: int) -> int | None:
    """Refuse an overlap with which windows could not advance."""
    if overlap is not None and not 0 <= overlap < max_length:
        raise InputError(f"overlap must be from 0 to below max_length {max_length}, not {overlap}")
    return overlap


def trim(text: str, start: int, end: int) -> tuple[int, int]:
    """A span without the spaces that some tokenizers count into their tokens."""
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())


def clean_texts(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The text and the pair of a file's row."""
    return {role: clean_text(cells[role], role) for role in ("text", "text_pair") if role in cells}

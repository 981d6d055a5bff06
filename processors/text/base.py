"""What the text processors share: a tokenizer, rows of its ids, and windows."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastnn_client._errors import InputError
from fastnn_client.processors.base import Described, Processor, ResultT, check_widths
from fastnn_client.processors.checkpoints import load_text_checkpoint, token_limit
from fastnn_client.processors.rows import Row, as_floats, refuse_nan, split_flat
from fastnn_client.processors.served_checkpoint import check_tokenizer
from fastnn_client.processors.stages import overrides
from fastnn_client.processors.text.token_ids import pad_as_model_needs, served_config
from fastnn_client.processors.text.tokenizing import Template, encode_texts
from fastnn_client.processors.text.word_cache import WordCache, splits_at_spaces

if TYPE_CHECKING:
    from typing_extensions import Self

_FALLBACK_LENGTH = 512
_USUAL_OVERLAP = 128


class TextProcessor(Processor[ResultT]):
    """A processor with a fast tokenizer and a longest row."""

    bare_key = "text"

    def __init__(
        self, tokenizer: Any, *, max_length: int | None = None, pad_widths: Sequence[int] = ()
    ) -> None:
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
        self.pad_widths = check_widths(pad_widths)
        self.pad_values = {
            "input_ids": tokenizer.pad_token_id or 0,
            "attention_mask": 0,
            "token_type_ids": tokenizer.pad_token_type_id,
        }
        # A copy whose settings never change is safe in threads.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._words: WordCache[list[int]] | None = (
            WordCache() if splits_at_spaces(self._backend) else None
        )
        self._templates = {texts: Template.of(self._backend, texts) for texts in (1, 2)}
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
        tokenizer, config = cls._load(checkpoint, trust_remote_code)
        made = cls(tokenizer, **{**cls._settings(checkpoint, config, options), **options})
        pad_as_model_needs(made, config.to_dict())
        return made

    @classmethod
    def _load(cls, checkpoint: str | os.PathLike[str], trust_remote_code: bool) -> tuple[Any, Any]:
        return load_text_checkpoint(checkpoint, trust_remote_code)

    @classmethod
    def _settings(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The constructor's arguments that the checkpoint gives."""
        return {}

    def for_model(self, client: Described) -> Self:
        fitted = super().for_model(client)
        if self.tokenizer is not None:
            check_tokenizer(client, self.tokenizer)
            pad_as_model_needs(fitted, served_config(client))
            fitted.max_length = min(self.max_length, fitted.fixed_width or self.max_length)
            fitted._sends_type_ids = self._has_type_ids or "token_type_ids" in fitted._shapes
        return fitted

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, without special tokens."""

        def tokenize(own: Sequence[str]) -> list[list[int]]:
            return [encoding.ids for encoding in encode_texts(self._backend, own)]

        if self._words is None:
            return tokenize(texts)
        split = [text.split(" ") for text in texts]
        ids_of = self._words.lookup(split, tokenize).__getitem__
        return [list(chain.from_iterable(map(ids_of, words))) for words in split]

    def _rows(self, texts: Sequence[Sequence[list[int]]]) -> list[Row]:
        """A row for each text or pair, from the ids of its own tokens."""
        templates = self._templates
        ids = [templates[len(own)].fill(own) for own in texts]
        lengths = list(map(len, ids))
        flat = np.fromiter(chain.from_iterable(ids), np.int64, sum(lengths))
        columns = split_flat(flat, lengths), split_flat(np.ones_like(flat), lengths), lengths
        rows = [
            Row({"input_ids": own, "attention_mask": mask}, length=length)
            for own, mask, length in zip(*columns, strict=True)
        ]
        if self._sends_type_ids:
            types = np.zeros_like(flat)  # what a model uses when its tokenizer gives none
            used = (templates[count] for count in set(map(len, texts)))
            if self._has_type_ids and any(any(chain(*own.type_ids)) for own in used):
                type_ids = (templates[len(own)].fill_type_ids(own) for own in texts)
                types = np.fromiter(chain.from_iterable(type_ids), np.int64, len(flat))
            for row, own in zip(rows, split_flat(types, lengths), strict=True):
                row["token_type_ids"] = own
        return rows

    def _windows(self, tokens: int, room: int, overlap: int | None) -> Iterator[range]:
        """Overlapping ranges of at most `room` that cover `tokens`."""
        wanted = min(_USUAL_OVERLAP, self.max_length // 3) if overlap is None else overlap
        shared = min(wanted, room * 3 // 4)
        for start in range(0, max(tokens - shared, 1), room - shared):
            yield range(start, min(start + room, tokens))

    def _per_token(
        self, output: Any, rows: Sequence[Row], rank: int
    ) -> tuple[NDArray[np.float32], list[slice]]:
        """An output with `rank` axes after the batch's, and where each row's tokens lie in it."""
        longest = max(row.length for row in rows)
        if output.ndim != rank + 1 or output.shape[1] < longest:
            raise InputError(
                f"{self.task} needs an output for each of its {longest} tokens, but the "
                f"model's has shape {list(output.shape[1:])}: is the model for another task?"
            )
        values, width = as_floats(output).numpy(), output.shape[1]
        left = self.padding_side == "left"
        places = [slice(width - r.length, width) if left else slice(0, r.length) for r in rows]
        if np.isnan(values.sum()):  # which is harmless in the padding
            for own, place in zip(values, places, strict=True):
                refuse_nan(own[place])
        return values, places

    def _refuse_raw_text_model(self, client: Described) -> None:
        if text_inputs(client) and not overrides(self, "encode", "encode_batch"):
            raise InputError(
                f"model {client.spec.name!r} takes raw text, but {self.task} must tokenize here to "
                "place the model's scores in the text: name the model that takes input_ids"
            )


def text_inputs(client: Described) -> list[str]:
    """The inputs of a model that takes raw text and no ids, by the client's names for them."""
    ours = {theirs: name for name, theirs in client.input_names.items()}
    inputs = {ours.get(one.name, one.name): one for one in client.spec.inputs}
    if "input_ids" in inputs:
        return []
    strings = [name for name, one in inputs.items() if one.datatype == "BYTES"]
    named = [name for name in ("text", "text_pair") if name in strings]
    others = [name for name in strings if name not in named and not inputs[name].optional]
    if named == ["text_pair"]:
        return others[:1] + named
    return (named + others)[:2] or strings[:1]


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

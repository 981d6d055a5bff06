"""What the text processors share: a tokenizer, rows of its ids, and windows."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastnn_client import InputError, ServedModel
from fastnn_client.processors.base import Processor
from fastnn_client.processors.checkpoints import load_text_checkpoint, token_limit
from fastnn_client.processors.outputs import as_floats, refuse_nan
from fastnn_client.processors.rows import Array, Row, Rows
from fastnn_client.processors.scoring import ResultT
from fastnn_client.processors.served_checkpoint import require_tokenizer
from fastnn_client.processors.text.token_ids import pad_as_model_needs
from fastnn_client.processors.text.tokenizing import BatchTokenizer, flattened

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
        self._batch_tokenizer = BatchTokenizer(tokenizer)

    @property
    def batch_tokenizer(self) -> BatchTokenizer:
        """Tokenizes many texts at once with `tokenizer`."""
        if self._batch_tokenizer.tokenizer is not self.tokenizer:
            self._batch_tokenizer = BatchTokenizer(self.tokenizer)
        return self._batch_tokenizer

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
        tokenizer, config = cls.load_checkpoint(checkpoint, trust_remote_code)
        made = cls(tokenizer, **{**cls.saved_options(checkpoint, config, options), **options})
        pad_as_model_needs(made, config.to_dict(), made.max_length)
        return made

    @classmethod
    def load_checkpoint(
        cls, checkpoint: str | os.PathLike[str], trust_remote_code: bool
    ) -> tuple[Any, Any]:
        """The checkpoint's tokenizer and config."""
        return load_text_checkpoint(checkpoint, trust_remote_code)

    @classmethod
    def saved_options(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The constructor's arguments that the checkpoint gives."""
        return {}

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        if (model := fitted.served_model) and self.tokenizer is not None:
            require_tokenizer(model, self.tokenizer)
            fitted.max_length = min(self.max_length, fitted.fixed_width or self.max_length)
            pad_as_model_needs(fitted, model.config, fitted.max_length)
        return fitted

    def token_inputs(self, ids: Array, type_ids: Callable[[], Array]) -> dict[str, Array]:
        """The model's inputs for these ids. `type_ids` is called only if they are needed."""
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = type_ids()
        elif self.served_model and "token_type_ids" in self.served_model.inputs:
            inputs["token_type_ids"] = np.zeros_like(ids)  # as the model assumes without them
        return inputs

    def cut_rows(
        self, encodings: Sequence[Any], pieces: Sequence[Sequence[range]]
    ) -> dict[str, Array]:
        """The inputs of rows that each join some pieces of a tokenizer's result."""
        are_whole = sum(map(len, encodings)) == sum(map(len, chain.from_iterable(pieces)))

        def gathered(name: str) -> Array:
            if are_whole:
                return flattened([getattr(one, name) for one in encodings])[0]
            flat: list[int] = []
            for _, same in groupby(zip(encodings, pieces, strict=True), lambda row: id(row[0])):
                rows = list(same)
                values = getattr(rows[0][0], name)
                for piece in chain.from_iterable(own for _, own in rows):
                    flat += values[piece.start : piece.stop]
            return np.fromiter(flat, np.int64, len(flat))

        return self.token_inputs(gathered("ids"), lambda: gathered("type_ids"))

    def windows(self, tokens: int, room: int, overlap: int | None) -> Iterator[range]:
        """Overlapping ranges of at most `room` that cover `tokens`."""
        wanted = min(_USUAL_OVERLAP, self.max_length // 3) if overlap is None else overlap
        shared = min(wanted, room * 3 // 4)
        for start in range(0, max(tokens - shared, 1), room - shared):
            yield range(start, min(start + room, tokens))

    def per_token(
        self, output: Any, rows: Sequence[Row], rank: int
    ) -> tuple[NDArray[np.float32], list[slice]]:
        """An output with `rank` axes after the batch's, and where each row's tokens lie in it."""
        lengths = Rows.of(rows).lengths.tolist()
        longest = max(lengths)
        if output.ndim != rank + 1 or output.shape[1] < longest:
            raise InputError(
                f"{self.task} needs an output for each of its {longest} tokens, but the "
                f"model's has shape {list(output.shape[1:])}: is the model for another task?"
            )
        values, width = as_floats(output).numpy(), output.shape[1]
        left = self.padding_side == "left"
        places = [slice(width - n, width) if left else slice(0, n) for n in lengths]
        if np.isnan(values.sum()):  # which is harmless in the padding
            for own, place in zip(values, places, strict=True):
                refuse_nan(own[place])
        return values, places


def text_inputs(model: ServedModel) -> list[str]:
    """The inputs of a model that takes raw text and no ids, by the client's names for them."""
    inputs = model.inputs
    if "input_ids" in inputs:
        return []
    strings = [name for name, one in inputs.items() if one.datatype == "BYTES"]
    named = [name for name in ("text", "text_pair") if name in strings]
    others = [name for name in strings if name not in named and not inputs[name].optional]
    if named == ["text_pair"]:
        return others[:1] + named
    return (named + others)[:2] or strings[:1]


def refuse_raw_text_model(processor: Processor[Any]) -> None:
    """For a task that places the model's scores in the text."""
    if (model := processor.served_model) and text_inputs(model) and not processor._encodes_singly:
        raise InputError(
            f"model {model.name!r} takes raw text, but {processor.task} must tokenize here to "
            "place the model's scores in the text: name the model that takes input_ids"
        )


def check_widths(widths: Sequence[int]) -> tuple[int, ...]:
    """The option `pad_widths`, checked."""
    listed = isinstance(widths, Sequence) and not isinstance(widths, str)
    if not listed or not all(isinstance(width, int) and width > 0 for width in widths):
        raise InputError(f"pad_widths lists numbers of tokens, as [32, 64, 128], not {widths!r}")
    return tuple(widths)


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

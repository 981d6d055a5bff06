"""What text classification and embeddings share: a text goes into one row, cut to fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client.processors.base import Described, ResultT
from fastnn_client.processors.cells import clean_text
from fastnn_client.processors.examples import require_text
from fastnn_client.processors.rows import Row
from fastnn_client.processors.text.base import TextProcessor, text_inputs
from fastnn_client.processors.text.token_ids import (
    cut_before_separator,
    holds_ids,
    token_cells,
    unpadded,
)
from fastnn_client.processors.text.tokenizing import cut_to_fit, enough_ids

if TYPE_CHECKING:
    from typing_extensions import Self

_CHARACTERS_A_TOKEN = 4  # to size the requests of a model that tokenizes by itself


class WholeTextProcessor(TextProcessor[ResultT]):
    """Also takes examples that hold `input_ids`, and serves models that take raw text."""

    _text_inputs: Sequence[str] = ()

    def __init__(
        self, tokenizer: Any, *, max_length: int | None, pad_widths: Sequence[int]
    ) -> None:
        if tokenizer is None:
            self.tokenizer, self._text_inputs = None, ("text", "text_pair")
        else:
            super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)

    def for_model(self, client: Described) -> Self:
        fitted, spec = super().for_model(client), client.spec
        fitted._text_inputs = text_inputs(client)
        if fitted._text_inputs:
            fitted.pad_widths = ()
            if any(one.datatype == "BYTES" and one.shape[:1] == (1,) for one in spec.inputs):
                fitted.max_batch_rows = 1
        elif self.tokenizer is None:
            raise InputError(
                f"model {spec.name!r} takes {', '.join(map(str, spec.inputs))} and no raw text, so "
                "it needs a tokenizer: use from_pretrained(checkpoint), or --checkpoint"
            )
        return fitted

    def _text_rows(self, texts: Sequence[Sequence[str]]) -> list[Row]:
        """A row for each text or pair."""
        if self._text_inputs:
            return list(map(self._raw_row, texts))
        from_end = self.tokenizer.truncation_side == "left"
        flat = list(chain.from_iterable(texts))
        ids = enough_ids(self._ids, flat, self.max_length, from_end=from_end)
        if len(flat) == len(texts):
            grouped = [[own] for own in ids]
        else:
            remaining = iter(ids)
            grouped = [list(islice(remaining, len(own))) for own in texts]
        rooms = {count: self.max_length - own.special for count, own in self._templates.items()}
        long = [i for i, own in enumerate(grouped) if sum(map(len, own)) > rooms[len(own)]]
        for i in long:
            grouped[i] = cut_to_fit(grouped[i], rooms[len(grouped[i])], from_end=from_end)
        rows = self._rows(grouped)
        for i in long:
            rows[i].truncated = True
        return rows

    def _raw_row(self, texts: Sequence[str]) -> Row:
        names = self._text_inputs
        length = sum(map(len, texts)) // _CHARACTERS_A_TOKEN + 1
        if len(texts) <= len(names) and self._shapes.get(names[0]) != (2,):
            return Row(dict(zip(names, texts, strict=False)), length=length)
        if len(texts) == 2 and self._shapes.get(names[0]) == (2,):
            return Row({names[0]: np.array(texts, dtype=object)}, length=length)
        given, taken = ("a pair", "one text") if len(texts) == 2 else ("one text", "a pair")
        raise InputError(f"it has {given}, but the model takes {taken}, as {names[0]!r}")

    def _id_rows(self, examples: Sequence[Mapping[str, Any]]) -> list[Row]:
        """A row for each example that is tokenized already."""
        if self._text_inputs:
            raise InputError("it has only 'input_ids', but the model takes raw text")
        whole = unpadded(examples)
        limit = self.max_length
        kept = [cut_before_separator(o, limit) if len(o["input_ids"]) > limit else o for o in whole]
        rows = []
        for own, uncut in zip(kept, whole, strict=True):
            ids = own["input_ids"]
            inputs = {"input_ids": ids, "attention_mask": np.ones(len(ids), np.int64)}
            if self._sends_type_ids:
                inputs["token_type_ids"] = own.get("token_type_ids", np.zeros(len(ids), np.int64))
            rows.append(Row(inputs, truncated=own is not uncut))
        return rows

    def _show(self, example: Mapping[str, Any]) -> str:
        """The example's texts on one line."""
        if holds_ids(example):
            ids = np.ravel(example["input_ids"]).tolist()
            return str(self._backend.decode(ids))
        return " | ".join(read_texts(example))


def read_texts(example: Mapping[str, Any]) -> Sequence[str]:
    """An example's text and, if it has one, the pair. `text` may also hold both."""
    text, pair = example.get("text"), example.get("text_pair")
    if pair is None:
        if type(text) is str:
            return (text,)
        if isinstance(text, tuple | list) and len(text) == 2:
            example = {"text": text[0], "text_pair": (pair := text[1])}
    first = require_text(example, "text")
    return (first,) if pair is None else (first, require_text(example, "text_pair"))


def text_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The text and the pair of a file's row, or else its ids."""
    if "text" not in cells:
        return token_cells(cells)
    example = {"text": clean_text(cells["text"], "text")}
    if "text_pair" in cells:
        example["text_pair"] = clean_text(cells["text_pair"], "text_pair")
    return example

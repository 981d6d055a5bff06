"""What text classification and embeddings share: a text goes into one row, cut to fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn_client import InputError
from fastnn_client.processors.cells import clean_text
from fastnn_client.processors.examples import require_text
from fastnn_client.processors.rows import Array, Columns, Row
from fastnn_client.processors.scoring import ResultT
from fastnn_client.processors.text.base import TextProcessor, text_inputs
from fastnn_client.processors.text.token_ids import (
    BESIDE_IDS,
    holds_ids,
    keep_tokens,
    read_tokens,
    token_cells,
    tokens_that_fit,
)
from fastnn_client.processors.text.tokenizing import Texts, flattened

if TYPE_CHECKING:
    from typing_extensions import Self

_CHARACTERS_A_TOKEN = 4  # to size the requests of a model that tokenizes by itself


class WholeTextProcessor(TextProcessor[ResultT]):
    """Also takes examples that hold `input_ids`, and serves models that take raw text."""

    text_inputs: Sequence[str] = ()  # where the model takes raw text

    def __init__(
        self, tokenizer: Any, *, max_length: int | None, pad_widths: Sequence[int]
    ) -> None:
        if tokenizer is None:
            self.tokenizer, self.text_inputs = None, ("text", "text_pair")
        else:
            super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        fitted.text_inputs, spec = text_inputs(fitted.served_model), fitted.served_model.spec
        if fitted.text_inputs:
            fitted.pad_widths = ()
            if any(one.datatype == "BYTES" and one.shape[:1] == (1,) for one in spec.inputs):
                fitted.max_batch_rows = 1
        elif self.tokenizer is None:
            raise InputError(
                f"model {spec.name!r} takes {', '.join(map(str, spec.inputs))} and no raw text, so "
                "it needs a tokenizer: use from_pretrained(checkpoint), or --checkpoint"
            )
        return fitted

    def encode_texts(self, texts: Sequence[Texts], counts: Sequence[int] | None = None) -> Columns:
        """A row for each text or pair. `counts` is as for `Columns`."""
        if self.text_inputs:
            rows = iter(map(self._raw_row, texts))
            return Columns.of([list(islice(rows, count)) for count in counts or [1] * len(texts)])
        encodings, truncated = self.batch_tokenizer.cut(texts, self.max_length)
        ids, lengths = flattened([one.ids for one in encodings])
        inputs = self.token_inputs(ids, lambda: self._type_ids(encodings, texts, lengths))
        return Columns(inputs, lengths, truncated=truncated, counts=counts)

    def _type_ids(self, encodings: Sequence[Any], texts: Sequence[Texts], lengths: Array) -> Array:
        # Single texts all have the same pattern, and it is nearly always zeros.
        longest = int(lengths.argmax())
        if set(map(type, texts)) == {str} and not any(encodings[longest].type_ids):
            return np.zeros(lengths.sum(), np.int64)
        return flattened([one.type_ids for one in encodings])[0]

    def _raw_row(self, given: Texts) -> Row:
        names, texts = self.text_inputs, [given] if isinstance(given, str) else given
        declared = self.served_model.inputs[names[0]] if self.served_model else None
        takes_pairs = declared is not None and declared.shape[1:] == (2,)
        length = sum(map(len, texts)) // _CHARACTERS_A_TOKEN + 1
        if len(texts) <= len(names) and not takes_pairs:
            return Row(dict(zip(names, texts, strict=False)), length=length)
        if len(texts) == 2 and takes_pairs:
            return Row({names[0]: np.array(texts, dtype=object)}, length=length)
        held, taken = ("a pair", "one text") if len(texts) == 2 else ("one text", "a pair")
        raise InputError(f"it has {held}, but the model takes {taken}, as {names[0]!r}")

    def encode_ids(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        """A row for each example that is tokenized already, without what its mask hides."""
        if self.text_inputs:
            raise InputError("it has only 'input_ids', but the model takes raw text")
        given, lengths = read_tokens(examples, BESIDE_IDS)
        real = given.get("attention_mask", np.ones(lengths.sum())) != 0
        fitting, truncated = tokens_that_fit(lengths, real, self.max_length)
        tokens, lengths = keep_tokens(given, lengths, real & fitting)
        ids = tokens["input_ids"]
        inputs = self.token_inputs(ids, lambda: np.zeros_like(ids))
        inputs |= {
            name: tokens[name] for name in inputs.keys() & tokens.keys() & {"token_type_ids"}
        }
        return Columns(inputs, lengths, truncated=truncated)

    def show(self, example: Mapping[str, Any]) -> str:
        """The example's texts on one line."""
        if holds_ids(example):
            ids = np.ravel(example["input_ids"]).tolist()
            return self.batch_tokenizer.decode(ids)
        texts = read_texts(example)
        return texts if isinstance(texts, str) else " | ".join(texts)


def read_texts(example: Mapping[str, Any]) -> Texts:
    """An example's text, or its pair of texts. `text` may also hold both."""
    text, pair = example.get("text"), example.get("text_pair")
    if pair is None:
        if type(text) is str:
            return text
        if isinstance(text, tuple | list) and len(text) == 2:
            example = {"text": text[0], "text_pair": (pair := text[1])}
    first = require_text(example, "text")
    return first if pair is None else (first, require_text(example, "text_pair"))


def text_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The text and the pair of a file's row, or else its ids."""
    if "text" not in cells:
        return token_cells(cells)
    example = {"text": clean_text(cells["text"], "text")}
    if "text_pair" in cells:
        example["text_pair"] = clean_text(cells["text_pair"], "text_pair")
    return example

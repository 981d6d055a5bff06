"""Reading examples that hold `input_ids`, and padding ids as their model needs."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import groupby
from operator import iadd
from typing import Any

import numpy as np

from fastnn_client import InputError
from fastnn_client.processors.base import Processor
from fastnn_client.processors.cells import as_list
from fastnn_client.processors.examples import require
from fastnn_client.processors.rows import Array, Columns, as_array, edges_of

Encoder = Callable[[Sequence[Mapping[str, Any]]], Columns]

BESIDE_IDS = ("attention_mask", "token_type_ids")

_FIRST_WINDOW = "original_max_position_embeddings"
_LONG_ROPE_NOTE = "Each row was sent alone, as with LongRoPE a result depends on the longest row."


def holds_ids(example: Mapping[str, Any]) -> bool:
    """Whether it is tokenized already. An example that also has its text is read as text."""
    if example.get("input_ids") is None:
        return False
    return example.get("text") is None and example.get("tokens") is None


def by_kind(examples: Sequence[Mapping[str, Any]], of_ids: Encoder, of_text: Encoder) -> Columns:
    """Encode the examples that hold ids with one function, and the others with another."""
    runs = groupby(examples, holds_ids)
    return Columns.joined([(of_ids if ids else of_text)(list(run)) for ids, run in runs])


def read_tokens(
    examples: Sequence[Mapping[str, Any]], keys: Iterable[str]
) -> tuple[dict[str, Array], Array]:
    """`input_ids`, and those of `keys` that any example has, as flat arrays; and the lengths.

    An example without a mask or type ids gets what transformers assumes.
    """
    ids, lengths = flat_column("input_ids", [require(one, "input_ids") for one in examples])
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"'input_ids' must be a list of integers, not {ids.dtype}")
    columns = {"input_ids": ids}
    for key in keys:
        values = [example.get(key) for example in examples]
        if key in columns or all(value is None for value in values):
            continue
        usual = [int(key == "attention_mask")]
        filled = [
            usual * n if v is None else v for v, n in zip(values, lengths.tolist(), strict=True)
        ]
        columns[key], own = flat_column(key, filled)
        if len(odd := np.flatnonzero(own != lengths)):
            raise InputError(f"it has {lengths[odd[0]]} tokens, but {key!r} is [{own[odd[0]]}]")
    return columns, lengths


def flat_column(name: str, values: Sequence[Any]) -> tuple[Array, Array]:
    """One row of numbers for each example, as a new flat array; and the lengths."""
    if all(type(value) is list and value for value in values):
        with suppress(TypeError, OverflowError):  # `array` takes only integers, and is quick
            flat = np.frombuffer(array("q", reduce(iadd, values, [])), np.int64)
            return flat, np.fromiter(map(len, values), np.int64, len(values))
    arrays = [as_array(name, value) for value in values]
    for own in arrays:
        if not own.ndim or own.shape[:-1] not in ((), (1,)):  # return_tensors adds a batch axis
            raise InputError(
                f"{name!r} must be a list of integers, not {own.dtype} {list(own.shape)}"
            )
    filled = [own.reshape(-1) for own in arrays if own.size] or [np.zeros(0, np.int64)]
    return np.concatenate(filled), np.array([own.size for own in arrays], np.int64)


def keep_tokens(
    tokens: Mapping[str, Array], lengths: Array, kept: Array
) -> tuple[dict[str, Array], Array]:
    """The flat arrays with only the tokens that `kept` flags, and the lengths that are left."""
    if kept.all():
        return dict(tokens), lengths
    before = edges_of(kept)[edges_of(lengths)]
    return {name: flat[kept] for name, flat in tokens.items()}, np.diff(before)


def tokens_that_fit(lengths: Array, real: Array, max_length: int) -> tuple[Array, Array]:
    """Flags for the tokens to keep, and for the rows that lose a real one.

    A long row loses its padding first. It then keeps its first tokens, and its last, the separator.
    """
    long = np.flatnonzero(lengths > max_length)
    kept, truncated, edges = (
        np.ones(len(real), bool),
        np.zeros(len(lengths), bool),
        edges_of(lengths),
    )
    for row in long:
        own = kept[edges[row] : edges[row + 1]]
        own[:] = real[edges[row] : edges[row + 1]]
        lost = np.flatnonzero(own)[max_length - 1 : -1]
        own[lost], truncated[row] = False, len(lost) > 0
    return kept, truncated


def token_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The ids in a file's row, and what goes with them."""
    keys = ("input_ids", *BESIDE_IDS)
    return {key: as_list(cells[key], key) for key in keys if cells.get(key) is not None}


def pad_as_model_needs(
    processor: Processor[Any], config: Mapping[str, Any], max_length: int | None
) -> None:
    """Set the padding with which a row's result does not depend on its batch.

    A decoder may count positions from the first column, and a decoder's classifier finds the last
    token by the config's pad id, whatever the tokenizer's is. XLNet alone reads the last column.
    """
    if "model_type" not in config:
        return
    if config.get("summary_type") != "last":
        processor.padding_side = "right"
    text_config = {**config, **(config.get("text_config") or {})}
    pad_id = text_config.get("pad_token_id")
    if isinstance(pad_id, int) and 0 <= pad_id < (text_config.get("vocab_size") or pad_id + 1):
        processor.pad_values = {**processor.pad_values, "input_ids": pad_id}
    elif "pad_token_id" in text_config and classifies_sequences(config):
        processor.max_batch_rows, processor.pad_widths = 1, ()  # it would read the padding
    # Past its first window, LongRoPE scales the positions of every row in the batch.
    rope = text_config.get("rope_parameters") or text_config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "longrope":
        window = rope.get(_FIRST_WINDOW) or text_config.get(_FIRST_WINDOW) or 0
        if (max_length or math.inf) > window and _LONG_ROPE_NOTE not in processor.notes:
            processor.max_batch_rows, processor.pad_widths = 1, ()
            processor.notes += (_LONG_ROPE_NOTE,)


def classifies_sequences(config: Mapping[str, Any]) -> bool:
    return architecture_of(config).endswith("ForSequenceClassification")


def architecture_of(config: Mapping[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))

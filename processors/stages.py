"""Calling a processor's hooks for encoding and decoding, in whichever form it wrote them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastnn_client import InputError
from fastnn_client.processors.examples import blame
from fastnn_client.processors.outputs import as_one_row, require_batch_axis, split_outputs
from fastnn_client.processors.rows import Columns, Row

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor


def encode_examples(
    processor: Processor[Any], examples: Sequence[Any], indices: Sequence[int]
) -> Columns:
    """The rows of the examples at these positions. An error names the one that caused it."""
    try:
        given = list(map(processor.as_example, examples))
        singly = processor._encodes_singly
        encoded = list(map(processor.encode, given)) if singly else processor.encode_batch(given)
        _require_one_each("encode_batch", encoded, len(examples), "examples")
        columns = Columns.of(encoded)
    except InputError:
        if len(examples) == 1:
            with blame(examples[0], indices[0]):
                raise
        for example, index in zip(examples, indices, strict=True):
            encode_examples(processor, [example], [index])
        raise
    columns.number(indices)
    return columns


def decode_rows(
    processor: Processor[Any], outputs: Mapping[str, Any], rows: Sequence[Row]
) -> Sequence[Any]:
    """Each row's part of its example's result."""
    if len(rows) == 1 and 1 in (processor.batch_rows, processor.max_batch_rows):
        outputs = as_one_row(outputs)
    if processor._decodes_singly:
        return split_outputs(outputs, len(rows))
    require_batch_axis(outputs, len(rows))
    parts = processor.decode_batch(outputs, rows)
    _require_one_each("decode_batch", parts, len(rows), "rows")
    return parts


def decode_example(processor: Processor[Any], parts: Sequence[Any], rows: Sequence[Row]) -> Any:
    """An example's result, from the parts of its rows."""
    return (processor.decode if processor._decodes_singly else processor.join_rows)(parts, rows)


def part_is_result(processor: Processor[Any]) -> bool:
    """Whether an example of one row needs no `decode_example`."""
    return not processor._joins_rows


def _require_one_each(method: str, results: Sequence[Any], expected: int, noun: str) -> None:
    if len(results) != expected:
        raise InputError(f"{method} gave {len(results)} results for {expected} {noun}")

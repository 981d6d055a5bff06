"""Runs a processor's batch forms where they apply, and else its forms for one example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastnn_client._errors import InputError
from fastnn_client.processors.examples import blame
from fastnn_client.processors.rows import Batch, Row, require_batch_axis, split_outputs

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor


def overrides(processor: Processor[Any], name: str, other: str) -> bool:
    """Whether `name` is defined in a more specific place than `other`, and so knows better."""
    places = [vars(processor), *map(vars, type(processor).__mro__)]
    first = next(place for place in places if name in place or other in place)
    return other not in first


def redefines(kind: type[Processor[Any]], name: str) -> bool:
    """Whether a class has its own version of one of `Processor`'s methods."""
    return sum(name in vars(base) for base in kind.__mro__) > 1


def encode_examples(
    processor: Processor[Any], examples: Sequence[Any], indices: Sequence[int]
) -> list[list[Row]]:
    """The rows of each example. An error names the example that caused it."""
    if len(examples) > 1 and not overrides(processor, "encode", "encode_batch"):
        try:
            encoded = processor.encode_batch(list(map(processor.as_example, examples)))
            _require_one_each("encode_batch", encoded, len(examples), "examples")
            return list(map(_as_rows, encoded, indices))
        except InputError:
            for example, index in zip(examples, indices, strict=True):
                encode_example(processor, example, index)
            raise
    return [encode_example(processor, *pair) for pair in zip(examples, indices, strict=True)]


def encode_example(processor: Processor[Any], example: Any, index: int) -> list[Row]:
    with blame(example, index):
        example = processor.as_example(example)
        if overrides(processor, "encode_batch", "encode"):
            return _as_rows(processor.encode_batch([example])[0], index)
        return _as_rows(processor.encode(example), index)


def _as_rows(encoded: Any, index: int) -> list[Row]:
    if type(encoded) is Row:
        encoded.index = index
        return [encoded]
    if type(encoded) is list and len(encoded) == 1 and type(encoded[0]) is Row:
        encoded[0].index = index
        return encoded
    made = [encoded] if isinstance(encoded, Mapping) else list(encoded or ())
    if not made or not all(isinstance(row, Mapping) for row in made):
        raise InputError("encode must give a dict of inputs, or a list of such dicts")
    rows = [row if isinstance(row, Row) else Row(row) for row in made]
    for row in rows:
        row.index = index
    return rows


class Decoder:
    """Decodes in two steps: a batch into a part for each row, then an example's parts."""

    def __init__(self, processor: Processor[Any]) -> None:
        self._processor = processor
        self._batched = not overrides(processor, "decode", "decode_batch")

    def parts(self, outputs: Mapping[str, Any], batch: Batch) -> Sequence[Any]:
        if self._processor.max_batch_rows == 1 == len(batch.rows):
            outputs = as_one_row(outputs)
        if not self._batched:
            return split_outputs(outputs, len(batch.rows))
        require_batch_axis(outputs, len(batch.rows))
        parts = self._processor.decode_batch(outputs, batch.rows)
        _require_one_each("decode_batch", parts, len(batch.rows), "rows")
        return parts

    def result(self, parts: Sequence[Any], rows: Sequence[Row]) -> Any:
        if self._batched:
            return self._processor.join_rows(parts, rows)
        return self._processor.decode(parts, rows)


def as_one_row(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs for a single row, which some models give without a batch axis."""
    return {name: v if v.shape[:1] == (1,) else v[None] for name, v in outputs.items()}


def _require_one_each(method: str, results: Sequence[Any], expected: int, noun: str) -> None:
    if len(results) != expected:
        raise InputError(f"{method} gave {len(results)} results for {expected} {noun}")

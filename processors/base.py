"""The base class of every processor."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Protocol, TypeVar

import numpy as np
from torch.utils.data import DataLoader, Dataset

from fastnn_client._errors import InputError
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client.processors.dataset_rows import FormattedRow, frame_rows, is_instance
from fastnn_client.processors.file_columns import CellReader, FileColumns
from fastnn_client.processors.heads import ExportRecipe
from fastnn_client.processors.loading import (
    BatchLoader,
    RowDataset,
    RowStream,
    is_indexable,
)
from fastnn_client.processors.rows import Batch, Row, add_batch_axis, stack
from fastnn_client.processors.served_checkpoint import load_for_client
from fastnn_client.processors.stages import Decoder

if TYPE_CHECKING:
    from typing_extensions import Self

    from fastnn_client.metrics import Metric

ResultT = TypeVar("ResultT")


class Described(Protocol):
    """What a processor reads from a client."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def input_names(self) -> Mapping[str, str]: ...


@dataclass(frozen=True)
class Verdict:
    """How one result compares with its target, for the report.

    Attributes:
        input: The example, as text.
        expected: The target, as text.
        predicted: The result, as text.
        error: 0 where the result is right. The report lists the largest.
        confusion: Pairs of expected and predicted label names, to count in the confusion matrix.
    """

    input: str
    expected: str
    predicted: str
    error: float
    confusion: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Attachment:
    """A field of a prediction that is saved as a file of its own. The line holds its path."""

    suffix: str
    content: bytes


class RunFigures(Protocol):
    """Figures about a run that are no scores, such as token counts."""

    def update(self, results: Sequence[Any], /) -> None: ...

    def compute(self, seconds: float, /) -> dict[str, float]: ...


class Processor(Generic[ResultT]):
    """Turns examples into batches, and a model's outputs into results.

    A subclass writes `encode` and `decode`, or their faster forms `encode_batch` and
    `decode_batch`. Of each pair, the one that the lowest subclass defines is used. For `evaluate`,
    its examples hold a `label`, or it overrides `target`. Everything else is optional.

    Attributes:
        task: The task's name, for reports.
        bare_key: The key under which an example that is not a mapping is put, if any.
        single_row: A promise that every example is one row, so that counting needs no encoding.
        pad_values: The inputs that may be padded, each with its filler. Others must agree in shape.
        padding_side: Where the filler goes, `"right"` or `"left"`.
        pad_widths: The widths to which batches are padded, each to the least that holds it.
        batch_rows: The rows in a request of `predict` or `evaluate`. The default is only where a
            run starts, but a number that you set is never exceeded.
        batch_tokens: The tokens in such a request, padding included.
        max_batch_tokens: The most tokens, however fast larger requests would be.
        sent_as: How `predict` and `evaluate` send rows. With `request` they are padded into
            batches. With `generate` or `speak` each row is the keywords of one such call, and
            with `sequence` an example's rows are the steps of one sequence.
        file_columns: The columns that `read_row` takes. With `None`, an example is a file's
            whole row, by column name.
        export_recipe: How a checkpoint is served for the task.
    """

    task: ClassVar[str | None] = None
    bare_key: ClassVar[str | None] = None
    single_row: ClassVar[bool] = False
    pad_values: Mapping[str, float] = {}
    padding_side: str = "right"
    pad_widths: Sequence[int] = ()
    batch_rows: int = 64
    batch_tokens: int = 1024
    max_batch_tokens: int | None = None
    sent_as: Literal["request", "generate", "speak", "sequence"] = "request"
    file_columns: ClassVar[FileColumns | None] = None
    export_recipe: ClassVar[ExportRecipe] = ExportRecipe()
    _shapes: Mapping[str, tuple[int, ...]] = {}
    _max_batch_rows: int | None = None
    _matches_class_names: ClassVar[bool] = False

    @classmethod
    def from_pretrained(cls, checkpoint: str | os.PathLike[str], **options: Any) -> Self:
        """Build the processor from a Hub id or a checkpoint folder."""
        raise NotImplementedError(f"{cls.__name__} does not build from a checkpoint")

    @classmethod
    def from_client(
        cls, client: Described, *, checkpoint: str | os.PathLike[str] | None = None, **options: Any
    ) -> Self:
        """Build the processor from what the served version of an exported model records.

        Args:
            client: A client of a model that `fastnn export` wrote.
            checkpoint: Where the tokenizer or the image settings are, if not with the export.
            **options: As for `from_pretrained`.
        """
        return load_for_client(cls, client, checkpoint, **options).for_model(client)

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        """An example from a file's cells, by the roles in `file_columns`.

        `label` is among them only where the row has one that is wanted.
        """
        return dict(cells)

    @classmethod
    def options_for(cls, examples: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """The options that a labelled file calls for, unless the user gives others."""
        return {}

    def for_model(self, client: Described) -> Self:
        """A copy that pads to the model's sizes where those are fixed.

        `from_client`, `predict` and `evaluate` call it themselves.
        """
        ours = {theirs: name for name, theirs in client.input_names.items()}
        fitted = copy.copy(self)
        fitted._shapes = {ours.get(i.name, i.name): i.shape[1:] for i in client.spec.inputs}
        return fitted

    def _for_scoring(self, examples: Any) -> Self:
        """Itself, or a copy that has what scoring these examples needs."""
        return self

    def encode(self, example: Any) -> Mapping[str, Any] | Sequence[Mapping[str, Any]]:
        """One example as a row, or as a list of rows. A row is a dict of inputs, or a `Row`."""
        if type(self).encode_batch is Processor.encode_batch:
            raise NotImplementedError(f"{type(self).__name__} must define encode")
        encoded: Mapping[str, Any] | Sequence[Mapping[str, Any]] = self.encode_batch([example])[0]
        return encoded

    def encode_batch(self, examples: Sequence[Any]) -> Sequence[Any]:
        """What `encode` gives, for each of many examples."""
        return [self.encode(example) for example in examples]

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> ResultT:
        """One example's result, from its rows and the outputs of each, without a batch axis."""
        if type(self).decode_batch is Processor.decode_batch:
            raise NotImplementedError(f"{type(self).__name__} must define decode")
        batches = ({name: add_batch_axis(value) for name, value in own.items()} for own in outputs)
        parts = [self.decode_batch(own, [row])[0] for own, row in zip(batches, rows, strict=True)]
        return self.join_rows(parts, rows)

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> Sequence[Any]:
        """For each row of a batch, its example's result, or its part of that for `join_rows`."""
        raise NotImplementedError(f"{type(self).__name__} must define decode")

    def join_rows(self, parts: Sequence[Any], rows: Sequence[Row]) -> ResultT:
        """One example's result, from what `decode_batch` gave for each of its rows."""
        if len(parts) > 1:
            raise NotImplementedError(f"{type(self).__name__} makes several rows: define join_rows")
        result: ResultT = parts[0]
        return result

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        """Which of the model's outputs to ask for. A subclass that decodes anew gets them all."""
        return available

    def collate(self, rows: Sequence[Row]) -> Batch:
        """Pad and join rows. It serves as `collate_fn` for the dataset that `process` gives."""
        return self._collate(rows)

    def _collate(self, rows: Sequence[Row], besides: str | None = None) -> Batch:
        keys = rows[0].keys()
        for row in rows:
            if row.keys() != keys and row.keys() ^ keys != {besides}:
                raise InputError(
                    f"example {row.index} has the keys {sorted(row)}, "
                    f"but example {rows[0].index} has {sorted(rows[0])}"
                )
        left = self.padding_side == "left"
        batch = Batch()
        longest = max(rows, key=lambda row: row.length) if self.pad_widths else None
        for name in (key for key in keys if key != besides):
            values, shape = [row[name] for row in rows], self._shapes.get(name, ())
            if longest is not None and np.shape(longest[name]) == (longest.length,):
                shape = (self.padded_width(longest.length),)
            batch[name] = stack(name, values, self.pad_values.get(name), shape, left)
        batch.rows = rows
        return batch

    def process(self, examples: Iterable[Any] | Dataset[Any]) -> Dataset[Row]:
        """The examples as a dataset of unpadded rows: iterable if they are, else map-style."""
        examples = self.as_examples(examples)
        return (RowDataset if is_indexable(examples) else RowStream)(self, examples)

    def process_batch(
        self,
        examples: Iterable[Any] | Dataset[Any],
        mini_batch_size: int = 8,
        *,
        group_by_length: bool = False,
        num_workers: int = 0,
        multiprocessing_context: Any = None,
    ) -> DataLoader[Batch]:
        """The examples as a lazy DataLoader of padded batches, in the examples' order.

        Args:
            examples: Any iterable or dataset.
            mini_batch_size: The most rows in a batch. An example's windows stay together, so
                one with more windows than this makes a larger batch of its own.
            group_by_length: Put examples of like length together. `batch.indices` tells which.
            num_workers: How many processes encode.
            multiprocessing_context: As for a DataLoader.
        """
        if mini_batch_size < 1:
            raise InputError(f"mini_batch_size must be at least 1, not {mini_batch_size}")
        limit = self._max_batch_rows or type(self).max_batch_rows  # not one from batch_rows
        if isinstance(limit, int):
            mini_batch_size = min(mini_batch_size, limit)
        return BatchLoader(
            self,
            self.as_examples(examples),
            mini_batch_size,
            group_by_length,
            num_workers=num_workers,
            multiprocessing_context=multiprocessing_context,
        )

    def process_output_batch(self, outputs: Mapping[str, Any], batch: Batch) -> list[ResultT]:
        """One result for each example in `batch`, from the model's `outputs` for that batch."""
        if not isinstance(batch, Batch):
            raise InputError(
                "process_output_batch(outputs, batch) takes a batch from process_batch as its "
                f"second argument, not {type(batch).__name__}"
            )
        # A local model also gives such things as its cache.
        outputs = {name: value for name, value in outputs.items() if hasattr(value, "shape")}
        decoder = Decoder(self)
        pairs = zip(decoder.parts(outputs, batch), batch.rows, strict=True)
        examples = (list(group) for _, group in groupby(pairs, lambda pair: pair[1].index))
        return [decoder.result(*map(list, zip(*own, strict=True))) for own in examples]

    def target(self, example: Any) -> Any:
        """The right answer to an example. A missing or unknown label raises `InputError`."""
        if not isinstance(example, Mapping) or example.get("label") is None:
            raise InputError("it has no 'label' to score against")
        return example["label"]

    def default_metrics(self) -> dict[str, Metric]:
        """New accumulators for the task's usual scores."""
        return {}

    def metric_inputs(self, results: Sequence[ResultT], targets: Sequence[Any]) -> tuple[Any, Any]:
        """The two arguments of each metric's `update`, for some results and their targets."""
        return list(results), list(targets)

    def judge(self, example: Any, result: ResultT, target: Any) -> Verdict | None:
        """Compare a result with its target, for the worst errors and the confusion matrix."""
        return None

    def same_prediction(self, first: ResultT, second: ResultT) -> bool:
        """Whether two results say the same, their scores aside. `compare` counts these."""
        return bool(first == second)

    def run_figures(self) -> RunFigures | None:
        """A new accumulator of the report's figures that are no scores, if the task has any."""
        return None

    def prediction_fields(self, example: Any, result: ResultT) -> dict[str, Any]:
        """The keys of the example's line in a file of predictions, after its id or source."""
        if isinstance(result, Mapping):
            return dict(result)
        if is_dataclass(result):
            return {field.name: getattr(result, field.name) for field in fields(result)}
        return {"prediction": result}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> ResultT:
        """A result that can be scored, from the fields of a line that `fastnn predict` wrote."""
        raise InputError(
            "a line of `fastnn predict` does not hold all that scoring needs; write the file with "
            "`fastnn eval --predictions`"
        )

    def prediction_array(self, result: ResultT) -> Any:
        """The result's row in a `.npy` file."""
        if not hasattr(result, "__array__"):
            raise InputError(f"a {type(result).__name__} is no array, so it cannot go in a .npy")
        return result

    @property
    def fixed_width(self) -> int | None:
        """The number of tokens that the model insists on, if it does."""
        shape = self._shapes.get("input_ids", ())
        return shape[0] if len(shape) == 1 and shape[0] > 0 else None

    def padded_width(self, length: int) -> int:
        """The tokens in each row of a batch whose longest row has `length`."""
        if width := self.fixed_width:
            return max(width, length)
        if not self.pad_widths:
            return length
        widest = max(self.pad_widths)
        multiple = -(-length // widest) * widest
        width = min((own for own in self.pad_widths if own >= length), default=multiple)
        return max(length, min(width, getattr(self, "max_length", None) or width))

    @property
    def max_batch_rows(self) -> int | None:
        """The most rows in a request, however fast larger ones would be."""
        if self._max_batch_rows is not None:
            return self._max_batch_rows
        owner = next(place for place in (self, *type(self).__mro__) if "batch_rows" in vars(place))
        ours = isinstance(owner, type) and is_built_in(owner)
        return None if ours and self.batch_rows > 1 else self.batch_rows

    @max_batch_rows.setter
    def max_batch_rows(self, rows: int | None) -> None:
        self._max_batch_rows = rows

    def as_examples(self, examples: Any) -> Any:
        """What the caller gave, as a collection of examples."""
        if is_instance(examples, "pandas", "DataFrame", "Series"):
            return frame_rows(examples)
        if isinstance(examples, RowDataset | RowStream | BatchLoader):
            return examples.examples
        if isinstance(examples, DataLoader) and examples.batch_sampler is not None:
            raise InputError("a processor makes its own batches: give it the DataLoader's dataset")
        collection = isinstance(examples, Iterable) or is_indexable(examples)
        if not collection or isinstance(examples, str | bytes | Mapping):
            raise InputError(
                f"expected a list or another iterable of examples, not {type(examples).__name__}: "
                "put a single example in a list, and read a file with read_examples"
            )
        return examples

    def as_example(self, example: Any) -> Any:
        """An example as `encode`, `target` and `judge` get it."""
        kind = type(example)  # asking for Mapping takes longer than all the rest
        if kind is dict or self.bare_key is None:
            return example
        if kind is FormattedRow and self._matches_class_names:
            return example.named()
        is_mapping = kind is not str and isinstance(example, Mapping)
        return example if is_mapping else {self.bare_key: example}


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("fastnn_client.")


def check_widths(widths: Sequence[int]) -> tuple[int, ...]:
    """The option `pad_widths`, checked."""
    listed = isinstance(widths, Sequence) and not isinstance(widths, str)
    if not listed or not all(isinstance(width, int) and width > 0 for width in widths):
        raise InputError(f"pad_widths lists numbers of tokens, as [32, 64, 128], not {widths!r}")
    return tuple(widths)

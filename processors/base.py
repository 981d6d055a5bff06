"""The base class of every processor."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch.utils.data import DataLoader, Dataset

from fastnn_client import InputError, ServedModel
from fastnn_client.processors import building
from fastnn_client.processors.batches import Batch, pad_rows
from fastnn_client.processors.dataset_rows import frame_rows, is_indexable, is_instance
from fastnn_client.processors.file_hooks import FileHooks
from fastnn_client.processors.heads import Head
from fastnn_client.processors.loading import BatchLoader, RowDataset, RowStream
from fastnn_client.processors.outputs import add_batch_axis
from fastnn_client.processors.rows import Row, Rows
from fastnn_client.processors.scoring import ResultT, ScoringHooks
from fastnn_client.processors.stages import decode_example, decode_rows

if TYPE_CHECKING:
    from typing_extensions import Self


class Processor(ScoringHooks[ResultT], FileHooks[ResultT]):
    """Turns examples into batches, and a model's outputs into results.

    A run calls five hooks, in this order: `for_model`, `encode_batch`, `collate`, `decode_batch`
    and `join_rows`. A subclass needs only to encode and to decode, and may write `encode` and
    `decode` for one example in place of the batch forms. `ScoringHooks` and `FileHooks` are
    optional.

    Attributes:
        task: The task's name, for reports.
        head: The kind of export that serves it, which several tasks may share.
        bare_key: The key under which an example that is not a mapping is put, if any.
        single_row: A promise that every example is one row, so that counting needs no encoding.
        side_effect_free: A promise that its hooks may run in other processes unasked. A subclass
            must make it anew.
        sent_as: How a run sends rows. With `request` they are padded into batches. With
            `generate` or `speak` each row is the keywords of one such call, and with `sequence`
            an example's rows are the steps of one sequence.
        pad_values: The inputs that may be padded, each with its filler. Others must agree in shape.
        padding_side: Where the filler goes, `"right"` or `"left"`.
        pad_widths: The widths to which batches are padded, each to the least that holds it.
        batch_rows: The most rows in a run's request. Left out, the run finds a number.
        batch_tokens: The tokens in a run's request, padding included. Left out, likewise.
        max_batch_rows: The most rows that the model takes at once, also in `process_batch`.
        max_batch_tokens: The most tokens that a run may find for itself.
        served_model: The model that `for_model` fitted it to.
    """

    task: ClassVar[str | None] = None
    head: ClassVar[Head] = Head()
    bare_key: ClassVar[str | None] = None
    single_row: ClassVar[bool] = False
    side_effect_free: ClassVar[bool] = False
    sent_as: Literal["request", "generate", "speak", "sequence"] = "request"
    pad_values: Mapping[str, float] = {}
    padding_side: str = "right"
    pad_widths: Sequence[int] = ()
    batch_rows: int | None = None
    batch_tokens: int | None = None
    max_batch_rows: int | None = None
    max_batch_tokens: int | None = None
    served_model: ServedModel | None = None

    _encodes_singly: ClassVar[bool] = False
    _decodes_singly: ClassVar[bool] = False
    _joins_rows: ClassVar[bool] = False
    _reads_checkpoints: ClassVar[bool] = False
    _origin: building.Origin | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Settle once which of a hook's two forms counts: the one in the lowest subclass."""
        super().__init_subclass__(**keywords)

        def lowest(*names: str) -> set[str]:
            return next(filter(None, (vars(kind).keys() & names for kind in cls.__mro__)))

        cls._encodes_singly = lowest("encode", "encode_batch") == {"encode"}
        cls._decodes_singly = lowest("decode", "decode_batch") == {"decode"}
        cls._joins_rows = cls._decodes_singly or cls.join_rows is not Processor.join_rows
        cls.side_effect_free = vars(cls).get("side_effect_free", False)
        if "outputs_read" not in lowest("decode", "decode_batch", "outputs_read"):
            cls.outputs_read = Processor.outputs_read  # type: ignore[method-assign]
        if isinstance(own := vars(cls).get("from_pretrained"), classmethod):
            cls.from_pretrained = classmethod(_keeping_options(own.__func__))  # type: ignore
            cls._reads_checkpoints = True

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        made = super().__new__(cls)
        names = _parameter_names(cls) if arguments else ()
        given = dict(zip(names, arguments, strict=False)) | keywords
        # A tokenizer and its like belong to one checkpoint, and are no option for another.
        made.options_given = {
            k: v
            for k, v in given.items()
            if not (hasattr(v, "save_pretrained") or isinstance(v, Processor))
        }
        return made

    @classmethod
    def from_pretrained(cls, checkpoint: str | os.PathLike[str], **options: Any) -> Self:
        """Build the processor from a checkpoint. No weights are loaded.

        Args:
            checkpoint: A Hub id or a folder.
            **options: The constructor's, which override the checkpoint's settings, and
                `trust_remote_code`.

        Raises:
            InputError: The checkpoint cannot be read, or an option is wrong.
        """
        raise NotImplementedError(f"{cls.__name__} does not build from a checkpoint")

    @classmethod
    def from_client(
        cls, client: Any, *, checkpoint: str | os.PathLike[str] | None = None, **options: Any
    ) -> Self:
        """Build the processor for the version that answers, with its tokenizer and labels.

        Given another version later, a run builds it anew with the same options.

        Args:
            client: A client of the model, or a `ServedModel`.
            checkpoint: Where the tokenizer or the image settings are, if the server lacks them.
            **options: As for `from_pretrained`.

        Raises:
            InputError: The model is for another task, or its tokenizer cannot be had.
        """
        return building.build_processor(cls, client, checkpoint, options)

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

        Raises:
            InputError: An example is bad. The message names it.
        """
        if mini_batch_size < 1:
            raise InputError(f"mini_batch_size must be at least 1, not {mini_batch_size}")
        return BatchLoader(
            self,
            self.as_examples(examples),
            min(mini_batch_size, self.max_batch_rows or mini_batch_size),
            group_by_length,
            num_workers=num_workers,
            multiprocessing_context=multiprocessing_context,
        )

    def process_output_batch(self, outputs: Mapping[str, Any], batch: Batch) -> list[ResultT]:
        """Decode a model's outputs, with the labels of the version that gave them.

        Args:
            outputs: What `client.request(batch)` or a local model gave.
            batch: A batch of `process_batch` or `collate`.

        Returns:
            One result for each example in the batch.

        Raises:
            InputError: The outputs do not fit, or that version needs its inputs made otherwise.
        """
        if not isinstance(batch, Batch):
            raise InputError(
                "process_output_batch(outputs, batch) takes a batch from process_batch as its "
                f"second argument, not {type(batch).__name__}"
            )
        decoder = building.decoder_for(self, outputs)
        # A local model also gives such things as its cache.
        outputs = {name: value for name, value in outputs.items() if hasattr(value, "shape")}
        pairs = zip(decode_rows(decoder, outputs, batch.rows), batch.rows, strict=True)
        examples = (list(group) for _, group in groupby(pairs, lambda pair: pair[1].index))
        return [decode_example(decoder, *map(list, zip(*own, strict=True))) for own in examples]

    def for_model(self, client: Any) -> Self:
        """A copy that fits a served model: it pads to the sizes that the model fixes.

        `from_client` and every run call it. An override starts with `super().for_model(client)`,
        and reads that copy's `served_model`.
        """
        fitted = copy.copy(self)
        fitted.served_model = ServedModel.of(client)
        return fitted

    def encode_batch(self, examples: Sequence[Any]) -> Sequence[Any]:
        """A row, or a list of rows, for each example; or all of them as `Columns`."""
        return [self.encode(example) for example in examples]

    def collate(self, rows: Sequence[Row]) -> Batch:
        """Pad and join rows. It serves as `collate_fn` for the dataset that `process` gives."""
        own = Rows.of(rows)
        inputs = self.served_model.inputs if self.served_model else {}
        shapes = {name: declared.shape[1:] for name, declared in inputs.items()}
        width = self.padded_width(int(own.lengths.max()))
        fillers = {"labels": -100, **self.pad_values}  # which transformers does not score
        return pad_rows(own, fillers, shapes, width, self.padding_side == "left")

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> Sequence[Any]:
        """For each row of a batch, its example's result, or its part of that for `join_rows`."""
        raise NotImplementedError(f"{type(self).__name__} must define decode")

    def join_rows(self, parts: Sequence[Any], rows: Sequence[Row]) -> ResultT:
        """One example's result, from what `decode_batch` gave for each of its rows."""
        if len(parts) > 1:
            raise NotImplementedError(f"{type(self).__name__} makes several rows: define join_rows")
        result: ResultT = parts[0]
        return result

    def encode(self, example: Any) -> Mapping[str, Any] | Sequence[Mapping[str, Any]]:
        """One example as a row, or as a list of rows. A row is a dict of inputs, or a `Row`."""
        if type(self).encode_batch is Processor.encode_batch:
            raise NotImplementedError(f"{type(self).__name__} must define encode")
        encoded: Mapping[str, Any] | Sequence[Mapping[str, Any]] = self.encode_batch([example])[0]
        return encoded

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> ResultT:
        """One example's result, from its rows and the outputs of each, without a batch axis."""
        batches = ({name: add_batch_axis(value) for name, value in own.items()} for own in outputs)
        parts = [self.decode_batch(own, [row])[0] for own, row in zip(batches, rows, strict=True)]
        return self.join_rows(parts, rows)

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        """Which of the model's outputs to ask for. A subclass that decodes anew gets them all."""
        return available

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
        is_mapping = kind is not str and isinstance(example, Mapping)
        return example if is_mapping else {self.bare_key: example}

    @property
    def fixed_width(self) -> int | None:
        """The number of tokens that the model insists on, if it does."""
        declared = self.served_model.inputs.get("input_ids") if self.served_model else None
        shape = declared.shape[1:] if declared else ()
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


def _parameter_names(kind: type[Any]) -> list[str]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def _keeping_options(from_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """The constructor also gets the checkpoint's settings, so only this call shows the user's."""

    @wraps(from_pretrained)
    def build(cls: type[Any], /, *arguments: Any, **options: Any) -> Any:
        made = from_pretrained(cls, *arguments, **options)
        made.options_given = {
            name: value for name, value in options.items() if name != "checkpoint"
        }
        return made

    return build

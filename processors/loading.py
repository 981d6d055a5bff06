"""The datasets and the DataLoader that a processor gives."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fastnn_client.processors.batches import Batch
from fastnn_client.processors.dataset_rows import (
    chunks,
    count,
    dataset_row,
    is_instance,
    iterate,
)
from fastnn_client.processors.rows import Row
from fastnn_client.processors.stages import encode_examples

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor

T = TypeVar("T")

_BATCHES_SORTED_TOGETHER = 128
_ENCODED_TOGETHER = 256


class RowStream(IterableDataset[Row]):
    """The rows of examples that can only be iterated."""

    def __init__(self, processor: "Processor[Any]", examples: Any) -> None:
        self.processor, self.examples = processor, examples

    def __iter__(self) -> Iterator[Row]:
        numbered: Iterable[tuple[int, Any]] = enumerate(iterate(self.examples))
        worker = get_worker_info()
        # By torch's convention an IterableDataset shares itself out between workers.
        if worker and not isinstance(self.examples, IterableDataset):
            numbered = islice(numbered, worker.id, None, worker.num_workers)
        for index, example in numbered:
            yield from encode_examples(self.processor, [example], [index]).objects()


class RowDataset(Dataset[Row]):
    """The rows of indexable examples, made on demand where each example is one row."""

    def __init__(self, processor: "Processor[Any]", examples: Any) -> None:
        self.processor, self.examples = processor, examples
        self._rows: list[Row] | None = None
        if not processor.single_row:
            encoded = map(
                _Encoder(processor, None).__getitem__, _Chunks(examples, _ENCODED_TOGETHER)
            )
            self._rows = [row for chunk in encoded for rows in chunk for row in rows]

    def __len__(self) -> int:
        return len(self.examples if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> Row:
        if self._rows is not None:
            return self._rows[index]
        index = range(len(self))[index]
        named = is_instance(self.examples, "datasets", "Dataset")
        example = dataset_row(self.examples, index) if named else self.examples[index]
        return encode_examples(self.processor, [example], [index]).objects()[0]


class _Chunks:
    """A sampler of whole examples.

    A sampler runs in the main process, so any iterable is read once and in order, however many
    workers encode it.
    """

    def __init__(self, examples: Any, size: int) -> None:
        self.examples, self.size = examples, size

    def __iter__(self) -> Iterator[list[tuple[int, Any]]]:
        return chunks(enumerate(iterate(self.examples)), self.size)


class _Encoder(Dataset[list[list[Row]]]):
    def __init__(self, processor: "Processor[Any]", length: int | None) -> None:
        self.processor, self.length = processor, length

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("these examples have no length")
        return self.length

    def __getitem__(self, chunk: Any) -> list[list[Row]]:
        indices, examples = zip(*chunk, strict=True)
        columns = encode_examples(self.processor, examples, indices)
        return [list(columns.rows_of(number)) for number in range(len(columns))]


class BatchLoader(DataLoader[Batch]):
    """A DataLoader whose workers encode, and whose batches hold whole examples."""

    def __init__(
        self, processor: "Processor[Any]", examples: Any, rows: int, grouped: bool, **options: Any
    ) -> None:
        encoder: Any = _Encoder(processor, count(examples))
        sampler = _Chunks(examples, rows)
        super().__init__(encoder, batch_size=None, sampler=sampler, collate_fn=list, **options)
        self.processor, self.examples = processor, examples
        self.mini_batch_size, self._grouped = rows, grouped
        self._length: int | None = None

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for run in self._runs():
            yield self.processor.collate(list(chain.from_iterable(run)))

    def __len__(self) -> int:
        examples = len(self.dataset)  # type: ignore[arg-type]
        if self.processor.single_row:
            return math.ceil(examples / self.mini_batch_size)
        if self._length is None:
            self._length = sum(1 for _ in self._runs())
        return self._length

    def _runs(self) -> Iterator[list[list[Row]]]:
        encoded: Iterable[list[Row]] = chain.from_iterable(super().__iter__())
        if self._grouped:
            encoded = chain.from_iterable(
                sorted(chunk, key=lambda rows: max(row.length for row in rows))
                for chunk in chunks(encoded, self.mini_batch_size * _BATCHES_SORTED_TOGETHER)
            )
        return _pack(encoded, lambda run: sum(map(len, run)) <= self.mini_batch_size)


def _pack(items: Iterable[T], fits: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """Cut `items` into runs, each as long as `fits` allows. An item too large alone goes alone."""
    run: list[T] = []
    for item in items:
        run.append(item)
        if len(run) > 1 and not fits(run):
            yield run[:-1]
            run = [item]
    if run:
        yield run

"""From examples to results, in the examples' order."""

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._evaluation.batching import Budget, group
from fastnn_client._evaluation.requests import Requests, require_blocking
from fastnn_client._values.errors import InputError
from fastnn_client.processors._shared.base import Processor
from fastnn_client.processors._shared.batches import Batch, Row, split_outputs
from fastnn_client.processors._shared.example_errors import LABEL_KEYS, blame, name_example
from fastnn_client.processors._shared.stages import encode_example

_NAMED_EXAMPLES = 8
_MOST_IN_FLIGHT = 32


def _usual_concurrency(client: FastNNClient) -> int:
    """For each instance, one request that runs and one that waits.

    Triton's dynamic batcher cannot join a third of another length, and spins while it holds one.
    """
    replicas = 1 if isinstance(client.url, str) else len(client.url)
    return min(2 * client.spec.instances * replicas, _MOST_IN_FLIGHT)


@dataclass
class Item:
    """An example on its way."""

    index: int
    example: Any
    rows: list[Row]
    target: Any = None
    truncated: bool = False
    outputs: dict[int, Any] = field(default_factory=dict)  # by the id of the row
    result: Any = None
    done: bool = False


class Pipeline:
    """Encodes, sends and decodes in one thread, overlapped with the requests in flight."""

    def __init__(
        self,
        client: FastNNClient,
        processor: Processor[Any],
        *,
        concurrency: int | None = None,
        batch_tokens: int | None = None,
        output: str | None = None,
    ) -> None:
        require_blocking(client)
        if not isinstance(processor, Processor):
            raise InputError(
                f"expected a processor after the examples, not {type(processor).__name__}"
            )
        self.processor = processor.for_model(client)
        in_flight = _usual_concurrency(client) if concurrency is None else concurrency
        self.requests = Requests(client, in_flight, output)
        self._budget = Budget.of(client.spec, self.processor, batch_tokens)
        # A processor with its own process_output_batch decodes here as it does by hand. That
        # takes whole examples, which a batch is only sure to hold if each is one row.
        overridden = type(processor).process_output_batch is not Processor.process_output_batch
        self._decodes_batches = overridden and processor.single_row
        self._open: OrderedDict[int, Item] = OrderedDict()

    def run(
        self,
        examples: Iterable[tuple[int, Any]],
        advance: Callable[[int], None],
        *,
        labelled: bool = False,
    ) -> Generator[Item, None, None]:
        """Each numbered example with its result, in order.

        With `labelled`, targets are read too and a bad example ends the run at once. Without,
        every example before a bad one still gets its result.
        """
        held_back: list[Exception] = []

        def encoded() -> Iterator[list[Row]]:
            try:
                yield from (self._admit(index, example, labelled) for index, example in examples)
            except Exception as error:
                if labelled:
                    raise
                held_back.append(error)

        batches = map(self._collate, group(encoded(), self._budget))
        with closing(self.requests.send(batches, self._describe)) as replies:
            for outputs, (batch, rows) in replies:
                advance(sum(map(self._receive, rows, self.split(outputs, batch))))
                while self._open and next(iter(self._open.values())).done:
                    yield self._open.popitem(last=False)[1]
        if held_back:
            raise held_back[0]

    def split(self, outputs: Mapping[str, Any], batch: Batch) -> Sequence[Any]:
        """What `decode` gets for each row of the batch."""
        if self._decodes_batches:
            return self.processor.process_output_batch(outputs, batch)
        return split_outputs(outputs, len(batch.rows))

    def decode(self, outputs: Sequence[Any], rows: Sequence[Row]) -> Any:
        return outputs[0] if self._decodes_batches else self.processor.decode(outputs, rows)

    def _admit(self, index: int, example: Any, labelled: bool) -> list[Row]:
        rows = encode_example(self.processor, example, index)
        item = Item(index, example, rows, truncated=any(row.truncated for row in rows))
        if labelled:
            with blame(example, index):
                item.target = self.processor.target(self.processor.as_example(example))
        self._open[index] = item
        return rows

    def _collate(self, rows: list[Row]) -> tuple[Mapping[str, Any], tuple[Batch, list[Row]]]:
        # A model with a fixed number of rows gets the last one repeated.
        batch = self.processor.collate(rows + rows[-1:] * (self._budget.exact_rows - len(rows)))
        for key in LABEL_KEYS:
            batch.pop(key, None)
        return batch, (batch, rows)

    def _receive(self, row: Row, outputs: Any) -> bool:
        """Take one row's outputs, and say whether its example is now done."""
        item = self._open[row.index]
        item.outputs[id(row)] = outputs
        if len(item.outputs) == len(item.rows):
            with blame(item.example, item.index):
                item.result = self.decode([item.outputs[id(own)] for own in item.rows], item.rows)
            item.rows, item.outputs, item.done = [], {}, True
        return item.done

    def _describe(self, note: tuple[Batch, list[Row]]) -> str:
        indices = sorted({row.index for row in note[1]})
        names = [name_example(self._open[i].example, i) for i in indices[:_NAMED_EXAMPLES]]
        more = f" and {len(indices) - len(names)} more" if len(indices) > len(names) else ""
        return f"the request for {'; '.join(names)}{more} failed"

"""From examples to results, a batch at a time and in the examples' order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._runs.batching import Batcher, Budget, Group, nbytes
from fastnn_client._runs.dispatch import Answer, Job, prepare
from fastnn_client._runs.garbage_collection import timed_collections
from fastnn_client._runs.sender import Sender, pin_version, require_blocking
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import blame, name_example
from fastnn_client.processors.loading import for_scoring
from fastnn_client.processors.rows import Batch, Row
from fastnn_client.processors.stages import (
    Decoder,
    as_one_row,
    encode_example,
    encode_examples,
    overrides,
)

Numbered = Iterable[tuple[int, Any]]

_NAMED_EXAMPLES = 8
_ENCODED_TOGETHER = 512
_STREAMS_AT_FIRST = 4


class Item:
    """An example on its way. It is done once `rows` is empty."""

    __slots__ = ("example", "index", "parts", "result", "rows", "target", "truncated")

    def __init__(self, index: int, example: Any, rows: list[Row]) -> None:
        self.index, self.example, self.rows = index, example, rows
        self.truncated = rows[0].truncated or (len(rows) > 1 and any(r.truncated for r in rows))
        self.parts: dict[int, Any] | None = None if len(rows) == 1 else {}  # by the id of the row
        self.target: Any = None
        self.result: Any = None


class Pipeline:
    """Encodes, sends and decodes in one thread, overlapped with the calls in flight.

    `scored` are the examples of an evaluation. The other arguments are as for `evaluate`.
    """

    def __init__(
        self,
        client: FastNNClient,
        processor: Processor[Any],
        *,
        concurrency: int | None = None,
        batch_tokens: int | None = None,
        output: str | None = None,
        scored: Any = None,
    ) -> None:
        require_blocking(client)
        if not isinstance(processor, Processor):
            raise InputError(
                f"expected a processor after the examples, not {type(processor).__name__}"
            )
        version = pin_version(client)  # first, so that the processor sees the one that will answer
        processor = processor.for_model(client)
        if scored is not None:
            processor = for_scoring(processor, processor.as_examples(scored))
        self.processor = processor
        self.budget = Budget.of(client.spec, processor, batch_tokens)
        self._batches = processor.sent_as == "request"
        # A processor with its own process_output_batch decodes here as it does by hand. That
        # takes whole examples, which a batch is only sure to hold if each is one row.
        own = type(processor).process_output_batch is not Processor.process_output_batch
        self._decodes_examples = own and processor.single_row and self._batches
        self._decoder = Decoder(processor)
        self.sender = Sender(
            client,
            version,
            concurrency,
            self._outputs(client) if output is None else [output],
            least=1 if self._batches else _STREAMS_AT_FIRST,
            sized=self._batches and not self.budget.fixed,
        )
        self._has_tokens = False
        self._open: dict[int, Item] = {}
        self._order: deque[Item] = deque()

    def run(
        self,
        examples: Numbered,
        advance: Callable[[int], None],
        *,
        labelled: bool = False,
        drain: bool = True,
    ) -> Generator[list[Item], None, None]:
        """The numbered examples with their results, in order, as many at a time as are ready.

        With `labelled`, targets are read too. With `drain`, a bad example raises after the
        results of all those before it, and otherwise at once.
        """
        remaining = iter(examples)
        faults: list[Exception] = []

        def read(count: int) -> list[Row]:
            chunk: list[tuple[int, Any]] = []
            try:
                chunk.extend(islice(() if faults else remaining, min(count, _ENCODED_TOGETHER)))
            except Exception as error:  # the chunk keeps the examples before it
                faults.append(error)
            rows = self._admit(chunk, labelled, faults) if chunk else []
            if faults and not drain:
                self.sender.stop()
            return rows

        batcher = Batcher(read, self.budget, lambda: self.sender.pacer.scale)
        jobs = map(self._job, batcher if self._batches else self._singly(read))
        answers = self.sender.send(jobs, self._describe, self._halve)
        with timed_collections() as collect_if_due, closing(answers):
            for job, answer in answers:
                if self._batches:
                    batcher.reply_bytes = nbytes(answer.outputs) / len(job.rows)
                advance(self._receive(job.rows, self._parts(job, answer)))
                collect_if_due()
                ready = []
                while self._order and not self._order[0].rows:
                    ready.append(self._order.popleft())
                if ready:
                    yield ready
        if faults:
            raise faults[0]

    def settled_size(self) -> dict[str, Any]:
        """The most rows and tokens in a request, as the pacing stands."""
        if not self._batches:
            return {}
        scale, budget = self.sender.pacer.settled[0], self.budget
        tokens = int(min(budget.tokens * scale, budget.most_tokens)) if self._has_tokens else None
        return {"batch_rows": budget.rows_at(scale, int(self._has_tokens)), "batch_tokens": tokens}

    def split(self, outputs: Mapping[str, Any], batch: Batch) -> Sequence[Any]:
        """Each row's part of its example's result."""
        if self._decodes_examples:
            return self.processor.process_output_batch(outputs, batch)
        return self._decoder.parts(outputs, batch)

    def join(self, parts: Sequence[Any], rows: Sequence[Row]) -> Any:
        """An example's result, from the parts of its rows."""
        if self.processor.sent_as in ("generate", "speak"):
            return self.processor.decode(parts, rows)
        return parts[0] if self._decodes_examples else self._decoder.result(parts, rows)

    def _outputs(self, client: FastNNClient) -> Sequence[str] | None:
        """The outputs that the processor reads, unless a subclass may read others."""
        decoders = "decode", "decode_batch", "process_output_batch"
        if any(overrides(self.processor, name, "outputs_read") for name in decoders):
            return None
        ours = {theirs: name for name, theirs in client.output_names.items()}
        available = [ours.get(output.name, output.name) for output in client.spec.outputs]
        wanted = list(self.processor.outputs_read(available))
        return wanted if 0 < len(wanted) < len(available) else None

    def _admit(
        self, chunk: list[tuple[int, Any]], labelled: bool, faults: list[Exception]
    ) -> list[Row]:
        """Encode examples, up to the first bad one, whose error goes to the front of `faults`."""
        processor = self.processor
        indices, examples = zip(*chunk, strict=True)
        try:
            items = list(
                map(Item, indices, examples, encode_examples(processor, examples, indices))
            )
            for item in items if labelled else ():
                item.target = processor.target(processor.as_example(item.example))
        except Exception:
            items = []
            try:
                for index, example in chunk:
                    item = Item(index, example, encode_example(processor, example, index))
                    item.target = read_target(processor, example, index) if labelled else None
                    items.append(item)
            except Exception as named:
                error = named
            else:
                items = []  # no one example is at fault
            faults.insert(0, error)
        self._open.update(zip(indices, items, strict=False))
        self._order += items
        return [row for item in items for row in item.rows]

    def _singly(self, read: Callable[[int], list[Row]]) -> Iterator[Group]:
        """A stream for each row, or a sequence for each example."""
        while rows := read(1):
            if self.processor.sent_as == "sequence":
                yield Group(rows)
            else:
                yield from (Group([row]) for row in rows)

    def _job(self, group: Group) -> Job:
        job = prepare(self.processor, group.rows, self.budget.exact_rows)
        if not self._batches:
            return job
        self._has_tokens |= group.rows[0].length > 0
        return job._replace(size=self.budget.size(group.rows), could_grow=group.could_grow)

    def _halve(self, job: Job) -> list[Job]:
        if not self._batches or self.budget.fixed or len(job.rows) == 1:
            return []
        rows, half = list(job.rows), len(job.rows) // 2
        return [self._job(Group(own)) for own in (rows[:half], rows[half:])]

    def _parts(self, job: Job, answer: Answer) -> Sequence[Any]:
        if self._batches:
            return self._split_or_blame(answer.outputs, job.payload)
        if job.sent_as == "sequence":
            steps = zip(answer.outputs, job.payload, strict=True)
            return [self._split_or_blame(as_one_row(outputs), batch)[0] for outputs, batch in steps]
        return [answer.outputs]

    def _split_or_blame(self, outputs: Mapping[str, Any], batch: Batch) -> Sequence[Any]:
        try:
            return self.split(outputs, batch)
        except InputError:
            if self._decodes_examples or any(
                v.shape[:1] != (len(batch.rows),) for v in outputs.values()
            ):
                raise
            for number, row in sorted(enumerate(batch.rows), key=lambda pair: pair[1].index):
                alone = Batch()
                alone.rows = [row]
                own = {name: value[number : number + 1] for name, value in outputs.items()}
                with blame(self._open[row.index].example, row.index):
                    self._decoder.parts(own, alone)
            raise

    def _receive(self, rows: Sequence[Row], parts: Sequence[Any]) -> int:
        """Take each row's part, and count the examples that are now done."""
        before = len(self._open)
        for row, part in zip(rows, parts, strict=False):  # repeated rows have parts too
            item = self._open[row.index]
            own = [part]
            if item.parts is not None:
                item.parts[id(row)] = part
                if len(item.parts) < len(item.rows):
                    continue
                own = [item.parts[id(each)] for each in item.rows]
            try:
                item.result = self.join(own, item.rows)
            except InputError:
                with blame(item.example, item.index):
                    raise
            item.rows, item.parts = [], None
            del self._open[row.index]
        return before - len(self._open)

    def _describe(self, job: Job) -> str:
        indices = sorted({row.index for row in job.rows})
        names = [name_example(self._open[i].example, i) for i in indices[:_NAMED_EXAMPLES]]
        more = f" and {len(indices) - len(names)} more" if len(indices) > len(names) else ""
        return f"the request for {'; '.join(names)}{more} failed"


def read_target(processor: Processor[Any], example: Any, index: int) -> Any:
    with blame(example, index):
        return processor.target(processor.as_example(example))

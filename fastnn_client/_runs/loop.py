"""The run loop: read, encode, send, decode. Everything that runs examples consumes it."""

import asyncio
import copy
import sys
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple, TypeVar

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._clients.session import Session
from fastnn_client._errors import InputError
from fastnn_client._protocol.call_options import CallOptions
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._runs.batching import Batcher, Block, Budget, Window
from fastnn_client._runs.callers import CALLERS, Answer
from fastnn_client._runs.sender import Job, Sender
from fastnn_client._runs.source import Source
from fastnn_client._transports.waiting import run_blocking
from fastnn_client.processors.base import Processor
from fastnn_client.processors.building import fit_processor
from fastnn_client.processors.examples import blame
from fastnn_client.processors.loading import BatchLoader
from fastnn_client.processors.rows import Row
from fastnn_client.processors.stages import (
    decode_example,
    decode_rows,
    part_is_result,
)

T = TypeVar("T")
Numbered = Iterable[tuple[int, Any]]


class Pace(NamedTuple):
    """What the user chose of a run's pace. The run finds the rest."""

    concurrency: int | None = None
    batch_tokens: int | None = None
    workers: int | None = None


class Run:
    """Takes examples through one version of a model.

    Args:
        client: A client of either kind.
        session: Its session for this process or event loop.
        model: The version that answers.
        processor: One that is fitted to that version.
        pace: The user's choices.
        options: The `CallOptions` of every request.

    Attributes:
        in_threads: Whether the work between requests leaves the event loop.
        joins_rows: Whether every example goes through `decode_example`.
    """

    def __init__(
        self,
        client: Any,
        session: Session,
        model: ServedModel,
        processor: Processor[Any],
        pace: Pace,
        options: CallOptions,
    ) -> None:
        self.client, self.model, self.processor = client, model, processor
        self.pace, self.options = pace, options
        available = list(model.outputs)
        wanted = list(processor.outputs_read(available))
        read: CallOptions = {"outputs": wanted if 0 < len(wanted) < len(available) else None}
        self.budget = Budget(model, processor, pace.batch_tokens)
        self.caller = CALLERS[processor.sent_as](session, processor, self.budget.exact_rows)
        call = client._call({**read, **options}).pinned_to(model)
        self.sender = Sender(self.caller, model, call, self.budget, pace.concurrency)
        self.in_threads = not session.io.blocks
        self.joins_rows = not part_is_result(processor)

    def again(self) -> "Run":
        """A run with the same settings, and figures of its own."""
        session = self.caller.session
        return Run(self.client, session, self.model, self.processor, self.pace, self.options)

    def use(self, processor: Processor[Any]) -> None:
        """Go on with a copy of the processor that sends its rows in the same way."""
        self.processor = self.caller.processor = processor

    async def blocks(
        self, examples: Numbered, *, labelled: bool = False, drain: bool = True
    ) -> AsyncGenerator[Block, None]:
        """The examples with their results, in order, as many at a time as are ready.

        With `labelled`, targets are read too. With `drain`, a bad example raises after the
        results of all those before it, and otherwise at once.
        """
        source, sender = Source(examples, self.processor, labelled), self.sender
        batcher = Batcher(self.budget, self.caller)
        try:
            while drain or not source.fault:
                if sender.has_room and not source.has_ended and (count := batcher.wanted()):
                    await self._work(source.read_into, batcher, count)
                elif sender.has_room and not batcher.is_empty:
                    await sender.check_batching(batcher.next_window())
                    group = batcher.cut(sender.pacer.scale)
                    job = await self._work(sender.prepare, group)
                    sender.start(job, is_last=source.has_ended and batcher.is_empty)
                elif sender.is_busy:
                    answered = 0
                    for job, answer in await sender.take():
                        batcher.reply_bytes = answer.load.nbytes / len(job.group.rows)
                        answered += await self._work(self._decode, job, answer)
                    for block in batcher.take_finished() or [Block()]:
                        block.answered, answered = answered, 0
                        yield block
                else:
                    await sender.require_same_model()
                    break
        finally:
            source.close()
            sender.close()
        if source.fault:
            raise source.fault

    def decode_rows(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> Sequence[Any]:
        """Each row's part of its example's result."""
        return decode_rows(self.processor, outputs, rows)

    def decode_example(self, parts: Sequence[Any], rows: Sequence[Row]) -> Any:
        return decode_example(self.processor, parts, rows)

    def _decode(self, job: Job, answer: Answer) -> int:
        """Keep the results of an answer, and count the examples that are now done."""
        window, rows, _ = job.group
        parts: list[Any] = []
        for outputs, own in self.caller.replies(job.payload, answer.outputs, rows):
            try:
                parts += self.decode_rows(outputs, own)
            except InputError:
                self._blame_a_row(window, outputs, own)
                raise
        done = window.receive(rows, parts)
        if not self.joins_rows and len(window.parts) == len(window.results):
            window.results = window.parts
            return len(done)
        for place in done:
            own = window.columns.rows_of(place)
            span = slice(own.chosen.start, own.chosen.stop)
            try:
                window.results[place] = self.decode_example(window.parts[span], own)
            except InputError:
                with blame(window.examples[place], window.indices[place]):
                    raise
            window.parts[span] = [None] * len(own)  # they may hold a whole reply
        return len(done)

    def _blame_a_row(self, window: Window, outputs: Mapping[str, Any], rows: Sequence[Row]) -> None:
        """Raise the error of the first row that cannot be decoded by itself, if there is one."""
        if all(value.shape[:1] == (len(rows),) for value in outputs.values()):
            for number, row in sorted(enumerate(rows), key=lambda pair: pair[1].index):
                own = {name: value[number : number + 1] for name, value in outputs.items()}
                with blame(window.examples[window.indices.index(row.index)], row.index):
                    decode_rows(self.processor, own, [row])

    async def _work(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.in_threads:
            return await asyncio.to_thread(function, *arguments)
        return function(*arguments)


def start_run(
    client: FastNNClient,
    processor: Processor[Any],
    pace: Pace,
    options: CallOptions | None = None,
    examples: Any = None,
    *,
    recent: bool = False,
) -> Run:
    """A run on the version that answers now, with the processor fitted to it.

    `examples` may bring a kind of run of their own, as the queries of a search do. `recent` is as
    for `pin_model`.
    """
    require_blocking(client)
    require_processor(processor)
    model = client._pin_model(client._call(options or {}), recent=recent)
    fitted = fit_processor(processor, client, model)
    start: Callable[..., Run] = getattr(examples, "start_run", Run)
    return start(client, client._blocking_session(), model, fitted, pace, options or {})


def as_loader_asks(
    examples: Any, processor: Processor[Any], pace: Pace
) -> tuple[Processor[Any], Pace]:
    """A loader of `process_batch` brings its own batch size and workers."""
    if isinstance(examples, BatchLoader):
        processor = copy.copy(processor)
        processor.batch_rows = min(examples.mini_batch_size, processor.batch_rows or sys.maxsize)
        pace = pace._replace(workers=pace.workers or examples.num_workers or None)
    return processor, pace


def require_blocking(client: FastNNClient) -> None:
    """Refuse the asyncio client, whose results cannot be iterated here."""
    if hasattr(client, "__aenter__"):
        raise InputError(
            "predict and evaluate take a FastNNClient. From asyncio, use apredict, or run "
            "evaluate in asyncio.to_thread"
        )


def require_processor(processor: Any) -> None:
    if not isinstance(processor, Processor):
        raise InputError(f"expected a processor after the examples, not {type(processor).__name__}")


def each_block(blocks: AsyncGenerator[Block, None]) -> Generator[Block, None, None]:
    """The blocks of a blocking client's run, which never suspends."""
    try:
        while (block := run_blocking(anext(blocks, None))) is not None:
            yield block
    finally:
        # With no helper, as a run that is still held at exit outlives this module's names.
        try:  # noqa: SIM105
            blocks.aclose().send(None)
        except StopIteration:
            pass

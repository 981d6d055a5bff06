"""Results for examples."""

import asyncio
import hashlib
import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch.utils.data import Dataset
from typing_extensions import Unpack

from fastnn_client._clients.asynchronous import AsyncFastNNClient
from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError, ModelChanged, ModelNotFound
from fastnn_client._predictions.fingerprints import Fingerprints
from fastnn_client._predictions.output_files import LinesWriter
from fastnn_client._predictions.prediction_lines import (
    Record,
    identify,
    keep_columns,
    plain,
    prediction_record,
    without_name,
)
from fastnn_client._predictions.run_record import RunRecord
from fastnn_client._protocol.call_options import CallOptions
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._runs.batching import Block
from fastnn_client._runs.loop import (
    Numbered,
    Pace,
    Run,
    as_loader_asks,
    require_processor,
    start_run,
)
from fastnn_client._runs.progress import estimate, progress_bar
from fastnn_client._runs.resuming import Resumption
from fastnn_client._runs.sharding import numbered, peek
from fastnn_client._runs.workers import Work, run_examples
from fastnn_client._transports.deadline import Deadline
from fastnn_client.processors.base import Processor
from fastnn_client.processors.building import fit_processor, is_current
from fastnn_client.processors.examples import blame, name_example
from fastnn_client.processors.scoring import ResultT

_log = logging.getLogger("fastnn_client")

_FEW = 8
_SHORT_CHARACTERS = 2000  # encoding so few takes less time than a turn in another thread

_warm: "WeakSet[Processor[Any]]" = WeakSet()  # those that have copied their tokenizer


def predict(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    workers: int | None = None,
    progress: bool = True,
    **options: Unpack[CallOptions],
) -> list[ResultT]:
    """Run examples through a served model, with one version of it throughout.

    Args:
        client: The model's client.
        examples: Any iterable or dataset of what the processor takes.
        processor: Turns examples into batches, and outputs into results.
        concurrency: How many requests are in flight. Left out, it is found while running.
        batch_tokens: The most tokens in a request. Left out, it is found while running.
        workers: How many processes encode, send and decode. Left out, more are started for a
            built-in task where that pays.
        progress: Show a progress bar, on a terminal or in a notebook.
        **options: Those of `client.request`, such as `headers`, for every request.

    Returns:
        One result for each example, in the examples' order.

    Raises:
        FastNNError: An example is bad, or a request failed. The message names the example.

    Examples:
        >>> from fastnn_client import predict
        >>> predict(client, [{"a": 1, "b": 2}, {"a": 3, "b": 4}], Sums())
        [3, 7]
    """
    pace = Pace(concurrency, batch_tokens, workers)

    def results(recent: bool) -> list[ResultT]:
        blocks = _predicted(client, examples, processor, pace, progress, options, recent)
        with closing(blocks):
            return [result for block in blocks for result in block.results]

    if _may_begin_again(client, examples):
        with suppress(ModelNotFound, ModelChanged):
            return results(recent=True)
    return results(recent=False)


def iter_predictions(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    workers: int | None = None,
    progress: bool = True,
    **options: Unpack[CallOptions],
) -> Generator[tuple[Any, ResultT], None, None]:
    """As `predict`, with the same arguments, but lazy and in bounded memory.

    Yields:
        Each example with its result, in order.

    Raises:
        FastNNError: As for `predict`. A bad example raises after the results of those before it.

    Examples:
        >>> from fastnn_client import iter_predictions
        >>> next(iter_predictions(client, [{"a": 1, "b": 2}], Sums()))
        ({'a': 1, 'b': 2}, 3)
    """
    pace = Pace(concurrency, batch_tokens, workers)
    with closing(_predicted(client, examples, processor, pace, progress, options)) as blocks:
        for block in blocks:
            yield from zip(block.examples, block.results, strict=True)


async def apredict(
    client: AsyncFastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
    **options: Unpack[CallOptions],
) -> list[ResultT]:
    """As `predict`, with the same arguments but for `workers`, on the asyncio client.

    Reading, encoding and decoding run in a thread, so the event loop stays free.

    Returns:
        One result for each example, in the examples' order.

    Raises:
        FastNNError: As for `predict`.

    Examples:
        >>> import asyncio
        >>> from fastnn_client import AsyncFastNNClient, apredict
        >>> async def main():
        ...     async with AsyncFastNNClient(triton.grpc_url, "simple") as client:
        ...         return await apredict(client, [{"a": 1, "b": 2}], Sums())
        >>> asyncio.run(main())
        [3]
    """
    if not isinstance(client, AsyncFastNNClient):
        raise InputError("apredict takes an AsyncFastNNClient. With a FastNNClient, use predict")
    require_processor(processor)
    session, call = client._session(), client._call(options)

    def prepare(model: ServedModel) -> tuple[Run, Any]:
        fitted = fit_processor(processor, client, model)
        run = Run(client, session, model, fitted, Pace(concurrency, batch_tokens), options)
        return run, fitted.as_examples(examples)

    async def results(recent: bool) -> list[ResultT]:
        model = await session.pin_model(Deadline.of(call), recent=recent)
        is_light = _is_light(processor, model, examples)
        run, data = prepare(model) if is_light else await asyncio.to_thread(prepare, model)
        run.in_threads, found, cuts = not is_light, list[ResultT](), _Cuts()
        with progress_bar("Predicting", estimate(data), progress) as advance:
            async with aclosing(run.blocks(numbered(data))) as blocks:
                async for block in blocks:
                    found += block.results
                    cuts.add(block)
                    advance(block.answered)
        cuts.finish()
        if processor.side_effect_free and processor.bare_key == "text":
            _warm.add(processor)
        return found

    if _may_begin_again(client, examples):
        with suppress(ModelNotFound, ModelChanged):
            return await results(recent=True)
    return await results(recent=False)


def _may_begin_again(client: Any, examples: Any) -> bool:
    """A service's small calls then share one look at the model, and outlive a change of it."""
    return type(examples) is list and len(examples) <= _FEW and client._settings.retries != 0


def _is_light(processor: Processor[Any], model: ServedModel, examples: Any) -> bool:
    """Whether it is a few short texts, for a built-in processor that is ready for them."""
    is_ready = processor.side_effect_free and processor in _warm
    if not (is_ready and type(examples) is list and len(examples) <= _FEW):
        return False
    return (
        is_current(processor, model)
        and all(type(one) is str for one in examples)
        and sum(map(len, examples)) < _SHORT_CHARACTERS
    )


def write_predictions(
    run: Run,
    examples: Iterable[Any],
    writer: LinesWriter,
    *,
    keep: Sequence[str] = (),
    progress: bool = True,
) -> None:
    """Write the prediction of each example that the writer does not hold yet."""
    record = RunRecord(run.model, run.processor, keep=list(keep))
    if finished := writer.finished_with():
        return _require_finished(finished, record, run, examples, writer)
    lines = _Lines(run.processor, bool(keep), writer.path is not None, writer.takes_arrays)
    first, remaining = peek(numbered(examples))
    with writer.writing(record, examples, first):
        resumption = Resumption(run, writer, remaining, Work(finish=lines.answers))
        done = sum(1 for _ in resumption)
        if writer.saved:
            writer.saved.require_count(done)
        total = estimate(examples)
        blocks = _with_progress(
            run, resumption.rest, Work(finish=lines), total and total - done, progress
        )
        with closing(blocks):
            for block in blocks:
                records, arrays = zip(*block.results, strict=True)
                writer.write(list(records), arrays)
    return None


def _require_finished(
    finished: tuple[Record, str], record: RunRecord, run: Run, examples: Any, writer: LinesWriter
) -> None:
    fingerprints, data = Fingerprints(run.processor), hashlib.blake2b(digest_size=8)
    for _, example in numbered(examples):
        data.update(fingerprints(example).encode())
    if differing := [
        *record.differences(finished[0]),
        *["data"] * (data.hexdigest() != finished[1]),
    ]:
        raise InputError(
            f"cannot resume {writer.path}: it is finished, with another {differing[0]}"
        )


@dataclass
class _Lines:
    """Makes a block's lines, each with its row for a `.npy` file."""

    processor: Processor[Any]
    keeps_columns: bool
    is_file: bool
    takes_arrays: bool

    def __call__(self, block: Block) -> list[tuple[Record, Any]]:
        fingerprints, made = Fingerprints(self.processor), []
        for index, example, result, cut in zip(
            block.indices, block.examples, block.results, block.truncated, strict=True
        ):
            line, array = self._prediction(index, example, result)
            if self.keeps_columns and isinstance(example, Mapping):
                keep_columns(line, example["kept"], self._echoed(line, example))
            if cut:
                line["truncated"] = True
            if self.is_file:
                line["fingerprint"] = fingerprints(example)
                if self.processor.file_columns and not self.takes_arrays:
                    line["input_fingerprint"] = fingerprints.of_inputs(example)
            made.append((line, array))
        return made

    def answers(self, block: Block) -> list[list[Record]]:
        """What the model said of each example, as the file has it."""
        made = map(self._prediction, block.indices, block.examples, block.results)
        return [
            [{"array": plain(row)} if self.takes_arrays else without_name(line)]
            for line, row in made
        ]

    def _prediction(self, index: int, example: Any, result: Any) -> tuple[Record, Any]:
        if not self.takes_arrays:
            return prediction_record(self.processor, example, index, result), None
        with blame(example, index):
            return identify(example, index), self.processor.prediction_array(result)

    def _echoed(self, line: Record, example: Mapping[str, Any]) -> set[str]:
        """The keys that only repeat the example. A result may equal a column by chance."""
        columns = self.processor.file_columns
        keys = {"id", "tokens", *columns.inputs} if columns else {"id"}
        return {
            key
            for key in keys & line.keys() & example.keys()
            if line[key] == plain(example[key], exact=True)
        }


def _predicted(
    client: FastNNClient,
    examples: Any,
    processor: Processor[Any],
    pace: Pace,
    progress: bool,
    options: CallOptions,
    recent: bool = False,
) -> Generator[Block, None, None]:
    processor, pace = as_loader_asks(examples, processor, pace)
    run = start_run(client, processor, pace, options, examples, recent=recent)
    examples = run.processor.as_examples(examples)
    yield from _with_progress(run, numbered(examples), Work(), estimate(examples), progress)


def _with_progress(
    run: Run, examples: Numbered, work: Work, total: int | None, progress: bool
) -> Generator[Block, None, None]:
    cuts = _Cuts()
    with (
        progress_bar("Predicting", total, progress) as advance,
        closing(run_examples(run, examples, work, total)) as blocks,
    ):
        for block in blocks:
            advance(block.answered)
            if block.indices:
                cuts.add(block)
                yield block
    cuts.finish()


class _Cuts:
    """Says which example was the first to be cut, and how many were in all."""

    _count = 0

    def add(self, block: Block) -> None:
        if (count := sum(block.truncated)) and not self._count:
            place = block.truncated.index(True)
            name = name_example(block.examples[place], block.indices[place])
            _log.warning("%s is too long for the model, and was truncated", name)
        self._count += count

    def finish(self) -> None:
        if self._count > 1:
            _log.warning(
                "%d examples in all were too long for the model, and were truncated", self._count
            )

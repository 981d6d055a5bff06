"""Results for examples."""

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._predictions.fingerprints import fingerprinter
from fastnn_client._predictions.output_files import LinesWriter
from fastnn_client._predictions.prediction_lines import identify, keep_columns, prediction_record
from fastnn_client._runs.pipeline import Item, Numbered, Pipeline
from fastnn_client._runs.progress import estimate, progress_bar
from fastnn_client._runs.provenance import run_identity
from fastnn_client._runs.sharding import numbered
from fastnn_client.processors.base import Processor, ResultT
from fastnn_client.processors.examples import blame, name_example

_log = logging.getLogger("fastnn_client")


def iter_predictions(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Generator[tuple[Any, ResultT], None, None]:
    """As `predict`, but lazy: each example with its result, in order and in bounded memory.

    A bad example raises after the results of all those before it.
    """
    pipeline = Pipeline(client, processor, concurrency=concurrency, batch_tokens=batch_tokens)
    examples = pipeline.processor.as_examples(examples)
    with closing(_run(pipeline, numbered(examples), estimate(examples), progress)) as blocks:
        for items in blocks:
            for item in items:
                yield item.example, item.result


def predict(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[ResultT],
    *,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> list[ResultT]:
    """Run examples through a served model.

    Args:
        client: The model's client.
        examples: Any iterable or dataset of what the processor takes.
        processor: Turns examples into batches, and outputs into results.
        concurrency: How many requests are in flight. Left out, it is found while running.
        batch_tokens: The most tokens in a request. Left out, it is found while running.
        progress: Show a progress bar on stderr.

    Returns:
        One result for each example, in the examples' order.
    """
    pairs = iter_predictions(
        client,
        examples,
        processor,
        concurrency=concurrency,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    return [result for _, result in pairs]


def write_predictions(
    pipeline: Pipeline,
    examples: Iterable[Any],
    writer: LinesWriter,
    *,
    keep: Sequence[str] = (),
    progress: bool = True,
) -> None:
    """Write the prediction of each example that the writer does not hold yet."""
    processor, remaining = pipeline.processor, numbered(examples)
    fingerprint = fingerprinter(processor)
    if writer.path:
        writer.begin(run_identity(pipeline.sender, processor, keep=list(keep)))
    done = 0
    if saved := writer.saved:
        for index, example in islice(remaining, saved.count):
            saved.take(index, fingerprint(example), name_example(example, index))
            done += 1
        saved.require_count(done)

    def record(item: Item) -> dict[str, Any]:
        example = item.example
        if writer.takes_arrays:
            line = identify(example, item.index)
        else:
            line = prediction_record(processor, example, item.index, item.result)
        if keep and isinstance(example, Mapping):
            keep_columns(line, example["kept"], example)
        if item.truncated:
            line["truncated"] = True
        if writer.path:
            line["fingerprint"] = fingerprint(example)
        return line

    def array(item: Item) -> Any:
        with blame(item.example, item.index):
            return processor.prediction_array(item.result)

    total = estimate(examples)
    with closing(_run(pipeline, remaining, total and total - done, progress)) as blocks:
        for items in blocks:
            arrays = list(map(array, items)) if writer.takes_arrays else ()
            writer.write(list(map(record, items)), arrays)


def _run(
    pipeline: Pipeline, examples: Numbered, total: int | None, progress: bool
) -> Generator[list[Item], None, None]:
    cut = 0
    with (
        progress_bar("Predicting", total, progress) as advance,
        closing(pipeline.run(examples, advance)) as blocks,
    ):
        for items in blocks:
            for item in items:
                if item.truncated and (cut := cut + 1) == 1:
                    name = name_example(item.example, item.index)
                    _log.warning("%s is too long for the model, and was truncated", name)
            yield items
    if cut > 1:
        _log.warning("%d examples in all were too long for the model, and were truncated", cut)

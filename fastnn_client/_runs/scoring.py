"""A served model's score."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._predictions.output_files import open_writer
from fastnn_client._reports.report import Report
from fastnn_client._runs.against import SavedOther, ServedOther, processor_for
from fastnn_client._runs.evaluation_run import Evaluation
from fastnn_client._runs.loaders import BatchScorer
from fastnn_client._runs.outcomes import ExampleScorer, Scorer
from fastnn_client._runs.pipeline import Pipeline
from fastnn_client._runs.ranks import join_ranks
from fastnn_client._runs.sender import require_blocking
from fastnn_client.metrics import Metric
from fastnn_client.processors.base import Processor
from fastnn_client.processors.loading import BatchLoader


def evaluate(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[Any] | None = None,
    *,
    metrics: Mapping[str, Metric] | Metric | None = None,
    output: str | None = None,
    distributed: bool = False,
    concurrency: int | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
    predictions: str | os.PathLike[str] | None = None,
    resume: bool = False,
    against: FastNNClient | str | os.PathLike[str] | None = None,
) -> Report:
    """Score a served model on labelled data, with one version of the model throughout.

    Args:
        client: The model's client.
        examples: With a processor, its examples. Without, a DataLoader or any iterable of
            batches: `(inputs, target)` pairs, or mappings with `labels`.
        processor: Turns examples into batches, and outputs into results.
        metrics: Objects with `update(predictions, targets)` and `compute()`, by name. Each is
            reset first. Left out, the task's own.
        output: The output to score, where the model has several.
        distributed: Share the work between the ranks of a `torchrun` job. Every rank makes this
            call with the whole dataset, and gets the score of the whole.
        concurrency: How many requests are in flight. Left out, it is found while running.
        batch_tokens: The most tokens in a request that a processor makes. Left out, likewise.
        progress: Show a progress bar on stderr.
        predictions: A `.jsonl` or `.jsonl.gz` file for each example's result and label.
        resume: Go on from what `predictions` holds, and send only the rest.
        against: The client of another model or version, or an earlier run's `predictions`. The
            report then says how the two differ.

    Raises:
        FastNNError: An example is bad, or a request failed. The message says which.
    """
    if processor is None and isinstance(examples, BatchLoader):
        processor = examples.processor
    options: dict[str, Any] = {
        "output": output,
        "concurrency": concurrency,
        "batch_tokens": batch_tokens,
    }
    with join_ranks(distributed) as ranks:
        require_blocking(client)
        path = None if predictions is None else Path(predictions)
        writer = open_writer(path, resume, lines_only=True) if path or resume else None
        scorer, data = make_scorer(client, examples, processor, options)
        other: ServedOther | SavedOther | None = None
        if isinstance(against, str | os.PathLike):
            other = SavedOther(Path(against), scorer)
            if path and path.exists() and path.samefile(against):
                raise InputError(f"{path} is the file to compare against: write to another")
        elif against is not None:
            require_blocking(against)
            theirs = processor and processor_for(against, client, processor)
            other = ServedOther(make_scorer(against, data, theirs, options)[0])
        return Evaluation(scorer, metrics, options, ranks, writer, other).run(data, progress)


def make_scorer(
    client: FastNNClient, examples: Any, processor: Processor[Any] | None, options: dict[str, Any]
) -> tuple[Scorer, Any]:
    """What runs the model, and the data as it takes them."""
    if processor is not None:
        pipeline = Pipeline(client, processor, scored=examples, **options)
        return ExampleScorer(pipeline), pipeline.processor.as_examples(examples)
    if options["batch_tokens"] is not None:
        raise InputError("batch_tokens needs a processor: a loader's batches go as they are")
    if isinstance(examples, str | bytes | Mapping):
        raise InputError(f"expected batches or a processor, not {type(examples).__name__}")
    return BatchScorer(client, options["concurrency"], options["output"]), examples

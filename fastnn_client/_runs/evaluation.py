"""A served model's score."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._predictions.output_files import open_writer
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._reports.report import Report
from fastnn_client._runs.against import SavedOther, ServedOther
from fastnn_client._runs.loaders import BatchScorer, LoaderBatches
from fastnn_client._runs.loop import (
    Numbered,
    Pace,
    Run,
    as_loader_asks,
    require_blocking,
    require_processor,
    start_run,
)
from fastnn_client._runs.outcomes import Scorer
from fastnn_client._runs.ranks import join_ranks
from fastnn_client._runs.scoring import Evaluation
from fastnn_client._runs.sharding import peek, share
from fastnn_client.metrics import Metric
from fastnn_client.processors.base import Processor
from fastnn_client.processors.building import processor_for_other
from fastnn_client.processors.dataset_rows import is_indexable, iterate
from fastnn_client.processors.examples import BatchNumber, MissingKey, name_example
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
    workers: int | None = None,
    progress: bool = True,
    predictions: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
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
        workers: How many processes share the work, as for `predict`.
        progress: Show a progress bar, on a terminal or in a notebook.
        predictions: A `.jsonl` or `.jsonl.gz` file for each example's result and label.
        resume: Go on from what `predictions` holds, and send only the rest.
        overwrite: Replace `predictions` even if it holds an unfinished run.
        against: The client of another model or version, or an earlier run's `predictions`. The
            report then says how the two differ, and the examples need no labels.

    Returns:
        The scores, with their intervals, the worst errors and the timings.

    Raises:
        FastNNError: An example is bad, or a request failed. The message says which.

    Examples:
        >>> from fastnn_client import evaluate
        >>> sums = [{"a": n, "b": 2, "label": n + 2} for n in range(10)]
        >>> evaluate(client, sums, Sums(), metrics={"right": Right()}).metrics
        {'right': 10}
    """
    if processor is None:
        processor = examples.processor if isinstance(examples, BatchLoader) else LoaderBatches()
    if isinstance(processor, LoaderBatches) and batch_tokens is not None:
        raise InputError("batch_tokens needs a processor: a loader's batches go as they are")
    require_processor(processor)
    processor, pace = as_loader_asks(examples, processor, Pace(concurrency, batch_tokens, workers))
    path = None if predictions is None else Path(predictions)
    with join_ranks(distributed) as ranks:
        writer = open_writer(path, resume, overwrite, lines_only=True) if path or resume else None
        run = start_run(client, processor, pace, {"outputs": output} if output else None, examples)
        data = run.processor.as_examples(examples)
        first, own = peek(share(data, ranks))
        if isinstance(processor, LoaderBatches):
            own = ((BatchNumber(number), batch) for number, batch in own)
        labelled = against is None or all(ranks.gather(_has_label(run.processor, first)))
        scorer = _scorer(run, data, labelled, writer is not None)
        other: ServedOther | SavedOther | None = None
        if isinstance(against, str | os.PathLike):
            other = SavedOther(Path(against), scorer)
            if path and path.exists() and path.samefile(against):
                raise InputError(f"{path} is the file to compare against: write to another")
        elif against is not None:
            require_blocking(against)
            theirs = processor_for_other(processor, against, ServedModel.of(against))
            other_run = start_run(against, theirs, pace, run.options, examples)
            other = ServedOther(other_run, _scorer(other_run, data, labelled, False))
        if not labelled:
            own = _all_unlabelled(run.processor, own)
        chosen = {"output": output, **pace._asdict()}
        evaluation = Evaluation(run, scorer, metrics, ranks, writer, other)
        return evaluation.report(data, first, own, chosen, progress)


def _scorer(run: Run, data: Any, labelled: bool, saving: bool) -> Scorer:
    if isinstance(run.processor, LoaderBatches):
        if not run.options and len(names := run.model.outputs) != 1:
            raise InputError(f"the model gives {', '.join(names)}: choose one with output=...")
        return BatchScorer(run.processor, labelled, saving)
    if labelled and (is_indexable(data) or hasattr(data, "path")):  # they can be read twice
        run.use(run.processor.for_scoring(map(run.processor.as_example, _lazily(data))))
    return Scorer(run.processor, labelled, saving)


def _lazily(data: Any) -> Iterator[Any]:
    """A bad example is left for the run, which names it and keeps the results before it."""
    with suppress(InputError):
        yield from iterate(data)


def _has_label(processor: Processor[Any], example: Any) -> bool:
    try:
        processor.target(processor.as_example(example))
    except (MissingKey, KeyError):
        return False
    except (InputError, AttributeError):  # the run will name the example
        pass
    return True


def _all_unlabelled(processor: Processor[Any], examples: Numbered) -> Iterator[tuple[int, Any]]:
    for index, example in examples:
        if _has_label(processor, example):
            raise InputError(
                f"{name_example(example, index)} has a label, but the first example has none"
            )
        yield index, example

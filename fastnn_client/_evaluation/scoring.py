"""A served model's score."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._evaluation.latency import Latencies
from fastnn_client._evaluation.loaders import only_output, score_batches
from fastnn_client._evaluation.metric_set import MetricSet
from fastnn_client._evaluation.pipeline import Pipeline
from fastnn_client._evaluation.progress import progress_bar
from fastnn_client._evaluation.ranks import Ranks, join_ranks
from fastnn_client._evaluation.requests import Requests, require_blocking
from fastnn_client._evaluation.sharding import require_same, share
from fastnn_client._evaluation.tally import Outcome, Tally
from fastnn_client._reports.report import Report
from fastnn_client._values.errors import FastNNError, InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.tensors import TensorScores
from fastnn_client.processors._shared.base import Processor
from fastnn_client.processors._shared.example_errors import blame, name_example
from fastnn_client.processors._shared.loading import BatchLoader, chunks, count

_EXAMPLES_AN_UPDATE = 32
_EXAMPLES_AN_EXCHANGE = 256
_BATCHES_AN_EXCHANGE = 8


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
        concurrency: How many requests are in flight. Left out, it follows the model's config.
        batch_tokens: The most tokens in a request that a processor makes.
        progress: Show a progress bar on stderr.

    Raises:
        FastNNError: An example is bad, or a request failed. The message says which.
    """
    if processor is None and isinstance(examples, BatchLoader):
        processor = examples.processor
    with join_ranks(distributed) as ranks:
        require_blocking(client)
        if processor is None:
            if batch_tokens is not None:
                raise InputError(
                    "batch_tokens needs a processor: a loader's batches go as they are"
                )
            if isinstance(examples, str | bytes | Mapping):
                raise InputError(f"expected batches or a processor, not {type(examples).__name__}")
            job: _Batches = _Batches(Requests(client, concurrency, output or only_output(client)))
        else:
            options: Any = {"concurrency": concurrency, "batch_tokens": batch_tokens}
            job = _Examples(Pipeline(client, processor, output=output, **options))
            examples = processor.as_examples(examples)
        return _run(job, examples, MetricSet(metrics, job.default_metrics()), ranks, progress)


class _Batches:
    """How a loader's batches are scored."""

    task: str | None = None
    exchange = _BATCHES_AN_EXCHANGE
    update = 1

    def __init__(self, requests: Requests) -> None:
        self.requests = requests

    def default_metrics(self) -> Mapping[str, Metric]:
        return {"scores": TensorScores()}

    def outcomes(
        self, numbered: Iterable[tuple[int, Any]], advance: Callable[[int], None]
    ) -> Generator[Outcome, None, None]:
        return score_batches(self.requests, numbered, advance)

    def metric_inputs(self, outcomes: list[Outcome]) -> tuple[Any, Any]:
        return outcomes[0].prediction, outcomes[0].target


class _Examples(_Batches):
    """How a processor's examples are scored."""

    exchange = _EXAMPLES_AN_EXCHANGE
    update = _EXAMPLES_AN_UPDATE

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.requests)
        self._pipeline, self._processor = pipeline, pipeline.processor
        self.task = self._processor.task

    def default_metrics(self) -> Mapping[str, Metric]:
        return self._processor.default_metrics()

    def outcomes(
        self, numbered: Iterable[tuple[int, Any]], advance: Callable[[int], None]
    ) -> Generator[Outcome, None, None]:
        with closing(self._pipeline.run(numbered, advance, labelled=True)) as items:
            for item in items:
                with blame(item.example, item.index):
                    example = self._processor.as_example(item.example)
                    verdict = self._processor.judge(example, item.result, item.target)
                named = [(name_example(item.example, item.index), verdict)] if verdict else []
                yield Outcome(item.result, item.target, named, truncated=item.truncated)

    def metric_inputs(self, outcomes: list[Outcome]) -> tuple[Any, Any]:
        results = [outcome.prediction for outcome in outcomes]
        return self._processor.metric_inputs(results, [outcome.target for outcome in outcomes])


def _run(job: _Batches, data: Any, metrics: MetricSet, ranks: Ranks, progress: bool) -> Report:
    started, tally, total = time.perf_counter(), Tally(), count(data)
    own_total = None if total is None else -(-total // ranks.size)
    with (
        progress_bar("Evaluating", own_total, progress and ranks.rank == 0) as advance,
        closing(job.outcomes(share(data, ranks), advance)) as outcomes,
    ):
        # Each rank scores every outcome in the dataset's order, so any metric gives what it
        # would in one process.
        for some in chunks(ranks.merge(outcomes, job.exchange), job.update):
            metrics.update(*job.metric_inputs(some))
            for outcome in some:
                tally.add(outcome)
        require_same(ranks.gather(ranks.checksum))
        if not tally.examples:
            raise InputError("there are no examples to evaluate")
        scores = metrics.compute()
    seconds = max(ranks.gather(time.perf_counter() - started))
    versions = set(ranks.gather(job.requests.version)) - {""}
    if len(versions) > 1:
        raise FastNNError(
            f"the ranks were answered by versions {', '.join(sorted(versions))} of the model: "
            "name one with model_version"
        )
    latencies = Latencies()
    for own in ranks.gather(job.requests.latencies):
        latencies.merge(own)
    client = job.requests.client
    return Report(
        metrics=scores,
        examples=tally.examples,
        seconds=seconds,
        latency=latencies.summary(),
        truncated=tally.truncated,
        model_name=client.model_name,
        model_version=min(versions, default=""),
        protocol=client.client_type,
        task=job.task,
        confusion=tally.confusion(),
        worst_errors=tally.worst_errors(),
    )

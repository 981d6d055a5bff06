"""How much load a served model takes."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._load.levels import Levels
from fastnn_client._load.plan import Plan
from fastnn_client._load.search import meets, search
from fastnn_client._load.workload import Workload
from fastnn_client._reports.load_report import Level, LoadReport
from fastnn_client._runs.loop import Pace, require_blocking, start_run
from fastnn_client._runs.progress import progress_bar
from fastnn_client._runs.provenance import describe_run
from fastnn_client.processors.base import Processor


def bench(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any],
    processor: Processor[Any],
    *,
    concurrency: int | Iterable[int] | None = None,
    rate: float | Iterable[float] | None = None,
    p99: float | None = None,
    seconds: float | None = None,
    batch_size: int = 1,
    progress: bool = True,
) -> LoadReport:
    """Load-test a served model with your own examples, encoded beforehand and never retried.

    Args:
        client: The model's client.
        examples: The processor's examples. They need no labels.
        processor: Turns examples into requests.
        concurrency: The requests to keep in flight, one number for each level. Without this,
            `rate` or `p99`: 1, 4 and 16.
        rate: The requests a second to offer at random times, one number for each level. A
            request's latency counts from when it was due.
        p99: Milliseconds. Search for the highest rate whose 99th percentile is within this, or
            choose among those in `rate`.
        seconds: How long to measure each level, after warming up. Left out, until the figures
            are stable, and at most about 30 seconds.
        batch_size: The examples in a request.
        progress: Show a progress bar on stderr.

    Raises:
        FastNNError: An argument or an example is bad, or all of the first requests failed.
    """
    plan = Plan.of(concurrency, rate, p99, seconds, batch_size)
    require_blocking(client)
    began = datetime.now(timezone.utc)
    with client._with_settings(retries=0) as own:
        run = start_run(own, processor, Pace())
        workload = Workload(run, examples, plan.batch_size)
        total = len(plan.concurrencies + plan.rates) or None
        measured = []
        with progress_bar("Load levels", total, progress) as advance, _without_long_collections():
            levels = Levels(own, run.model.model_version, workload, plan.seconds)
            for level in _run(plan, levels):
                measured.append(level)
                advance(1)
        met = [one.rate for one in measured if plan.p99 and one.rate and meets(one, plan.p99)]
        return LoadReport(
            levels=tuple(measured if total else sorted(measured, key=lambda one: one.rate or 0)),
            p99_target_ms=plan.p99,
            highest_rate=max(met, default=None),
            examples=workload.examples,
            examples_per_request=plan.batch_size,
            model_name=client.model_name,
            model_version=run.model.model_version,
            protocol=own.client_type,
            task=processor.task,
            run=describe_run(
                run,
                examples,
                workload.fingerprint,
                began,
                {"seconds": plan.seconds},
            ),
        )


def _run(plan: Plan, levels: Levels) -> Iterator[Level]:
    yield from map(levels.at_concurrency, plan.concurrencies)
    yield from map(levels.at_rate, plan.rates)
    if plan.p99 and not plan.rates:
        yield from search(levels.at_rate, 0.5 / levels.alone_seconds, plan.p99)


@contextmanager
def _without_long_collections() -> Iterator[None]:
    """A full collection of torch's objects stops every thread for long enough to set the p99."""
    callers_own = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not callers_own:
            gc.unfreeze()

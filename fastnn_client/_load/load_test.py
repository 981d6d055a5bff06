"""How much load a served model takes."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._load.levels import Levels
from fastnn_client._load.plan import Plan, meets, search
from fastnn_client._load.prompts import length_notes, made_up_prompts
from fastnn_client._load.workload import MOST_EXAMPLES, Workload
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._reports.load_report import Level, LoadReport
from fastnn_client._runs.loop import Pace, Run, require_blocking, start_run
from fastnn_client._runs.progress import progress_bar
from fastnn_client._runs.provenance import describe_run
from fastnn_client.processors.base import Processor
from fastnn_client.processors.building import processor_for_other
from fastnn_client.processors.text.generation import TextGenerationProcessor


def bench(
    client: FastNNClient,
    examples: Iterable[Any] | Dataset[Any] | None = None,
    processor: Processor[Any] | None = None,
    *,
    concurrency: int | Iterable[int] | None = None,
    rate: float | Iterable[float] | None = None,
    p99: float | None = None,
    seconds: float | None = None,
    batch_size: int = 1,
    against: FastNNClient | None = None,
    prompt_tokens: int | None = None,
    answer_tokens: int | None = None,
    progress: bool = True,
) -> LoadReport:
    """Load-test a served model with your own examples, encoded beforehand and never retried.

    Args:
        client: The model's client.
        examples: The processor's examples. They need no labels.
        processor: Turns examples into requests. With `prompt_tokens` it can be left out.
        concurrency: The requests to keep in flight, one number for each level. Without this,
            `rate` or `p99`: 1, 4 and 16.
        rate: The requests a second to offer at random times, one number for each level. A
            request's latency counts from when it was due.
        p99: Milliseconds. Search for the highest rate whose 99th percentile is within this, or
            choose among those in `rate`.
        seconds: How long to measure each level, after warming up. Left out, until the figures
            are stable, and at most about 30 seconds.
        batch_size: The examples in a request.
        against: The client of another model, which gets the same test afterwards.
        prompt_tokens: For a language model, send made-up prompts of about this length in place
            of examples.
        answer_tokens: For a language model, ask for answers of this length.
        progress: Show a progress bar on stderr.

    Returns:
        The figures of each level, with the other model's in `against`.

    Raises:
        FastNNError: An argument or an example is bad, or all of the first requests failed.

    Examples:
        >>> from fastnn_client import bench
        >>> report = bench(client, [{"a": 1, "b": 2}], Sums(), concurrency=[1, 4], seconds=0.1)
        >>> [(level.concurrency, level.errors) for level in report.levels]
        [(1, 0), (4, 0)]
    """
    plan = Plan.of(concurrency, rate, p99, seconds, batch_size, prompt_tokens, answer_tokens)
    if plan.prompt_tokens and examples is None:
        examples = made_up_prompts(plan.prompt_tokens, MOST_EXAMPLES)
        processor = processor or TextGenerationProcessor()
    elif plan.prompt_tokens or examples is None or processor is None:
        raise InputError("give examples and their processor, or else prompt_tokens")
    if against is not None and isinstance(examples, Iterator):  # both models need them
        examples = list(islice(examples, MOST_EXAMPLES + 1))
    with ExitStack() as stack:
        # Both come before any load, so that a mistake in the second costs no time.
        prepared: list[tuple[Run, Workload]] = []
        for one in [client] if against is None else [client, against]:
            require_blocking(one)
            own = stack.enter_context(one._with_settings(retries=0))
            if prepared:
                processor = processor_for_other(processor, own, ServedModel.of(own))
            run = start_run(own, processor, Pace())
            prepared.append((run, Workload(run, examples, plan)))
        ours, *others = (_test(*pair, examples, plan, progress) for pair in prepared)
    return replace(ours, against=others[0]) if others else ours


def _test(run: Run, workload: Workload, examples: Any, plan: Plan, progress: bool) -> LoadReport:
    began, version = datetime.now(timezone.utc), run.model.model_version
    total = len(plan.concurrencies + plan.rates) or None
    measured = []
    with progress_bar("Load levels", total, progress) as advance:
        for level in _run(plan, Levels(run.client, version, workload, plan.seconds)):
            measured.append(level)
            advance(1)
    met = [one.rate for one in measured if plan.p99 and one.rate and meets(one, plan.p99)]
    options = {name: getattr(plan, name) for name in ("seconds", "prompt_tokens", "answer_tokens")}
    return LoadReport(
        levels=tuple(measured if total else sorted(measured, key=lambda one: one.rate or 0)),
        p99_target_ms=plan.p99,
        highest_rate=max(met, default=None),
        examples=workload.examples,
        examples_per_request=plan.batch_size,
        model_name=run.client.model_name,
        model_version=version,
        protocol=run.client.client_type,
        task=run.processor.task,
        run=describe_run(run, examples, workload.fingerprint, began, options),
        notes=(
            *run.processor.notes,
            *length_notes(measured, plan.prompt_tokens, plan.answer_tokens),
        ),
    )


def _run(plan: Plan, levels: Levels) -> Iterator[Level]:
    yield from map(levels.at_concurrency, plan.concurrencies)
    yield from map(levels.at_rate, plan.rates)
    if plan.p99 and not plan.rates:
        yield from search(levels.at_rate, 0.5 / levels.alone_seconds, plan.p99)


@contextmanager
def _without_long_collections() -> Iterator[None]:
    """A full collection of torch's objects stops every thread for long enough to set the p99.

    Only the command uses this, as only its process is ours.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

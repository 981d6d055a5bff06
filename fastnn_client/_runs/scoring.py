"""One evaluation, from its examples' outcomes to the report."""

import copy
import hashlib
import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, timezone
from itertools import tee
from typing import Any

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._predictions.output_files import LinesWriter
from fastnn_client._predictions.run_record import RunRecord
from fastnn_client._reports.report import Against, Report
from fastnn_client._reports.server_times import ServerStatistics, ServerTimes
from fastnn_client._runs import provenance
from fastnn_client._runs.against import Changes, SavedOther, ServedOther, agreement_of
from fastnn_client._runs.batching import Block
from fastnn_client._runs.latency import Latencies
from fastnn_client._runs.loaders import BatchScorer
from fastnn_client._runs.loop import Numbered, Run
from fastnn_client._runs.metric_set import MetricSet
from fastnn_client._runs.outcomes import Outcome, Scorer
from fastnn_client._runs.progress import estimate, progress_bar
from fastnn_client._runs.ranks import Ranks
from fastnn_client._runs.resuming import Resumption
from fastnn_client._runs.sharding import require_same
from fastnn_client._runs.tally import Tally
from fastnn_client._runs.workers import Work, run_examples
from fastnn_client.metrics import Metric
from fastnn_client.processors.examples import name_example
from fastnn_client.processors.labels import has_named_label

_log = logging.getLogger("fastnn_client")

_EXAMPLES_AN_EXCHANGE = 256
_BATCHES_AN_EXCHANGE = 8
_PAIRS_SHOWN = 6


class Evaluation:
    """Every rank scores every outcome in the data's order, so any metric gives what it would in
    one process, and a resumed run what it would unbroken."""

    def __init__(
        self,
        run: Run,
        scorer: Scorer,
        metrics: Mapping[str, Metric] | Metric | None,
        ranks: Ranks,
        writer: LinesWriter | None,
        other: ServedOther | SavedOther | None,
    ) -> None:
        self._run, self._scorer, self._ranks = run, scorer, ranks
        self._writer, self._other = writer, other
        self._ours: MetricSet | None = None
        self._theirs: MetricSet | None = None
        if scorer.labelled:
            self._ours = MetricSet(metrics, run.processor.default_metrics())
        if scorer.labelled and other:
            self._theirs = MetricSet(copy.deepcopy(metrics), other.default_metrics())
        self._tally, self._changes = Tally(), Changes()
        self._digest, self._resumed = hashlib.blake2b(digest_size=8), 0
        self._figures = run.processor.run_figures()

    def report(
        self, data: Any, first: Any, own: Numbered, chosen: Mapping[str, Any], progress: bool
    ) -> Report:
        """Score this rank's `own` examples of `data`. `chosen` are options for the record."""
        run, ranks, version = self._run, self._ranks, self._run.model.model_version
        began_at, statistics = datetime.now(timezone.utc), ServerStatistics(run.client)
        began, total = time.perf_counter(), estimate(data)
        total = total and -(-total // ranks.size)
        if len(set(ranks.gather((version, run.model.record.weights)))) > 1:
            raise FastNNError(
                "the ranks found different versions of the model: name one with model_version"
            )
        with ExitStack() as stack:
            if writer := self._writer:
                record = RunRecord(run.model, run.processor, scored=True, output=chosen["output"])
                stack.enter_context(writer.writing(record, data, first, reads_only=ranks.rank > 0))
                if len(set(ranks.gather(writer.saved.count if writer.saved else 0))) > 1:
                    raise InputError(f"to resume, every rank must see the same {writer.path}")
            advance = stack.enter_context(
                progress_bar("Evaluating", total, progress and not ranks.rank)
            )
            blocks = stack.enter_context(closing(self._outcomes(own, total, advance)))
            is_batches = isinstance(self._scorer, BatchScorer)
            self._score(
                ranks.merge(blocks, _BATCHES_AN_EXCHANGE if is_batches else _EXAMPLES_AN_EXCHANGE)
            )
            require_same(ranks.gather(ranks.checksum))
        if not self._tally.examples:
            raise InputError("there are no examples to evaluate")
        scores = self._scores()
        seconds = time.perf_counter() - began
        if isinstance(self._other, ServedOther):  # waiting for it is no work of the client's
            run.sender.figures.waited += self._other.run.sender.figures.waited
        server, latencies = statistics.since(version), Latencies()
        for figures in ranks.gather(run.sender.figures):
            latencies.merge(figures.latencies)
        # A speed would count the examples of the earlier run, and only this run's time.
        more = (
            self._figures.compute(float("nan") if self._resumed else seconds)
            if self._figures
            else {}
        )
        return Report(
            **scores,
            figures={name: value for name, value in more.items() if value == value},
            examples=self._tally.examples,
            resumed=self._resumed,
            seconds=max(ranks.gather(seconds)),
            latency=latencies.summary(),
            timing=provenance.time_shares(run, seconds, server),
            truncated=self._tally.truncated,
            model_name=run.model.name,
            model_version=version,
            protocol=run.client.client_type,
            task=run.processor.task,
            confusion=self._tally.confusion(),
            worst_errors=self._tally.worst_errors(),
            notes=tuple(dict.fromkeys(self._notes(first, server))),
            run=provenance.describe_run(run, data, self._digest.hexdigest(), began_at, chosen),
        )

    def _outcomes(
        self, data: Numbered, total: int | None, advance: Callable[[int], None]
    ) -> Generator[list[Outcome], None, None]:
        other, (ours, theirs) = self._other, _fork(data) if self._other else (data, ())
        with ExitStack() as stack:
            others = other and stack.enter_context(closing(other.outcomes(theirs)))
            for block in stack.enter_context(closing(self._own_blocks(ours, total))):
                advance(block.answered)
                if other and others:
                    for index, example, own in zip(
                        block.indices, block.examples, block.results, strict=True
                    ):
                        own.other = next(others)
                        own.agreement = agreement_of(
                            other, self._run.processor, index, example, own, own.other
                        )
                if block.results:
                    yield list(block.results)
            if others:
                next(others, None)  # its run ends with a check of its own

    def _own_blocks(self, data: Numbered, total: int | None) -> Generator[Block, None, None]:
        """Outcomes: those that are saved already, and then the model's."""
        scorer, writer = self._scorer, self._writer
        resumption = Resumption(
            self._run, writer, data, Work(scorer.labelled, finish=scorer.answers)
        )
        for index, example, lines in resumption:
            assert writer and writer.saved
            with writer.saved.reading(name_example(example, index)):
                outcome = scorer.restore(index, example, lines)
            total = total and total - 1
            yield Block([index], [example], results=[outcome], answered=1)
        work = Work(scorer.labelled, drain=writer is not None, finish=scorer.outcomes)
        yield from run_examples(self._run, resumption.rest, work, None if self._other else total)

    def _score(self, blocks: Iterator[list[Outcome]]) -> None:
        waiting: list[Outcome] = []
        seen = step = 0
        for block in blocks:
            if (
                self._writer
                and self._ranks.rank == 0
                and (lines := [line for outcome in block for line in outcome.lines])
            ):
                self._writer.write(lines)
            # Updates are of one size, so that no metric's rounding depends on the pacing.
            step = step or self._scorer.update_size(block[0])
            waiting += block
            seen += len(block)
            ready = len(waiting) - len(waiting) % step
            for start in range(0, ready, step):
                self._update(waiting[start : start + step])
            del waiting[:ready]
        if waiting:
            self._update(waiting)
        for source in self._other, self._writer and self._writer.saved:
            if source:
                source.require_count(seen)

    def _update(self, outcomes: Sequence[Outcome]) -> None:
        if self._ours:
            self._ours.update(*self._scorer.metric_inputs(outcomes))
        self._tally.add(outcomes)
        if self._writer:
            self._resumed += sum(outcome.examples for outcome in outcomes if not outcome.lines)
        self._digest.update("".join([outcome.fingerprint for outcome in outcomes]).encode())
        if self._figures:
            self._figures.update([outcome.prediction for outcome in outcomes])
        if self._other:
            self._changes.add(outcomes)
            if self._theirs:
                others = [outcome.other for outcome in outcomes if outcome.other]
                self._theirs.update(*self._other.scorer.metric_inputs(others))

    def _scores(self) -> dict[str, Any]:
        ours, against = self._ours, None
        if self._other:
            compared = ours.against(self._theirs) if ours and self._theirs else Against()
            against = replace(compared, name=self._other.name, **self._changes.fields())
        if not ours:
            return {"metrics": {}, "against": against}
        return {
            "metrics": ours.compute(),
            "intervals": ours.intervals(),
            "per_class": ours.per_class(),
            "against": against,
        }

    def _notes(self, first: Any, server: ServerTimes | None) -> Iterator[str]:
        runs = [self._run, *([self._other.run] if isinstance(self._other, ServedOther) else [])]
        for run in runs:
            start = "" if run is self._run else f"For {run.model.name}: "
            own = *run.processor.notes, *run.sender.figures.notes
            yield from (note if run.model.name in note.split() else start + note for note in own)
        yield from (
            self._ours.notes(self._theirs) if self._ours else ["The examples have no labels."]
        )
        if server and server.cache_hits:
            yield (
                f"The server's cache answered {server.cache_hits:,} of {server.requests:,} "
                "requests, so the speed is not the model's."
            )
        if not has_named_label(self._run.processor.as_example(first)) and (
            pairs := self._tally.better_pairing()
        ):
            listed = ", ".join(f"{old} as {new}" for old, new in list(pairs.items())[:_PAIRS_SHOWN])
            note = (
                "The data's labels are bare ids, and were read as the model's. Another pairing "
                f"would score far higher ({listed}): if the data numbers its classes otherwise, "
                "give their names."
            )
            _log.warning("%s", note)
            yield note


def _fork(data: Numbered) -> tuple[Iterator[tuple[int, Any]], Iterator[tuple[int, Any]]]:
    """Two readers of one pass. Unlike with a bare `tee`, each meets the error that ends it."""

    def caught() -> Iterator[Any]:
        try:
            yield from data
        except Exception as error:
            yield error

    def raised(items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item

    first, second = tee(caught())
    return raised(first), raised(second)

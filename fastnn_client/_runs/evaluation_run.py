"""One evaluation, from the data to the report."""

import copy
import hashlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from itertools import chain, tee
from typing import Any

from fastnn_client._errors import FastNNError, InputError
from fastnn_client._predictions.output_files import LinesWriter
from fastnn_client._reports.report import Report, Run, Timing
from fastnn_client._reports.server_times import ServerStatistics
from fastnn_client._runs import provenance
from fastnn_client._runs.against import Changes, SavedOther, ServedOther
from fastnn_client._runs.batching import nbytes
from fastnn_client._runs.latency import Latencies
from fastnn_client._runs.metric_set import MetricSet
from fastnn_client._runs.outcomes import ExampleScorer, Outcome, Scorer
from fastnn_client._runs.pipeline import Numbered
from fastnn_client._runs.progress import estimate, progress_bar
from fastnn_client._runs.ranks import Ranks
from fastnn_client._runs.sharding import require_same, share
from fastnn_client._runs.tally import Tally
from fastnn_client.metrics import Metric

_EXAMPLES_AN_UPDATE = 256
_BYTES_AN_UPDATE = 2**22
_EXAMPLES_AN_EXCHANGE = 256
_BATCHES_AN_EXCHANGE = 8


@dataclass
class Evaluation:
    """Every rank scores every outcome in the data's order, so any metric gives what it would in
    one process, and a resumed run what it would unbroken.

    Attributes:
        scorer: Runs the model.
        metrics: The user's, if any.
        options: What the user chose beside the processor's options, for the record.
        writer: Of the file of predictions, if one is wanted.
        other: The model to compare against, if any.
    """

    scorer: Scorer
    metrics: Mapping[str, Metric] | Metric | None
    options: Mapping[str, Any]
    ranks: Ranks
    writer: LinesWriter | None = None
    other: ServedOther | SavedOther | None = None

    def run(self, data: Any, progress: bool) -> Report:
        scorer, ranks, processor = self.scorer, self.ranks, self.scorer.processor
        self._ours = MetricSet(self.metrics, scorer.default_metrics())
        if self.other:
            self._theirs = MetricSet(copy.deepcopy(self.metrics), self.other.default_metrics())
        self._tally, self._changes, self._digest = (
            Tally(),
            Changes(),
            hashlib.blake2b(digest_size=8),
        )
        self._resumed = 0
        self._figures = processor.run_figures() if processor else None
        began_at, statistics = datetime.now(timezone.utc), ServerStatistics(scorer.sender.client)
        began, total = time.perf_counter(), estimate(data)
        with ExitStack() as stack:
            if self.writer:
                self._begin_writing(self.writer)
                if ranks.rank == 0:
                    stack.enter_context(self.writer.writing())
            own_total, shown = total and -(-total // ranks.size), progress and ranks.rank == 0
            advance = stack.enter_context(progress_bar("Evaluating", own_total, shown))
            blocks = stack.enter_context(closing(self._outcomes(share(data, ranks), advance)))
            step = _EXAMPLES_AN_EXCHANGE if processor else _BATCHES_AN_EXCHANGE
            self._score(ranks.merge(blocks, step))
        require_same(ranks.gather(ranks.checksum))
        if not self._tally.examples:
            raise InputError("there are no examples to evaluate")
        self._ours.compute()
        seconds = time.perf_counter() - began
        timing = provenance.time_shares(
            scorer.sender, seconds, statistics.since(scorer.sender.version)
        )
        digest = self._digest.hexdigest()
        run = provenance.describe_run(
            scorer.sender, processor, data, digest, began_at, self.options
        )
        return self._report(max(ranks.gather(seconds)), timing, run)

    def _begin_writing(self, writer: LinesWriter) -> None:
        sender, processor = self.scorer.sender, self.scorer.processor
        output = self.options.get("output")
        writer.begin(provenance.run_identity(sender, processor, scored=True, output=output))
        if len(set(self.ranks.gather(writer.saved.count if writer.saved else 0))) > 1:
            raise InputError(f"to resume, every rank must see the same {writer.path}")

    def _outcomes(
        self, data: Numbered, advance: Callable[[int], None]
    ) -> Generator[list[Outcome], None, None]:
        if self.other is None:
            yield from self._own_outcomes(iter(data), advance)
            return
        ours, theirs = _fork(data)
        with (
            closing(self._own_outcomes(ours, advance)) as blocks,
            closing(self.other.outcomes(theirs)) as others,
        ):
            for block in blocks:
                for outcome in block:
                    outcome.other = next(others)
                yield block

    def _own_outcomes(
        self, data: Iterator[tuple[int, Any]], advance: Callable[[int], None]
    ) -> Generator[list[Outcome], None, None]:
        """Those that are saved already, and then the model's."""
        if self.writer and (saved := self.writer.saved):
            for index, example in data:
                if index >= saved.count:
                    data = chain([(index, example)], data)
                    break
                fingerprint, name = self.scorer.identify(index, example)
                lines = saved.take(index, fingerprint, name)
                with saved.reading(name):
                    outcome = self.scorer.restore(index, example, lines)
                advance(1)
                yield [outcome]
        yield from self.scorer.outcomes(data, advance, saving=self.writer is not None)

    def _score(self, blocks: Iterator[list[Outcome]]) -> None:
        waiting: list[Outcome] = []
        seen = step = 0
        for block in blocks:
            lines = [line for outcome in block for line in outcome.lines]
            if lines and self.writer and self.ranks.rank == 0:
                self.writer.write(lines)
            # Updates are of one size, so that no metric's rounding depends on the pacing.
            step = step or self._update_size(block[0])
            waiting += block
            seen += len(block)
            ready = len(waiting) - len(waiting) % step
            for start in range(0, ready, step):
                self._update(waiting[start : start + step])
            del waiting[:ready]
        if waiting:
            self._update(waiting)
        for source in self.other, self.writer and self.writer.saved:
            if source:
                source.require_count(seen)

    def _update_size(self, first: Outcome) -> int:
        if self.scorer.processor is None:
            return 1
        size = nbytes(first.prediction) if isinstance(first.prediction, Mapping) else 0
        return max(min(_EXAMPLES_AN_UPDATE, _BYTES_AN_UPDATE // max(size, 1)), 1)

    def _update(self, outcomes: Sequence[Outcome]) -> None:
        self._ours.update(*self.scorer.metric_inputs(outcomes))
        self._tally.add(outcomes)
        if self.writer:
            self._resumed += sum(outcome.examples for outcome in outcomes if not outcome.lines)
        self._digest.update("".join(outcome.fingerprint for outcome in outcomes).encode())
        if self._figures:
            self._figures.update([outcome.prediction for outcome in outcomes])
        if self.other:
            others = [outcome.other for outcome in outcomes if outcome.other]
            self._theirs.update(*self.other.scorer.metric_inputs(others))
            self._changes.add(outcomes)

    def _report(self, seconds: float, timing: Timing, run: Run) -> Report:
        scorer, sender, tally = self.scorer, self.scorer.sender, self._tally
        versions = set(self.ranks.gather(sender.version)) - {""}
        if len(versions) > 1:
            raise FastNNError(
                f"the ranks were answered by versions {', '.join(sorted(versions))} of the model: "
                "name one with model_version"
            )
        latencies = Latencies()
        for own in self.ranks.gather(sender.latencies):
            latencies.merge(own)
        if isinstance(scorer, ExampleScorer):
            timing = replace(timing, **scorer.pipeline.settled_size())
        against = None
        if self.other:
            compared = self._ours.against(self._theirs)
            against = replace(compared, name=self.other.name, **self._changes.fields())
        # A speed would count the examples of the earlier run, and only this run's time.
        resumed = self._resumed
        figures = (
            self._figures.compute(float("nan") if resumed else seconds) if self._figures else {}
        )
        return Report(
            metrics=self._ours.compute(),
            intervals=self._ours.intervals(),
            per_class=self._ours.per_class(),
            against=against,
            figures={name: value for name, value in figures.items() if value == value},
            examples=tally.examples,
            resumed=resumed,
            seconds=seconds,
            latency=latencies.summary(),
            timing=timing,
            truncated=tally.truncated,
            model_name=sender.client.model_name,
            model_version=min(versions, default=""),
            protocol=sender.client.client_type,
            task=scorer.processor.task if scorer.processor else None,
            confusion=tally.confusion(),
            worst_errors=tally.worst_errors(),
            run=run,
        )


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

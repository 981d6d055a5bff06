"""Sends the calls of one run, measures them, and splits one that was too large."""

import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from fastnn_client import _errors as errors
from fastnn_client._clients.mapping import InFlight, most_concurrency
from fastnn_client._clients.pacing import Load, Pacer
from fastnn_client._errors import FastNNError
from fastnn_client._protocol.arguments import check_count
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.served_model import ServedModel, read_record
from fastnn_client._runs.batch_effects import depends_on_batch
from fastnn_client._runs.batching import Budget, Group, Window
from fastnn_client._runs.callers import Answer, Caller
from fastnn_client._runs.latency import Latencies
from fastnn_client._transports.deadline import Deadline
from fastnn_client.processors.examples import BatchNumber, name_example
from fastnn_client.processors.rows import Rows

_log = logging.getLogger("fastnn_client")

_MOST_AT_FIRST = 32
_NOT_ABOUT_SIZE = (errors.ModelNotFound, errors.AccessDenied, errors.Unavailable)
_NAMED_EXAMPLES = 8
_TOKENS_A_ROW = 8  # what a row costs beside its tokens, roughly
_SECONDS_TO_RELOAD = 0.5
SENT_ALONE = (
    "Rows were sent alone and in turn, as this model's answer for a row depends on the others "
    "in its batch. Give batch_tokens to send batches anyway."
)


class Job(NamedTuple):
    """A call that is ready to be sent. `size` is the least scale that allows it."""

    group: Group
    payload: Any
    size: float


@dataclass
class Figures:
    """What a run has measured and settled on, for its report.

    Attributes:
        waited: The seconds that it has spent waiting for answers.
        size: The most rows and tokens in a request, where the run made the batches.
        notes: What the report should say of how the rows were sent.
    """

    latencies: Latencies = field(default_factory=Latencies)
    waited: float = 0.0
    concurrency: int = 0
    size: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def add(self, later: "Figures", workers: int = 1) -> None:
        """Take in the figures of one of so many workers."""
        if not later.concurrency:
            return
        self.latencies.merge(later.latencies)
        self.waited += later.waited / workers
        self.concurrency, self.size = later.concurrency * workers, later.size
        self.notes = tuple(dict.fromkeys([*self.notes, *later.notes]))


class Sender:
    """Keeps as many calls in flight as its pacer says, and gives their answers in order."""

    _is_finalizing = staticmethod(sys.is_finalizing)  # a run held at exit outlives our modules

    def __init__(
        self,
        caller: Caller,
        model: ServedModel,
        call: Call,
        budget: Budget,
        concurrency: int | None,
    ) -> None:
        self._caller, self._model, self.call, self._budget = caller, model, call, budget
        self.session = session = caller.session
        given = None if concurrency is None else check_count("concurrency", concurrency, 1)
        # For each instance, one request runs and one waits. Triton's dynamic batcher cannot join
        # a third of another length, and spins while it holds one.
        first = 2 * model.spec.instances * len(session.replicas.members)
        first = min(max(first, caller.first_concurrency), _MOST_AT_FIRST)
        most = most_concurrency(session, model.spec)
        self._is_sized = caller.joins_examples and not budget.is_fixed
        self._may_resend = session.settings.retries != 0
        self.pacer = Pacer(given or first, given or most, call.timeout, self._is_sized)
        self.figures = Figures()
        self._has_tokens = self._has_warned = False
        self._running: InFlight[Answer] = InFlight(session, self.pacer, call.timeout)
        self._jobs: deque[Job] = deque()
        self._began = monotonic()

    @property
    def has_room(self) -> bool:
        return self._running.has_room

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def prepare(self, group: Group) -> Job:
        self._has_tokens |= bool(group.rows.lengths.any())
        return Job(group, self._caller.prepare(group.rows), self._budget.size(group.rows))

    def start(self, job: Job, is_last: bool) -> None:
        if self._jobs or not is_last:  # a lone call needs no thread, and is made in `take`
            self._running.start(self._sending(job), partial(self._weigh, job))
        self._jobs.append(job)

    async def take(self) -> list[tuple[Job, Answer]]:
        """The oldest job with its answer, or else its parts with theirs."""
        job, running, figures, began = (
            self._jobs.popleft(),
            self._running,
            self.figures,
            monotonic(),
        )
        try:
            done = [
                (job, await (running.take() if running else running.run_now(self._sending(job))))
            ]
        except FastNNError as error:
            done = await self._in_pieces(job, error)
        figures.waited += monotonic() - began
        for own, answer in done:
            figures.latencies.add(answer.seconds, self._caller.count_rows(own.group.rows))
        return done

    async def check_batching(self, window: Window) -> None:
        """Before a window is sent, find out whether its rows must go alone."""
        budget = self._budget
        is_ours = self._is_sized and not budget.is_given and budget.most_rows > 1
        if window.sent or not (is_ours and self._may_resend):
            return
        job = None

        async def send(rows: Rows) -> Any:
            nonlocal job
            job = self.prepare(Group(window, rows))
            return (await self._running.run_now(self._sending(job))).outputs

        try:
            if await depends_on_batch(self._caller, self._model, window, budget, send):
                budget.most_rows = 1
                self.pacer.limit_concurrency(1)  # or the server's own batcher would join them
                self.figures.notes += (SENT_ALONE,)
                _log.warning("%s", SENT_ALONE)
        except FastNNError as error:
            assert job is not None
            raise _named(job, error) from error

    async def require_same_model(self) -> None:
        """A reload in place keeps the connection, so only the config shows it."""
        model, seconds = self._model, monotonic() - self._began
        if not model.record.weights or seconds < _SECONDS_TO_RELOAD:
            return
        now = None
        with suppress(FastNNError):  # every answer is in
            spec = (await self.session.pin_model(Deadline.of(self.call).within(2))).spec
            now = read_record(spec.parameters, model.model_version).weights
        if now and now != model.record.weights:
            raise errors.ModelChanged(
                f"version {model.model_version} of model {model.name!r} got other weights during "
                "the run, so the results are those of two models"
            )

    def close(self) -> None:
        """Cancel the calls in flight, and note where the pacing stands. It can be used again."""
        if self._is_finalizing():
            return
        self._running.close()
        self._running = InFlight(self.session, self.pacer, self.call.timeout)
        self._jobs.clear()
        (scale, self.figures.concurrency), budget = self.pacer.settled, self._budget
        if self._caller.joins_examples:
            rows = budget.rows_at(scale, int(self._has_tokens))
            tokens = budget.tokens_at(scale) if self._has_tokens else None
            self.figures.size = {"batch_rows": rows, "batch_tokens": tokens}

    def _sending(self, job: Job) -> Callable[[Deadline], Awaitable[Answer]]:
        call = self.call.for_item(job.group.rows[0].index) if self.call.request_id else self.call
        return partial(self._caller.send, job.payload, call)

    def _weigh(self, job: Job, answer: Answer) -> Load:
        if not self._caller.joins_examples:
            return answer.load
        rows = job.group.rows
        work = int(rows.lengths.sum()) + _TOKENS_A_ROW * len(rows)
        return answer.load._replace(work=work, could_grow=job.group.could_grow)

    async def _in_pieces(self, job: Job, error: FastNNError) -> list[tuple[Job, Answer]]:
        """Send a failed job again in halves, if its size was our choice and may be the cause."""
        done: list[tuple[Job, Answer]] = []
        try:
            await self._send_halves(job, error, done)
        except FastNNError as final:
            if self._is_sized and job.size > 1 and _may_be_too_large(job, error) and not done:
                final.args = (
                    f"{str(final).rstrip('.')}. The run had enlarged that request to "
                    f"{len(job.group.rows)} rows, which may have been too much for the model's "
                    "memory. To fix the size, give --batch-tokens 1024 (batch_tokens=)",
                )
            raise
        if not self._has_warned:
            self._has_warned = True
            rows = len(job.group.rows)
            _log.warning(
                "a request of %d rows failed, so the run goes on with smaller ones: %s", rows, error
            )
        return done

    async def _send_halves(
        self, job: Job, error: FastNNError, done: list[tuple[Job, Answer]]
    ) -> None:
        can_split = self._is_sized and self._may_resend and len(job.group.rows) > 1
        if not (can_split and _may_be_too_large(job, error)):
            raise _named(job, error) from error
        if job.size > self.pacer.scale / 2:
            self.pacer.too_large(job.size)
        # Each try at a silent server takes a whole timeout, so there is only one more.
        most = 1 if _went_unanswered(error) else self.pacer.scale
        pieces = self._halves(job)
        while pieces:
            piece = pieces.pop(0)
            if piece.size > most and len(piece.group.rows) > 1:
                pieces[:0] = self._halves(piece)
                continue
            try:
                done.append((piece, await self._running.run_now(self._sending(piece))))
            except FastNNError as again:
                await self._send_halves(piece, again, done)

    def _halves(self, job: Job) -> list[Job]:
        window, rows, _ = job.group
        half = len(rows) // 2
        return [self.prepare(Group(window, own)) for own in (rows[:half], rows[half:])]


def _named(job: Job, error: FastNNError) -> FastNNError:
    """The error, with the examples that the job held."""
    window, rows, _ = job.group
    places = window.owners(rows)
    names = [name_example(window.examples[p], window.indices[p]) for p in places[:_NAMED_EXAMPLES]]
    more = f" and {len(places) - len(names)} more" if len(places) > len(names) else ""
    start = "" if type(window.indices[0]) is BatchNumber else "the request for "
    return type(error)(f"{start}{'; '.join(names)}{more} failed: {error}")


def _went_unanswered(error: FastNNError) -> bool:
    """A timeout, ours or a gateway's, or a connection that broke under the request."""
    if isinstance(error, errors.Unavailable):
        return error.may_have_run
    return isinstance(error, errors.TransportError) and not isinstance(error, errors.ConnectError)


def _may_be_too_large(job: Job, error: FastNNError) -> bool:
    if _went_unanswered(error):
        return job.size > 1
    return isinstance(error, errors.ServerError) and not isinstance(error, _NOT_ABOUT_SIZE)

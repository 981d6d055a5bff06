"""Many jobs at once: lazily, in order, and never far ahead of their reader."""

import sys
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from fastnn_client._clients.pacing import Load, Pacer
from fastnn_client._clients.send import default_concurrency, request
from fastnn_client._clients.session import Session
from fastnn_client._errors import FastNNError, InputError, Unavailable
from fastnn_client._protocol.arguments import check_count
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.outputs import Outputs
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.retrying import never_ran
from fastnn_client._transports.waiting import WorkerPool

Result = TypeVar("Result")
Work = Callable[[Session, Any, Call, Deadline], Awaitable[Result]]
Job = Callable[[Deadline], Awaitable[Result]]

_MOST_REQUESTS = 64
_MOST_STREAMS = 256  # a language model's server joins that many prompts


class _Started(NamedTuple):
    job: Job[Any]
    weigh: Callable[[Any], Load]
    generation: int
    concurrency: int


def most_concurrency(session: Session, spec: ModelSpec) -> int:
    """How far a pacer may raise it. Without retries, finding the queue full would end the run."""
    if session.settings.retries == 0:
        return 1
    return _MOST_STREAMS if spec.decoupled else _MOST_REQUESTS


def _weigh_reply(batch: Any, outputs: Any) -> Load:
    """A batch's load, or a prompt's: a completion's work is its length."""
    if not isinstance(outputs, Outputs):
        return Load(len(outputs.text) + 1, outputs.time_to_first_piece or 0.0)
    values = (*(batch.values() if isinstance(batch, Mapping) else batch), *outputs.values())
    return Load(1, outputs.request_seconds, sum(getattr(value, "nbytes", 0) for value in values))


class InFlight(Generic[Result]):
    """Keeps as many jobs running as its pacer says, and gives their results in order."""

    # The exit handlers have then stopped the pool, and every module's names may be gone.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, session: Session, pacer: Pacer, timeout: float) -> None:
        self._session, self._pacer, self._timeout = session, pacer, timeout
        self._pool_size = pacer.most_concurrency
        self._pool: WorkerPool[tuple[Result, bool]] | None = None
        self._started: deque[_Started] = deque()
        self._next_start = 0.0

    def __len__(self) -> int:
        return len(self._started)

    @property
    def has_room(self) -> bool:
        # Where the pool's size is the limit, one more job waits there for a free worker.
        concurrency = self._pacer.concurrency
        return len(self._started) < concurrency + (concurrency == self._pool_size)

    def start(self, job: Job[Result], weigh: Callable[[Result], Load]) -> None:
        """Start a job. `weigh` tells the pacer what its result amounted to."""
        pacer, now = self._pacer, monotonic()
        delay = max(self._next_start - now, 0)
        self._next_start = now + delay + pacer.interval
        if self._pool is None:
            self._pool = self._session.io.pool(self._pool_size, None)
        self._pool.start(partial(self._run, job, delay))
        self._started.append(_Started(job, weigh, pacer.generation, pacer.concurrency))

    async def take(self) -> Result:
        """The result of the oldest job, or its error."""
        assert self._pool is not None
        started, began = self._started.popleft(), monotonic()
        try:
            result, refused = await self._pool.take()
        except Unavailable as error:
            if not (never_ran(error) and self._pacer.too_many(started.concurrency)):
                raise
            result, refused = await self._run(started.job, 0, None)
        now = monotonic()
        load = started.weigh(result)._replace(refused=refused)
        self._pacer.record(load, started.generation, now, now - began)
        return result

    async def run_now(self, job: Job[Result]) -> Result:
        """Run a job out of turn, in the caller's own thread or task."""
        return (await self._run(job, 0, None))[0]

    def close(self) -> None:
        if self._pool is not None and not self._is_finalizing():
            self._pool.close()

    async def _run(
        self, job: Job[Result], delay: float, cancellation: Cancellation | None
    ) -> tuple[Result, bool]:
        """The result, and whether the server refused a request meanwhile."""
        session = self._session
        if delay:
            await session.io.sleep(delay, cancellation)
        before = session.refusals
        result = await job(session.deadline(self._timeout, cancellation))
        return result, session.refusals != before


class OrderedMap(Generic[Result]):
    """Runs `work` on each item, with one version of the model.

    Args:
        keep: Copies an item, as the source may reuse its buffers.
        noun: What an error calls an item.
        concurrency: Left out, it is found from the throughput.
    """

    def __init__(
        self,
        session: Session,
        work: Work[Result],
        items: Iterable[Any] | AsyncIterable[Any],
        keep: Callable[[Any], Any],
        noun: str,
        call: Call,
        concurrency: int | None,
    ) -> None:
        self._session, self._work, self._keep, self._noun = session, work, keep, noun
        self._call = call
        self._given = None if concurrency is None else check_count("concurrency", concurrency, 1)
        if isinstance(items, str | bytes | Mapping):
            raise InputError(
                f"expected an item for each {noun}, got a single {type(items).__name__}"
            )
        suspends = isinstance(items, AsyncIterable) and not session.io.blocks
        self._items: Any = aiter(items) if suspends else iter(items)  # type: ignore[arg-type]
        self._running: InFlight[Result] | None = None
        self._pulled = 0
        self._source_error: Exception | None = None

    async def next(self) -> Result | None:
        while self._items is not None and (self._running is None or self._running.has_room):
            try:
                item = self._keep(await self._pull())
            except StopAsyncIteration:
                self._items = None
            except Exception as error:  # raised after the results that came before it
                self._items, self._source_error = None, error
            else:
                if self._running is None:
                    self._running = await self._begin()
                job = partial(self._run, item, self._pulled)
                self._running.start(job, partial(_weigh_reply, item))
                self._pulled += 1
        if self._running:
            return await self._running.take()
        if self._source_error is not None:
            raise self._source_error
        return None

    def close(self) -> None:
        self._items = None
        if self._running is not None:
            self._running.close()

    async def _pull(self) -> Any:
        if not isinstance(self._items, Iterator):
            return await anext(self._items)
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None

    async def _begin(self) -> InFlight[Result]:
        session, timeout = self._session, self._call.timeout
        model = await session.pin_model(Deadline.of(self._call))
        self._call = self._call.pinned_to(model)
        first = self._given or default_concurrency(session, model.spec)
        most = self._given or most_concurrency(session, model.spec)
        return InFlight(session, Pacer(first, most, timeout), timeout)

    async def _run(self, item: Any, index: int, deadline: Deadline) -> Result:
        try:
            return await self._work(self._session, item, self._call.for_item(index), deadline)
        except FastNNError as error:
            error.args = (f"{self._noun} {index}: {error}",)
            raise


def map_batches(
    session: Session,
    batches: Iterable[Any] | AsyncIterable[Any],
    call: Call,
    concurrency: int | None,
) -> OrderedMap[Outputs]:
    return OrderedMap(session, request, batches, session.snapshot, "batch", call, concurrency)

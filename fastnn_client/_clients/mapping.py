"""Many jobs at once: lazily, in order, and never far ahead of their reader."""

import sys
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from fastnn_client._binding.containers import snapshot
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

_MOST_REQUESTS = 64
_MOST_STREAMS = 256  # a language model's server joins that many prompts


class _Started(NamedTuple):
    item: Any
    position: int
    generation: int
    concurrency: int


def most_concurrency(session: Session, spec: ModelSpec) -> int:
    """How far a pacer may raise it. Without retries, finding the queue full would end the run."""
    if session.settings.retries == 0:
        return 1
    return _MOST_STREAMS if spec.decoupled else _MOST_REQUESTS


def weigh_reply(batch: Any, outputs: Any) -> Load:
    """A batch's load, or a prompt's: a completion's work is its length."""
    if not isinstance(outputs, Outputs):
        return Load(len(outputs.text) + 1, outputs.time_to_first_piece or 0.0)
    values = (*(batch.values() if isinstance(batch, Mapping) else batch), *outputs.values())
    return Load(1, outputs.request_seconds, sum(getattr(value, "nbytes", 0) for value in values))


class OrderedMap(Generic[Result]):
    """Runs `work` on each item, with one version of the model.

    Args:
        keep: Copies an item, as the source may reuse its buffers.
        noun: What an error calls an item. With `None`, the caller names it.
        concurrency: Left out, it is found from the throughput.
        weigh: Tells the pacer what an item and its result amounted to.
        pacer: In place of one that sets the concurrency alone.

    Attributes:
        item: The item whose result or error `next` gave last.
        waited: The seconds that `next` has spent waiting for results.
    """

    # The exit handlers have then stopped the pool, and every module's names may be gone.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(
        self,
        session: Session,
        work: Work[Result],
        items: Iterable[Any] | AsyncIterable[Any],
        keep: Callable[[Any], Any],
        noun: str | None,
        call: Call,
        concurrency: int | None,
        weigh: Callable[[Any, Result], Load] = weigh_reply,
        pacer: Pacer | None = None,
    ) -> None:
        self._session, self._work, self._keep, self._noun = session, work, keep, noun
        self._call, self._weigh, self._pacer = call, weigh, pacer
        self._given = None if concurrency is None else check_count("concurrency", concurrency, 1)
        if isinstance(items, str | bytes | Mapping):
            raise InputError(
                f"expected an item for each {noun}, got a single {type(items).__name__}"
            )
        suspends = isinstance(items, AsyncIterable) and not session.io.blocks
        self._items: Any = aiter(items) if suspends else iter(items)  # type: ignore[arg-type]
        self._pool: WorkerPool[Result] | None = None
        self._started: deque[_Started] = deque()
        self._pool_size = self._pulled = 0
        self._source_error: Exception | None = None
        self.item: Any = None
        self.waited = 0.0

    async def next(self) -> Result | None:
        while self._items is not None and not self._is_full():
            try:
                item = self._keep(await self._pull())
            except StopAsyncIteration:
                self._items = None
            except Exception as error:  # raised after the results that came before it
                self._items, self._source_error = None, error
            else:
                await self._start(item)
        if self._started:
            return await self._take()
        self.item = None
        if self._source_error is not None:
            raise self._source_error
        return None

    async def run_now(self, item: Any, index: int = 0) -> Result:
        """Run one item out of turn."""
        return await self._run(item, index, None)

    def close(self) -> None:
        self._items = None
        if self._pool is not None and not self._is_finalizing():
            self._pool.close()

    def _is_full(self) -> bool:
        # Where the pool's size is the limit, one more item waits there for a free worker.
        if self._pacer is None:
            return False
        pacer = self._pacer
        return len(self._started) >= pacer.concurrency + (pacer.concurrency == self._pool_size)

    async def _pull(self) -> Any:
        if not isinstance(self._items, Iterator):
            return await anext(self._items)
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None

    async def _start(self, item: Any) -> None:
        if self._pool is None or self._pacer is None:
            session, deadline = self._session, Deadline(self._call.timeout)
            version = self._call.version or await session.pin_version(deadline)
            self._call = self._call._replace(version=version)
            spec = (session.binder or await session.describe(deadline)).spec
            first = self._given or default_concurrency(session, spec)
            most = self._given or most_concurrency(session, spec)
            self._pacer = self._pacer or Pacer(first, most, self._call.timeout)
            self._pool_size = self._pacer.most_concurrency
            self._pool = session.io.pool(self._pool_size, None)
        pacer = self._pacer
        self._pool.start(partial(self._run, item, self._pulled))
        self._started.append(_Started(item, self._pulled, pacer.generation, pacer.concurrency))
        self._pulled += 1

    async def _take(self) -> Result:
        assert self._pool is not None and self._pacer is not None
        started, began = self._started.popleft(), monotonic()
        self.item = started.item
        try:
            result = await self._pool.take()
        except Unavailable as error:
            if not (never_ran(error) and self._pacer.too_many(started.concurrency)):
                raise
            result = await self.run_now(started.item, started.position)
        now = monotonic()
        self.waited += now - began
        self._pacer.record(self._weigh(started.item, result), started.generation, now, now - began)
        return result

    async def _run(self, item: Any, index: int, cancellation: Cancellation | None) -> Result:
        deadline = self._session.deadline(self._call.timeout, cancellation)
        try:
            return await self._work(self._session, item, self._call, deadline)
        except FastNNError as error:
            if self._noun:
                error.args = (f"{self._noun} {index}: {error}",)
            raise


def map_batches(
    session: Session,
    batches: Iterable[Any] | AsyncIterable[Any],
    call: Call,
    concurrency: int | None,
) -> OrderedMap[Outputs]:
    return OrderedMap(session, request, batches, snapshot, "batch", call, concurrency)

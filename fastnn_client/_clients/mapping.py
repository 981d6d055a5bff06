"""Many jobs at once: lazily, in order, and never far ahead of their reader."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from fastnn_client._clients.send import default_concurrency, request
from fastnn_client._clients.session import Session
from fastnn_client._rules.arguments import check_count
from fastnn_client._rules.containers import snapshot
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.waiting import WorkerPool
from fastnn_client._values.call_options import Call
from fastnn_client._values.errors import FastNNError, InputError
from fastnn_client._values.outputs import Outputs

Result = TypeVar("Result")
Work = Callable[[Session, Any, Call, Deadline], Awaitable[Result]]


class OrderedMap(Generic[Result]):
    """Holds one item more than `concurrency`, so that a free worker need not wait for the next."""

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
        self._concurrency = (
            None if concurrency is None else check_count("concurrency", concurrency, 1)
        )
        if isinstance(items, str | bytes | Mapping):
            raise InputError(
                f"expected an item for each {noun}, got a single {type(items).__name__}"
            )
        suspends = isinstance(items, AsyncIterable) and not session.io.blocks
        self._items: Any = aiter(items) if suspends else iter(items)  # type: ignore[arg-type]
        self._crew: WorkerPool[Result] | None = None
        self._started = 0
        self._source_error: Exception | None = None

    async def next(self) -> Result | None:
        crew = self._crew
        while self._items is not None and not (crew and len(crew) > (self._concurrency or 0)):
            try:
                item = self._keep(await self._pull())
            except StopAsyncIteration:
                self._items = None
            except Exception as error:  # raised after the results that came before it
                self._items, self._source_error = None, error
            else:
                crew = await self._begin() if crew is None else crew
                crew.start(partial(self._run, item, self._started))
                self._started += 1
        if crew:
            return await crew.take()
        if self._source_error is not None:
            raise self._source_error
        return None

    def close(self) -> None:
        self._items = None
        if self._crew is not None:
            self._crew.close()

    async def _pull(self) -> Any:
        if not isinstance(self._items, Iterator):
            return await anext(self._items)
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None

    async def _begin(self) -> WorkerPool[Result]:
        session, deadline = self._session, Deadline(self._call.timeout)
        self._call = self._call._replace(version=await session.pin_version(deadline))
        spec = (session.binder or await session.describe(deadline)).spec
        self._concurrency = self._concurrency or default_concurrency(session, spec)
        self._crew = session.io.pool(self._concurrency, None)
        return self._crew

    async def _run(self, item: Any, index: int, cancellation: Cancellation | None) -> Result:
        deadline = self._session.deadline(self._call.timeout, cancellation)
        try:
            return await self._work(self._session, item, self._call, deadline)
        except FastNNError as error:
            error.args = (f"{self._noun} {index}: {error}",)
            raise


def map_batches(
    session: Session,
    batches: Iterable[Any] | AsyncIterable[Any],
    call: Call,
    concurrency: int | None,
) -> OrderedMap[Outputs]:
    return OrderedMap(session, request, batches, snapshot, "batch", call, concurrency)

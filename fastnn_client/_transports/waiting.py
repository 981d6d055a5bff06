"""Waiting and background work, with threads for the blocking client and tasks for asyncio."""

import asyncio
import contextlib
import copy
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from fastnn_client._errors import AccessDenied, FastNNError, RequestTimeout
from fastnn_client._transports.deadline import Cancellation, Deadline
from fastnn_client._transports.worker_pools import (
    Job,
    TaskPool,
    ThreadPool,
    WorkerPool,
    run_blocking,
    start_thread,
)

__all__ = ["AsyncIO", "BlockingIO", "IOMode", "Mailbox", "WorkerPool", "run_blocking"]

_Result = TypeVar("_Result")
_Work = Callable[[], Coroutine[Any, Any, _Result]]


class IOMode(Protocol):
    """All that differs between the blocking client and the asyncio one, above the sockets."""

    blocks: bool

    async def sleep(self, seconds: float, cancellation: Cancellation | None) -> None: ...

    def pool(self, size: int, parent: Cancellation | None) -> WorkerPool[Any]: ...

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None: ...

    def spawn(self, job: Job[None], parent: Cancellation) -> None:
        """Run `job` in the background until it ends or `parent` is cancelled."""

    async def share(self, key: Hashable, work: _Work[_Result], deadline: Deadline) -> _Result:
        """The result of `work`, or of the same work if it is already under way."""

    async def finish(self, users_own: Awaitable[_Result], deadline: Deadline) -> _Result:
        """The result of an `async` function of the user's."""


class BlockingIO:
    blocks = True

    async def sleep(self, seconds: float, cancellation: Cancellation | None) -> None:
        if cancellation is None:
            return time.sleep(seconds)
        asleep = threading.Lock()
        asleep.acquire()
        cancellation.watch(asleep.release)
        try:
            asleep.acquire(timeout=seconds)
        finally:
            cancellation.unwatch(asleep.release)

    def pool(self, size: int, parent: Cancellation | None) -> WorkerPool[Any]:
        return ThreadPool(size, parent)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        def wait_and_call() -> None:
            run_blocking(self.sleep(seconds, exiting))
            if not exiting.cancelled:
                callback()

        exiting = Cancellation()
        start_thread(wait_and_call, stop=exiting.cancel)

    def spawn(self, job: Job[None], parent: Cancellation) -> None:
        def run() -> None:
            try:
                run_blocking(job(cancellation))
            finally:
                cancellation.detach()

        cancellation = Cancellation(parent)
        start_thread(run, stop=cancellation.cancel)

    async def share(self, key: Hashable, work: _Work[_Result], deadline: Deadline) -> _Result:
        return await work()  # threads are too few for their repeats to matter

    async def finish(self, users_own: Awaitable[_Result], deadline: Deadline) -> _Result:
        with ThreadPoolExecutor(1) as thread:  # this one may be running a loop already
            running = thread.submit(copy_context().run, asyncio.run, _in_time(users_own, deadline))
            return running.result()


class AsyncIO:
    """For one event loop."""

    blocks = False

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly
        self._under_way: dict[Hashable, asyncio.Future[Any]] = {}

    async def sleep(self, seconds: float, cancellation: Cancellation | None) -> None:
        await asyncio.sleep(seconds)

    def pool(self, size: int, parent: Cancellation | None) -> WorkerPool[Any]:
        return TaskPool(size)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._loop.call_later(seconds, callback)

    def spawn(self, job: Job[None], parent: Cancellation) -> None:
        task = self._loop.create_task(job(None))
        stop = partial(self._cancel, task)
        self._tasks.add(task)
        parent.watch(stop)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: parent.unwatch(stop))

    async def share(self, key: Hashable, work: _Work[_Result], deadline: Deadline) -> _Result:
        while (other := self._under_way.get(key)) is not None:
            await asyncio.wait([other], timeout=deadline.remaining())
            if other.done() and not other.cancelled():
                result: _Result = other.result()
                if isinstance(result, FastNNError):
                    raise copy.copy(result)  # each caller adds to its message
                return result
        outcome = self._under_way[key] = self._loop.create_future()
        try:
            result = await work()
        except FastNNError as error:
            if not isinstance(error, RequestTimeout | AccessDenied):
                outcome.set_result(copy.copy(error))
            raise
        else:
            outcome.set_result(result)
            return result
        finally:
            del self._under_way[key]
            outcome.cancel()  # after a failure that was this caller's own, the next takes over

    async def finish(self, users_own: Awaitable[_Result], deadline: Deadline) -> _Result:
        return await _in_time(users_own, deadline)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(task.cancel)


class Mailbox(Generic[_Result]):
    """Hands values from any thread to one waiting thread or task.

    It takes no lock, so that Ctrl-C or a finalizer can cut in anywhere.
    """

    def __init__(self) -> None:
        self._items: SimpleQueue[_Result] = SimpleQueue()
        self._wake_task: Callable[[], object] | None = None

    def put(self, item: _Result) -> None:
        self._items.put(item)
        if wake := self._wake_task:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                wake()

    async def get(self, deadline: Deadline, blocks: bool) -> _Result:
        while self._items.empty():
            seconds = deadline.remaining()
            if not blocks:
                await self._arrival(seconds)
                continue
            try:
                return self._items.get(timeout=seconds)
            except Empty:
                continue
        return self._items.get()

    async def _arrival(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        arrival = loop.create_future()
        timer = loop.call_later(seconds, _resolve, arrival)
        self._wake_task = lambda: loop.call_soon_threadsafe(_resolve, arrival)
        try:
            if self._items.empty():
                await arrival
        finally:
            self._wake_task = None
            timer.cancel()


async def _in_time(work: Awaitable[_Result], deadline: Deadline) -> _Result:
    task = asyncio.ensure_future(work)
    try:
        while not task.done():  # not wait_for, which before Python 3.12 can swallow a cancellation
            await asyncio.wait([task], timeout=deadline.remaining())
        return task.result()
    finally:
        task.cancel()


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)

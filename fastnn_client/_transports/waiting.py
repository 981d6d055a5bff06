"""The two ways to wait: by blocking a thread, or by suspending a task."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fastnn_client._transports.deadline import Cancellation

Result = TypeVar("Result")
Job = Callable[[Cancellation | None], Coroutine[Any, Any, Result]]


def run_blocking(steps: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that blocks where it would otherwise suspend."""
    try:
        steps.send(None)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    raise RuntimeError("a blocking call tried to suspend")


class WorkerPool(Protocol[Result]):
    """Runs a bounded number of jobs at once, and hands their results back in order."""

    def __len__(self) -> int: ...

    def start(self, job: Job[Result]) -> None: ...

    async def take(self) -> Result: ...

    def close(self) -> None:
        """Cancel the jobs that were not taken."""


class ThreadPool(Generic[Result]):
    def __init__(self, size: int, parent: Cancellation | None) -> None:
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="fastnn")
        self._started: deque[Future[Result]] = deque()
        self._cancellation, self._parent = Cancellation(), parent
        if parent:
            parent.watch(self._cancellation.cancel)

    def __len__(self) -> int:
        return len(self._started)

    def start(self, job: Job[Result]) -> None:
        cancellation = self._cancellation
        self._started.append(self._threads.submit(lambda: run_blocking(job(cancellation))))

    async def take(self) -> Result:
        return self._started.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._cancellation.cancel()
        if self._parent:
            self._parent.unwatch(self._cancellation.cancel)


class TaskPool(Generic[Result]):
    def __init__(self, size: int, parent: Cancellation | None) -> None:
        self._turns = asyncio.Semaphore(size)
        self._started: deque[asyncio.Task[Result]] = deque()

    def __len__(self) -> int:
        return len(self._started)

    def start(self, job: Job[Result]) -> None:
        task = asyncio.ensure_future(self._run(job))
        # Failures behind the first are never taken; asyncio would log each of them.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._started.append(task)

    async def take(self) -> Result:
        return await self._started.popleft()

    def close(self) -> None:
        for task in self._started:
            task.cancel()

    async def _run(self, job: Job[Result]) -> Result:
        async with self._turns:
            return await job(None)


async def _block(seconds: float, cancellation: Cancellation | None) -> None:
    if cancellation is None:
        return time.sleep(seconds)
    asleep = threading.Lock()
    asleep.acquire()
    cancellation.watch(asleep.release)
    try:
        asleep.acquire(timeout=seconds)
    finally:
        cancellation.unwatch(asleep.release)


async def _suspend(seconds: float, cancellation: Cancellation | None) -> None:
    await asyncio.sleep(seconds)


class IOMode(NamedTuple):
    """All that differs between the blocking client and the asyncio one, above the sockets."""

    blocks: bool
    sleep: Callable[[float, Cancellation | None], Coroutine[Any, Any, None]]
    pool: Callable[[int, Cancellation | None], WorkerPool[Any]]


BLOCKING = IOMode(True, _block, ThreadPool)
ASYNCIO = IOMode(False, _suspend, TaskPool)

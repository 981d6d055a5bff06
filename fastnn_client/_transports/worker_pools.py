"""Pools of threads and of tasks that run jobs at once and return their results in order."""

import asyncio
import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from queue import SimpleQueue
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from fastnn_client._transports.deadline import Cancellation

Result = TypeVar("Result")
Job = Callable[[Cancellation | None], Coroutine[Any, Any, Result]]

_SECONDS_TO_EXIT = 2.0

_threads: dict[threading.Thread, Callable[[], None]] = {}  # those running, and what stops each


def run_blocking(steps: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine that blocks where it would otherwise suspend."""
    try:
        steps.send(None)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    raise RuntimeError("a blocking call tried to suspend")


def start_thread(target: Callable[[], None], stop: Callable[[], None]) -> bool:
    """Start a thread that `stop` ends at exit. False where Python starts no more threads."""

    def run() -> None:
        try:
            context.run(target)
        finally:
            _threads.pop(thread, None)

    context = copy_context()
    thread = threading.Thread(target=run, name="fastnn", daemon=True)
    _threads[thread] = stop
    try:
        thread.start()
    except RuntimeError:
        del _threads[thread]
        return False
    return True


@atexit.register
def stop_threads() -> None:
    """A thread that is still inside torch when the interpreter goes would abort the process."""
    running, ends = _threads.copy(), monotonic() + _SECONDS_TO_EXIT
    for stop in running.values():
        stop()
    for thread in running:
        if thread.is_alive():
            thread.join(max(ends - monotonic(), 0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.clear)


class WorkerPool(Protocol[Result]):
    """Runs a bounded number of jobs at once."""

    def __len__(self) -> int:
        """The jobs started and not yet taken."""

    def start(self, job: Job[Result]) -> None: ...

    async def take(self) -> Result:
        """Wait for the oldest job, and return its result or raise its error."""

    def close(self) -> None:
        """Cancel the jobs that were not taken."""


class _ThreadJob(Generic[Result]):
    """A future on a bare lock, which Ctrl-C cannot leave half taken as it can a `Condition`."""

    __slots__ = ("_context", "_error", "_job", "_pending", "_result")

    def __init__(self, job: Job[Result]) -> None:
        self._job, self._context = job, copy_context()
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def run(self, cancellation: Cancellation) -> None:
        try:
            cancellation.check()
            self._result: Result = self._context.run(run_blocking, self._job(cancellation))
        except BaseException as error:
            self._error = error
        del self._job  # and its batch
        self._pending.release()

    def result(self) -> Result:
        self._pending.acquire()
        if self._error is not None:
            raise self._error
        return self._result


class ThreadPool(Generic[Result]):
    """Starts threads as they are needed. Unlike an executor, it still works during exit."""

    def __init__(self, size: int, parent: Cancellation | None) -> None:
        self._size, self._workers = size, 0
        self._started: deque[_ThreadJob[Result]] = deque()
        self._queue: SimpleQueue[_ThreadJob[Result] | None] = SimpleQueue()
        self._cancellation = Cancellation(parent)
        self._process = os.getpid()

    def __len__(self) -> int:
        return len(self._started)

    def start(self, job: Job[Result]) -> None:
        started = _ThreadJob(job)
        self._started.append(started)
        if self._workers < min(self._size, len(self._started)):
            self._workers += start_thread(self._work, self.close)
        if self._workers:
            self._queue.put(started)
        else:
            started.run(self._cancellation)

    async def take(self) -> Result:
        return self._started.popleft().result()

    def close(self) -> None:
        if self._process == os.getpid():  # in a forked child the requests are the parent's
            self._queue.put(None)
            self._cancellation.cancel()
            self._cancellation.detach()

    def _work(self) -> None:
        while (job := self._queue.get()) is not None:
            job.run(self._cancellation)
            del job
        self._queue.put(None)  # for the next worker


class TaskPool(Generic[Result]):
    def __init__(self, size: int) -> None:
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

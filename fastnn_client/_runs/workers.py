"""Worker processes, which each take shares of the examples through the whole run loop."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from fastnn_client._clients.mapping import most_concurrency
from fastnn_client._errors import FastNNError, InputError
from fastnn_client._protocol.arguments import check_count
from fastnn_client._runs.batching import Block
from fastnn_client._runs.loop import Numbered, Run, each_block
from fastnn_client._runs.sender import SENT_ALONE, Figures
from fastnn_client.processors.examples import name_example

Finish = Callable[[Block], Sequence[Any]]

_START_SECONDS = 6  # for a worker to import torch and transformers
_WATCHED_SECONDS = 2
_REPAID = 5  # the work that remains must last this many starts
_CLIENT_BOUND = 0.1  # the most of its time that such a run waits for the server
_MOST_UNASKED = 8
_SHARE_SECONDS = 1
_FIRST_SHARE, _LARGEST_SHARE = 16, 8192


@dataclass(frozen=True)
class Work:
    """What to do with examples, in whichever process.

    Attributes:
        labelled: Whether targets are read too.
        drain: Whether a bad example raises only after the results of all those before it.
        finish: Gives what to keep of each example of a block, in place of its result.
    """

    labelled: bool = False
    drain: bool = True
    finish: Finish | None = None

    def blocks(self, run: Run, examples: Numbered) -> Generator[Block, None, None]:
        steps = run.blocks(examples, labelled=self.labelled, drain=self.drain)
        with closing(each_block(steps)) as blocks:
            for block in blocks:
                if self.finish and block.indices:
                    block.results = self.finish(block)
                yield block


def run_examples(
    run: Run, examples: Numbered, work: Work, total: int | None = None
) -> Generator[Block, None, None]:
    """The run's blocks, from this process or from workers. `total` is about how many will come."""
    remaining, asked = iter(examples), run.pace.workers
    if asked is not None and check_count("workers", asked, 1) > 1:
        with closing(_Workers(run, work, asked)) as workers:
            yield from workers.blocks(remaining)
        return
    if asked or not (total and run.processor.side_effect_free):
        yield from work.blocks(run, remaining)
        return
    watch = _Watch(run, work, total)
    with closing(watch):
        yield from work.blocks(run, watch.until_workers_are_ready(remaining))
        if watch.workers:
            yield from watch.workers.blocks(remaining)


class _Watch:
    """Starts workers if this process is the limit, cores are idle, and enough work remains."""

    def __init__(self, run: Run, work: Work, total: int) -> None:
        self._run, self._work, self._total = run, work, total
        self.workers: _Workers | None = None

    def until_workers_are_ready(self, examples: Iterator[tuple[int, Any]]) -> Numbered:
        return chain.from_iterable(self._slices(examples))

    def _slices(self, examples: Iterator[tuple[int, Any]]) -> Iterator[Numbered]:
        began, idle, done = time.monotonic(), None, 0
        while not (self.workers and self.workers.are_ready):
            if (first := next(examples, None)) is None:
                return
            yield chain([first], islice(examples, _FIRST_SHARE * 4 - 1))
            done, seconds = done + _FIRST_SHARE * 4, time.monotonic() - began
            if idle is None and seconds > _WATCHED_SECONDS / 2:
                idle = time.monotonic(), _idle_seconds()
            elif idle and seconds > _WATCHED_SECONDS and not self.workers:
                cores = (_idle_seconds() - idle[1]) / (time.monotonic() - idle[0])
                figures = self._run.sender.figures
                is_limit = figures.waited < _CLIENT_BOUND * seconds and not figures.notes
                is_long = seconds * (self._total - done) / done > _REPAID * _START_SECONDS
                if not (is_limit and is_long and cores > 0.7 and self._start(round(cores) + 1)):
                    yield examples
                    return

    def _start(self, count: int) -> bool:
        from loky import cpu_count  # it knows a container's limit

        count = min(count, cpu_count(), _MOST_UNASKED, self._run.pace.concurrency or count)
        with suppress(InputError):  # what cannot be pickled stays here
            self.workers = _Workers(self._run, self._work, count) if count > 1 else None
        return self.workers is not None

    def close(self) -> None:
        if self.workers:
            self.workers.close()


def _idle_seconds() -> float:
    """Summed over the machine's cores. Where that is unknown, they never count as idle."""
    try:
        with open("/proc/stat", "rb") as file:  # noqa: PTH123
            return int(file.readline().split()[4]) / os.sysconf("SC_CLK_TCK")
    except OSError:
        return 0.0


class _Workers:
    """A pool that gives the blocks of its shares in the examples' order."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, run: Run, work: Work, count: int) -> None:
        import cloudpickle
        from loky import ProcessPoolExecutor, cpu_count

        self._run, given = run, run.pace.concurrency
        self._count = count = min(count, given or count)
        # The limit on requests in flight is for all of them together.
        most = max((given or most_concurrency(run.sender.session, run.model.spec)) // count, 1)
        pace = run.pace._replace(concurrency=given and most)
        try:
            plan = cloudpickle.dumps(
                (run.client, run.model, run.processor, pace, run.options, work, most)
            )
        except Exception as error:  # a class's own pickling may raise anything
            raise InputError(
                f"workers need a client and a processor that can be pickled ({error}): "
                "pass workers=1 to run in this process"
            ) from error
        threads = str(max(cpu_count() // count, 1))
        limits = dict.fromkeys(
            ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads
        )
        self._pool = ProcessPoolExecutor(
            count, initializer=_begin, initargs=(plan, os.getpid()), env=limits
        )
        self._started = [self._pool.submit(os.getpid) for _ in range(count)]

    @property
    def are_ready(self) -> bool:
        return any(one.done() for one in self._started)

    def blocks(self, examples: Iterator[tuple[int, Any]]) -> Generator[Block, None, None]:
        pending: deque[tuple[list[tuple[int, Any]], Future[bytes]]] = deque()
        size, fault, has_ended = _FIRST_SHARE, None, False
        while True:
            while not has_ended and len(pending) < 2 * self._count:
                share: list[tuple[int, Any]] = []
                try:
                    share.extend(islice(examples, size))
                except Exception as error:  # raised after the examples before it
                    fault = error
                has_ended = len(share) < size
                if share:
                    pending.append((share, self._call(share, self._pool.submit, _run_share, share)))
            if not pending:
                break
            share, future = pending.popleft()
            done: _Done = pickle.loads(self._call(share, future.result))
            self._run.sender.figures.add(done.figures, self._count)
            if SENT_ALONE in done.figures.notes:
                raise InputError(
                    "this model's answer for a row depends on the others in its batch, and the "
                    "server may join the rows of several workers: use one, or give batch_tokens"
                )
            indices, given = zip(*share, strict=True)
            count = len(done.results)
            yield Block(
                indices[:count], given[:count], (), done.results, done.truncated, answered=count
            )
            if done.fault:
                raise done.fault
            fitting = int(len(share) * _SHARE_SECONDS / done.seconds)
            size = max(min(fitting, 2 * size, _LARGEST_SHARE), 1)
        if fault:
            raise fault

    def _call(
        self, share: list[tuple[int, Any]], function: Callable[..., Any], *arguments: Any
    ) -> Any:
        from loky import BrokenProcessPool

        try:
            return function(*arguments)
        except BrokenProcessPool as error:
            raise FastNNError(
                f"a worker process died before {name_example(share[0][1], share[0][0])} was done. "
                f"If it ran out of memory, use fewer workers ({' '.join(str(error).split())})"
            ) from error

    def close(self) -> None:
        if not self._is_finalizing():
            self._pool.shutdown(kill_workers=True)


@dataclass
class _Done:
    """What a worker made of one share, up to its `fault`."""

    results: list[Any]
    truncated: list[bool]
    fault: Exception | None
    seconds: float
    figures: Figures


_own: tuple[Run, Work]  # in a worker


def _begin(plan: bytes, parent: int) -> None:
    global _own  # noqa: PLW0603
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends us
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    client, model, processor, pace, options, work, most = pickle.loads(plan)
    run = Run(client, client._blocking_session(), model, processor, pace, options)
    run.sender.pacer.limit_concurrency(most)
    _own = run, work
    gc.freeze()  # collections then pass over all that torch and transformers hold


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run_share(share: list[tuple[int, Any]]) -> bytes:
    import cloudpickle

    (run, work), began = _own, time.monotonic()
    results, truncated, fault = list[Any](), list[bool](), None
    try:
        for block in work.blocks(run, share):
            results += block.results
            truncated += block.truncated
    except Exception as error:
        fault = error
    figures, run.sender.figures = run.sender.figures, Figures()
    done = _Done(results, truncated, fault, time.monotonic() - began, figures)
    return bytes(cloudpickle.dumps(done))

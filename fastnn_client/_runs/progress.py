"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import length_hint
from time import monotonic
from typing import Any

_SECONDS_UNSEEN = 1


def estimate(examples: Any) -> int | None:
    """About how many examples there are, where that is known without reading them."""
    with suppress(TypeError):
        return length_hint(examples) or None
    return None


@contextmanager
def progress_bar(title: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar. It appears after a second, on a terminal or in a notebook."""
    began, done, bar = monotonic(), 0, None
    is_finalizing = sys.is_finalizing  # a run still held at exit outlives rich's modules

    def advance(steps: int) -> None:
        nonlocal done, bar, shown
        done += steps
        if shown and monotonic() - began > _SECONDS_UNSEEN:
            bar, shown = _start_bar(title, total, began), False
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
        if bar is not None:
            bar.update(bar.task_ids[0], total=done)
    except BaseException:
        if bar is not None:
            bar.tasks[0].visible = False  # so that an error is the only line
            bar.live.transient = True
        raise
    finally:
        if bar is not None and not is_finalizing():
            bar.stop()


def _start_bar(title: str, total: int | None, began: float) -> Any:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return None
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,  # results may be going there
        get_time=monotonic,
    )
    bar.add_task(title, total=total)
    bar.tasks[0].start_time = began
    bar.start()
    return bar

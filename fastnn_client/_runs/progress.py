"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import length_hint
from typing import Any


def estimate(examples: Any) -> int | None:
    """About how many examples there are, where that is known without reading them."""
    with suppress(TypeError):
        return length_hint(examples) or None
    return None


@contextmanager
def progress_bar(title: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar on stderr. Off a terminal, only the last state is printed."""
    if not shown:
        yield lambda steps: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,  # results may be going there
    )
    task = bar.add_task(title, total=total)
    is_finalizing = sys.is_finalizing  # a run still held at exit outlives rich's modules
    bar.start()
    try:
        yield lambda steps: bar.advance(task, steps)
        bar.update(task, total=bar.tasks[0].completed)
    except BaseException:
        bar.tasks[0].visible = False  # so that an error is the only line
        bar.live.transient = True
        raise
    finally:
        if not is_finalizing():
            bar.stop()

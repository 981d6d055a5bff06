"""Keeps Python's garbage collections rare during a run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARE = (20_000, 10, 100)  # Python's own are 700 or 2,000, then 10 and 10


@contextmanager
def rare_collections() -> Iterator[None]:
    """Waiting rows outlive the young collections, and so would set off many full ones. Each of
    those walks all that torch and transformers hold, which takes a quarter of a run's time."""
    before = gc.get_threshold()
    is_ours = 0 < before[0] < _RARE[0]  # else another run has raised it, or the user has
    if is_ours:
        gc.set_threshold(*_RARE)
    try:
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _RARE[0]:
            gc.set_threshold(*before)

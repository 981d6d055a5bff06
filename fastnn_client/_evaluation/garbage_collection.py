"""Keeps Python's full garbage collections rare during a run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARE = 1000  # young collections between two full ones; Python's own is 10


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Waiting rows outlive the young collections, and so would set off many full ones. Each of
    those walks all that torch and transformers hold, which took a quarter of a run's time."""
    before = gc.get_threshold()
    raised = (*before[:2], _RARE)
    is_ours = before[2] < _RARE  # else another run has raised it, or the user has
    if is_ours:
        gc.set_threshold(*raised)
    try:
        yield
    finally:
        if is_ours and gc.get_threshold() == raised:
            gc.set_threshold(*before)

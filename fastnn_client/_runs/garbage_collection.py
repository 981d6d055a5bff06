"""Garbage collection by the clock during a run, and not by the count of new objects."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_NEW_OBJECTS = 500_000  # Python's own threshold is 700 or 2,000
_SECONDS = 2
_ROUNDS_TO_A_FULL_COLLECTION = 15


@contextmanager
def timed_collections() -> Iterator[Callable[[], None]]:
    """Gives a function to call often, which collects when that is due.

    Waiting rows outlive the young collections, and so would set off many full ones. Each of those
    walks all that torch and transformers hold, which takes a quarter of a run's time.
    """
    before, last, rounds = gc.get_threshold(), monotonic(), 0
    is_ours = gc.isenabled() and 0 < before[0] < _NEW_OBJECTS  # else another run's, or the user's

    def collect_if_due() -> None:
        nonlocal last, rounds
        if is_ours and monotonic() - last > _SECONDS:
            rounds += 1
            gc.collect(1 if rounds % _ROUNDS_TO_A_FULL_COLLECTION else 2)
            last = monotonic()

    is_finalizing = sys.is_finalizing  # a run still held at exit outlives the module's names
    if is_ours:
        gc.set_threshold(_NEW_OBJECTS, *before[1:])
    try:
        yield collect_if_due
    finally:
        if is_ours and not is_finalizing() and gc.get_threshold()[0] == _NEW_OBJECTS:
            gc.set_threshold(*before)

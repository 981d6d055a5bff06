"""Talking to the other ranks of a torchrun job."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeVar

import torch.distributed as dist

from fastnn_client._errors import FastNNError, TransportError

T = TypeVar("T")


class Ranks:
    """The processes that share an evaluation. Without a group, this one is alone.

    Attributes:
        checksum: Of the data that this rank has read.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.checksum = 0
        self._in_step = True

    def gather(self, value: T) -> list[T]:
        """Every rank's value. If another rank has failed instead, its error is raised here too."""
        if self._group is None:
            return [value]
        answers = self._exchange((value, None))
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                self._in_step = False
                raise failure[0](f"rank {rank} failed: {failure[1]}")
        return [value for value, _ in answers]

    def merge(self, blocks: Iterator[list[T]], step: int) -> Iterator[list[T]]:
        """All ranks' items, one from each in turn, exchanged `step` at a time."""
        if self._group is None:
            yield from blocks
            return
        items = chain.from_iterable(blocks)
        while any(shares := self.gather(list(islice(items, step)))):
            yield [own[turn] for turn in range(step) for own in shares if turn < len(own)]

    def finish(self, error: Exception | None = None) -> None:
        """Tell the others how it ended, so that none waits for a rank that has given up."""
        if error is None:
            self.gather(None)
        elif self._in_step:
            ours = type(error).__module__.startswith("fastnn_client.")  # so every rank has it
            failure = (type(error), str(error)) if ours else (FastNNError, repr(error))
            self._exchange((None, failure))

    def _exchange(self, message: Any) -> list[Any]:
        answers = [None] * self.size
        try:
            dist.all_gather_object(answers, message, group=self._group)
        except RuntimeError as error:
            self._in_step = False
            raise TransportError(f"lost contact with another rank: {error}") from error
        return answers


@contextmanager
def join_ranks(distributed: bool) -> Iterator[Ranks]:
    """The job's ranks if `distributed` and there is a job, or else this process alone."""
    started = distributed and dist.is_available() and dist.is_initialized()
    if not (started or (distributed and int(os.environ.get("WORLD_SIZE", "1")) > 1)):
        yield Ranks()
        return
    if not started:
        dist.init_process_group("gloo")
        atexit.register(_leave)
    # A group of our own works without a GPU, and cannot mix with the caller's collectives.
    group = dist.new_group(backend="gloo")
    ranks = Ranks(group)
    try:
        yield ranks
        ranks.finish()
    except Exception as error:
        ranks.finish(error)
        raise
    finally:
        dist.destroy_process_group(group)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

"""Sharing out one dataset between ranks, and making sure that it is one dataset."""

import copy
import zlib
from collections import UserDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from fastnn_client._errors import InputError
from fastnn_client._predictions.fingerprints import digest_of
from fastnn_client._runs.ranks import Ranks
from fastnn_client.processors.dataset_rows import count, is_indexable, is_instance, iterate
from fastnn_client.processors.examples import Place

_ADVICE = "with distributed=True, give every rank the whole dataset, and evaluate shards it"
_FIELDS = 8  # a longer list holds numbers or words, and no batch's tensors


def numbered(data: Any) -> Iterator[tuple[int, Any]]:
    """The examples or batches with their positions. They are read ahead, so those of a source
    that may reuse its buffers are copied."""
    is_read = hasattr(data, "path") or is_instance(data, "datasets", "Dataset", "IterableDataset")
    fresh = is_read or isinstance(data, list | tuple | DataLoader)
    return enumerate(iterate(data) if fresh else map(_copied, iterate(data)))


def peek(examples: Iterator[tuple[int, Any]]) -> tuple[Any, Iterator[tuple[int, Any]]]:
    """The first of the numbered examples, or `None`, and all of them."""
    first = list(islice(examples, 1))
    return first[0][1] if first else None, chain(first, examples)


def _copied(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict | UserDict):
        kept = copy.copy(value)
        kept.update({key: _copied(item) for key, item in value.items()})
        return kept
    if type(value) is tuple or (type(value) is list and len(value) <= _FIELDS):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray | list) else value


def share(data: Any, ranks: Ranks) -> Iterator[tuple[int, Any]]:
    """This rank's examples or batches, each with its position in the whole."""
    if ranks.size == 1:
        return numbered(data)
    if any(ranks.gather(_is_sharded(data))):
        raise InputError(f"the data is already sharded; {_ADVICE}")
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    if batched and is_indexable(data.dataset):
        return _share_loader(data, ranks)
    items = (item for _, item in numbered(data))
    first = list(islice(items, 1))
    require_same(ranks.gather((count(data), _checksum(first))))
    return _share_stream(chain(first, items), ranks)


def _is_sharded(data: Any) -> bool:
    """Whether torch, accelerate or Hugging Face datasets has split it between ranks."""
    batches = getattr(data, "batch_sampler", None)
    parts = [data, batches, getattr(batches, "sampler", None)]
    parts += [getattr(data, name, None) for name in ("sampler", "dataset")]
    return any(
        getattr(part, "num_replicas", 1) > 1
        or getattr(part, "num_processes", 1) > 1
        or getattr(getattr(part, "_distributed", None), "world_size", 1) > 1
        for part in parts
    )


def _share_stream(items: Iterator[Any], ranks: Ranks) -> Iterator[tuple[int, Any]]:
    # Every rank reads everything. They compare their checksums when they have finished.
    for position, item in enumerate(items):
        ranks.checksum = _checksum([item], ranks.checksum)
        if position % ranks.size == ranks.rank:
            yield position, item


def _share_loader(loader: DataLoader[Any], ranks: Ranks) -> Iterator[tuple[int, Any]]:
    """A loader of this rank's batches alone. All follow rank 0's order, which may be shuffled."""
    batches: Any = loader.batch_sampler
    plan = [list(batch) for batch in batches]
    dataset: Any = loader.dataset
    indices = sorted(chain.from_iterable(plan))
    drawn = isinstance(loader.sampler, RandomSampler | WeightedRandomSampler)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for datasets that augment at random
        ends = [dataset[i] for i in (0, len(dataset) - 1) if len(dataset)]
    chosen = [len(indices) if drawn else indices, getattr(dataset, "indices", None)]
    require_same(ranks.gather((len(dataset), _checksum([chosen, *ends]))))
    plan = ranks.gather(plan if ranks.rank == 0 else [])[0]
    own = DataLoader(
        dataset,
        batch_sampler=plan[ranks.rank :: ranks.size],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
    return zip(range(ranks.rank, len(plan), ranks.size), own, strict=True)


def require_same(fingerprints: list[Any]) -> None:
    """Refuse to score if the ranks read different things."""
    if len(set(fingerprints)) > 1:
        raise InputError(
            f"the ranks' data differs, so it is already sharded or shuffled apart; {_ADVICE}"
        )


def _checksum(values: Iterable[Any], start: int = 0) -> int:
    for value in values:
        start = zlib.crc32(digest_of(_without_source(value)).encode(), start)
    return start


def _without_source(value: Any) -> Any:
    """Each rank's copy of a file may lie elsewhere."""
    if not isinstance(value, dict):
        return value
    return {k: own for k, own in value.items() if not isinstance(own, Place) and k != "tag_sources"}

"""Many requests from several threads, over two replicas that are killed and restarted in turn."""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from typing import NamedTuple

import psutil
import torch

from fastnn_client import FastNNClient, FastNNError, LocalTriton

_THREADS = 8
_HUNG_AFTER_SECONDS = 90  # past the client's own timeout
_MOST_GROWTH_MB = 10


class Usage(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Usage":
        process = psutil.Process()
        return cls(
            round(process.memory_info().rss / 1e6, 1), process.num_threads(), process.num_fds()
        )


def _send(client: FastNNClient, numbers: range, counts: Counter[str]) -> None:
    columns = torch.arange(16, dtype=torch.int32)[None]
    for number in numbers:
        first, second = columns + 16 * number, columns * 3
        try:
            sums, differences = client.request((first, second)).values()
        except FastNNError as error:
            print(f"request {number}: {error}", file=sys.stderr)
            counts["lost"] += 1
        else:
            right = sums.equal(first + second) and differences.equal(first - second)
            counts["right" if right else "wrong"] += 1


def soak(protocol: str, requests: int, kills: int, shared_memory: bool) -> bool:
    with LocalTriton(models=["simple"]) as one, LocalTriton(models=["simple"]) as other:
        urls = [getattr(server, f"{protocol}_url") for server in (one, other)]
        client = FastNNClient(urls, "simple", shared_memory=shared_memory)
        counts = [Counter(right=0, wrong=0, lost=0) for _ in range(_THREADS)]
        threads = [
            threading.Thread(
                target=_send, args=(client, range(n, requests, _THREADS), own), daemon=True
            )
            for n, own in enumerate(counts)
        ]

        def wait_for(goal: int) -> bool:
            ends = time.monotonic() + _HUNG_AFTER_SECONDS
            while sum(own.total() for own in counts) < goal and time.monotonic() < ends:
                time.sleep(0.02)
            return time.monotonic() < ends

        started, usages, under_load = time.perf_counter(), [], 0
        for thread in threads:
            thread.start()
        for kill in range(kills):
            if not wait_for((kill + 1) * requests // (kills + 1)):
                break
            usages.append(Usage.now())
            under_load += any(thread.is_alive() for thread in threads)
            victim = (one, other)[kill % 2]
            os.kill(victim.pid, signal.SIGKILL)
            victim.start()
        wait_for(requests)
        seconds = time.perf_counter() - started
        client.close()

    right, wrong, lost = (sum(own[key] for own in counts) for key in ("right", "wrong", "lost"))
    hung = requests - right - wrong - lost
    # The first quarter is left out, as the pools fill then.
    quarter = max(len(usages) // 4, 1)
    early = Usage._make(map(max, zip(*usages[quarter : 2 * quarter], strict=True)))
    late = Usage._make(map(max, zip(*usages[-quarter:], strict=True)))
    print(f"{protocol}: {right} right, {wrong} wrong, {lost} lost, {hung} hung in {seconds:.0f} s")
    print(f"  {under_load} kills under load\n  second quarter: {early}\n  last quarter:   {late}")
    flat = (
        late.megabytes - early.megabytes < _MOST_GROWTH_MB
        and late.threads - early.threads < _THREADS
        and late.descriptors - early.descriptors < _THREADS
    )
    return right == requests and under_load == kills and flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--protocol", action="append", choices=["http", "grpc"], help="default: both"
    )
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=20, help="at least 2")
    parser.add_argument("--shared-memory", action="store_true")
    flags = parser.parse_args()
    if flags.kills < 2:
        parser.error("--kills must be at least 2")
    logging.getLogger("fastnn_client").setLevel(logging.ERROR)  # each kill is a warning
    passed = [
        soak(protocol, flags.requests, flags.kills, flags.shared_memory)
        for protocol in flags.protocol or ("http", "grpc")
    ]
    sys.exit(0 if all(passed) else "the soak run failed")


if __name__ == "__main__":
    main()

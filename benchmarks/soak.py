"""Many requests from several threads, over two replicas that fail in turn.

A replica is killed and restarted, or frozen, or its connections fall silent.
"""

import argparse
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import psutil
import torch

from fastnn_client import FastNNClient, FastNNError, LocalTriton

_THREADS = 8
_FAULTS = ("kill", "freeze", "silence")
_TIMEOUT = 20  # a silent HTTP connection can cost half of it
_SECONDS_FROZEN = 5  # long enough for the client to give up on the replica
_HUNG_AFTER_SECONDS = 90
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


class _Replica(NamedTuple):
    server: LocalTriton
    url: str
    relay: IO[str]


def _send(
    client: FastNNClient, first_number: int, counts: Counter[str], stop: threading.Event
) -> None:
    columns = torch.arange(16, dtype=torch.int32)[None]
    for number in itertools.count(first_number, _THREADS):
        if stop.is_set():
            break
        first, second = columns + 16 * number, columns * 3
        try:
            sums, differences = client.request((first, second)).values()
        except FastNNError as error:
            print(f"request {number}: {error}", file=sys.stderr)
            counts["lost"] += 1
        else:
            right = sums.equal(first + second) and differences.equal(first - second)
            counts["right" if right else "wrong"] += 1


@contextmanager
def _replica(protocol: str) -> Iterator[_Replica]:
    """The relay has its own process, so that its threads are not counted as the client's."""
    with LocalTriton(models=["simple"]) as server:
        command = [sys.executable, "-m", "benchmarks.relay", getattr(server, f"{protocol}_url")]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as relay:
            assert relay.stdin and relay.stdout
            yield _Replica(server, relay.stdout.readline().strip(), relay.stdin)


def _inflict(fault: str, replica: _Replica) -> None:
    if fault == "kill":
        os.kill(replica.server.pid, signal.SIGKILL)
        replica.server.start()
    elif fault == "freeze":
        os.kill(replica.server.pid, signal.SIGSTOP)
        try:
            time.sleep(_SECONDS_FROZEN)
        finally:
            os.kill(replica.server.pid, signal.SIGCONT)
    else:
        print(file=replica.relay, flush=True)


def soak(protocol: str, requests: int, faults: int, shared_memory: bool) -> bool:
    with _replica(protocol) as one, _replica(protocol) as other:
        urls = [one.url, other.url]
        client = FastNNClient(urls, "simple", timeout=_TIMEOUT, shared_memory=shared_memory)
        counts = [Counter(right=0, wrong=0, lost=0) for _ in range(_THREADS)]
        stop = threading.Event()
        threads = [
            threading.Thread(target=_send, args=(client, n, own, stop), daemon=True)
            for n, own in enumerate(counts)
        ]

        def wait_for(goal: int) -> bool:
            ends = time.monotonic() + _HUNG_AFTER_SECONDS
            while sum(own.total() for own in counts) < goal and time.monotonic() < ends:
                time.sleep(0.02)
            return time.monotonic() < ends

        started, usages = time.perf_counter(), []
        for thread in threads:
            thread.start()
        for number in range(faults):
            if not wait_for((number + 1) * requests // (faults + 1)):
                break
            usages.append(Usage.now())
            _inflict(_FAULTS[number % len(_FAULTS)], (one, other)[number % 2])
        wait_for(requests)
        stop.set()
        for thread in threads:
            thread.join(2 * _TIMEOUT)
        hung = sum(thread.is_alive() for thread in threads)
        seconds = time.perf_counter() - started
        client.close()

    right, wrong, lost = (sum(own[key] for own in counts) for key in ("right", "wrong", "lost"))
    # The first quarter is left out, as the pools fill then.
    quarter = max(len(usages) // 4, 1)
    early = Usage._make(map(max, zip(*usages[quarter : 2 * quarter], strict=True)))
    late = Usage._make(map(max, zip(*usages[-quarter:], strict=True)))
    print(f"{protocol}: {right} right, {wrong} wrong, {lost} lost, {hung} hung in {seconds:.0f} s")
    print(f"  {len(usages)} faults under load\n  second quarter: {early}\n  last quarter:   {late}")
    flat = (
        late.megabytes - early.megabytes < _MOST_GROWTH_MB
        and late.threads - early.threads < _THREADS
        and late.descriptors - early.descriptors < _THREADS
    )
    return right >= requests and wrong == lost == hung == 0 and len(usages) == faults and flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--protocol", action="append", choices=["http", "grpc"], help="default: both"
    )
    parser.add_argument("--requests", type=int, default=100_000, help="the fewest to send")
    parser.add_argument("--faults", type=int, default=21, help="at least 3")
    parser.add_argument("--shared-memory", action="store_true")
    flags = parser.parse_args()
    if flags.faults < 3:
        parser.error("--faults must be at least 3")
    logging.getLogger("fastnn_client").setLevel(logging.ERROR)  # each fault is a warning
    passed = [
        soak(protocol, flags.requests, flags.faults, flags.shared_memory)
        for protocol in flags.protocol or ("http", "grpc")
    ]
    sys.exit(0 if all(passed) else "the soak run failed")


if __name__ == "__main__":
    main()

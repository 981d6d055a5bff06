"""Compare `bench` with the known time of a sleeping model, and with perf_analyzer."""

import argparse
import csv
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastnn_client import FastNNClient, LocalTriton, bench
from fastnn_client.processors import Processor

_SLEEP_MS, _INSTANCES = 60, 4
_CONCURRENCIES = (1, 12)
_RATE = 30
_SECONDS = 4
_TOLERANCE = 0.1
_SHORT_QUEUE_MS = 1  # below this, a tenth is less than the scheduler's noise


class Figures(NamedTuple):
    throughput: float
    median_ms: float
    queue_ms: float


class Zeros(Processor[None]):
    def encode(self, example: Any) -> dict[str, Any]:
        return {"x": np.zeros(16, np.int32)}


def known(kind: str, level: int) -> Figures | None:
    """Each instance answers one request at a time. At random times, the waits are not known."""
    if kind == "rate":
        return None
    running = min(level, _INSTANCES)
    latency = _SLEEP_MS * level / running
    return Figures(1000 * running / _SLEEP_MS, latency, latency - _SLEEP_MS)


def ours(url: str, kind: str, level: int) -> Figures:
    load: dict[str, Any] = {kind: level, "seconds": _SECONDS}
    with FastNNClient(url, "slow") as client:
        (found,) = bench(client, range(100), Zeros(), progress=False, **load).levels
    assert found.p50_ms and found.queue_ms is not None and not found.errors
    return Figures(found.throughput, found.p50_ms, found.queue_ms)


def perf_analyzer(command: str, url: str, kind: str, level: int, folder: Path) -> Figures:
    protocol, _, address = url.partition("://")
    load = f"--concurrency-range {level}"
    if kind == "rate":
        load = f"--request-rate-range {level} --request-distribution poisson --async"
    # It measures three windows, and any spread between them is accepted, to bound its time.
    flags = f"-m slow -i {protocol} -u {address} {load} -p {_SECONDS * 500} -s 999 -f figures.csv"
    arguments = [*shlex.split(command), *flags.split()]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"perf_analyzer failed:\n{done.stdout}{done.stderr}")
    (row,) = csv.DictReader((folder / "figures.csv").read_text().splitlines())
    median, queue = (float(row[name]) / 1000 for name in ("p50 latency", "Server Queue"))
    return Figures(float(row["Inferences/Second"]), median, queue)


def agree(figures: Figures, reference: Figures, kind: str) -> bool:
    close = [abs(a - b) <= _TOLERANCE * b for a, b in zip(figures, reference, strict=True)]
    short = max(figures.queue_ms, reference.queue_ms) < _SHORT_QUEUE_MS
    if kind == "rate":  # the two draw other times, which decide the count and the mean wait
        return close[1] and abs(figures.throughput - _RATE) <= _TOLERANCE * _RATE
    return close[0] and close[1] and (close[2] or short)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load_test", description=__doc__)
    parser.add_argument("--perf-analyzer", default="perf_analyzer", metavar="COMMAND")
    command = parser.parse_args().perf_analyzer
    loads = [*(("concurrency", level) for level in _CONCURRENCIES), ("rate", _RATE)]
    print("| Load | By | Requests a second | Median, ms | Queue, ms |\n|---|---|---|---|---|")
    misses = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(Path(__file__).parent / "models" / "slow", folder / "models" / "slow")
        config = folder / "models/slow/config.pbtxt"
        config.write_text(config.read_text().replace('"30"', f'"{_SLEEP_MS}"'))
        with LocalTriton(folder / "models") as triton:
            for protocol, url in ("gRPC", triton.grpc_url), ("HTTP", triton.http_url):
                for kind, level in loads:
                    load, figures = f"{protocol}, {kind} {level}", ours(url, kind, level)
                    references = {
                        "perf_analyzer": perf_analyzer(command, url, kind, level, folder),
                        "the known time": known(kind, level),
                    }
                    for by, own in {"`bench`": figures, **references}.items():
                        if own:
                            print(f"| {load} | {by} | {' | '.join(f'{x:.1f}' for x in own)} |")
                            if not agree(figures, own, kind):
                                misses.append(f"{load}, against {by}")
    if misses:
        sys.exit(f"more than 10% apart: {'; '.join(misses)}")


if __name__ == "__main__":
    main()

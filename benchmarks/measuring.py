"""Runs each contender in a process of its own, in turns, and checks every round's answer."""

import hashlib
import multiprocessing
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Operation = Callable[[], Any]
Contender = Callable[[], Operation]  # connects, and gives the operation to time


@dataclass(frozen=True)
class Round:
    """The cost of one operation, as the mean over a round."""

    wall_ms: float
    cpu_ms: float
    peak_mb: float
    added_mb: float  # the peak, less what the process held before its first operation
    notes: Mapping[str, float]


@dataclass(frozen=True)
class Noted:
    """An answer, with figures that the operation took itself."""

    answer: Any
    notes: Mapping[str, float]


Results = dict[str, list[Round]]


def race(contenders: Mapping[str, Contender], *, rounds: int, repeats: int, answer: Any) -> Results:
    """With `answer=None`, the contenders must only agree with each other."""
    expected = None if answer is None else _fingerprint(answer)
    results: Results = {name: [] for name in contenders}
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for name, worker in workers.items():
            stack.callback(worker.submit, _disconnect)
            worker.submit(_connect, contenders[name], repeats // 5).result()
        for number in range(rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                measured, found = workers[name].submit(_measure, repeats).result()
                expected = expected or found
                if found != expected:
                    raise SystemExit(f"{name} gave {found}, where {expected} is right")
                results[name].append(measured)
    return results


_connected: list[tuple[Operation, float]] = []  # in a worker: its operation and its memory


def _connect(contender: Contender, warm_ups: int) -> None:
    operation = contender()
    _connected.append((operation, _megabytes("VmRSS")))
    for _ in range(warm_ups):
        operation()


def _disconnect() -> None:
    _connected.clear()


def _measure(repeats: int) -> tuple[Round, str]:
    ((operation, before),) = _connected
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(repeats):
        answer = operation()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = _megabytes("VmHWM")
    noted = answer if isinstance(answer, Noted) else Noted(answer, {})
    measured = Round(1e3 * wall / repeats, 1e3 * cpu / repeats, peak, peak - before, noted.notes)
    return measured, _fingerprint(noted.answer)


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def _fingerprint(answer: Any) -> str:
    """An answer is scores by name, or a list of arrays or tensors."""
    if isinstance(answer, Mapping):
        return str({name: round(score, 6) for name, score in answer.items()})
    array = np.concatenate([np.asarray(part).ravel() for part in answer])
    raw = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return (
        f"{array.size} values of {array.dtype}, hashing to {hashlib.sha256(raw).hexdigest()[:16]}"
    )

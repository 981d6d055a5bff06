"""The time before any work: an import, and the command's help."""

import compileall
import resource
import subprocess
import sys
import time
from pathlib import Path

import fastnn_client
from benchmarks.measuring import Results, Round

_IMPORT = """
import time, torch
wall, cpu = time.perf_counter(), time.process_time()
from fastnn_client import FastNNClient
print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def startup(rounds: int) -> Results:
    compileall.compile_dir(Path(fastnn_client.__file__).parent, quiet=1)  # as pip does on install
    results: Results = {"import, after torch": [], "fastnn --help": []}
    for _ in range(rounds):
        wall, cpu = map(float, subprocess.check_output([sys.executable, "-c", _IMPORT]).split())
        results["import, after torch"].append(Round(1e3 * wall, 1e3 * cpu, 0, 0, {}))
        wall, cpu = time.perf_counter(), _children_cpu()
        subprocess.check_output([Path(sys.executable).with_name("fastnn"), "--help"])
        wall, cpu = time.perf_counter() - wall, _children_cpu() - cpu
        results["fastnn --help"].append(Round(1e3 * wall, 1e3 * cpu, 0, 0, {}))
    return results


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime

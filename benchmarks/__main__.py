"""Run this client beside its peers against a real Triton, and print the costs and the targets."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import client_costs, evaluations, reporting, startup, texts, throughput, transfers
from benchmarks.measuring import Results

_ROUNDS = 5
_ROUNDS_OF_LONG_WORK = 3
_TRANSFERS = ("small", "large", "in_flight", "strings", "stream")
_LONG_WORKS = {**throughput.WORKS, **client_costs.WORKS}
_WORKS = (*_TRANSFERS, *_LONG_WORKS, "questions", "growth", "startup")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--only", action="append", choices=_WORKS, help="repeatable")
    parser.add_argument("--rounds", type=int, help="default: 5, or 3 of whole runs")
    parser.add_argument("--texts", type=Path, help="a text on each line; default: ../shared/data")
    parser.add_argument("--xquad", type=Path, help="xquad.en.json; questions needs it")
    parser.add_argument("--every", type=int, default=3, help="take every nth question")
    parser.add_argument("--chart", type=Path, help="a PNG to write")
    flags = parser.parse_args()
    if flags.xquad is None and "questions" in (flags.only or ()):
        parser.error("questions needs --xquad")

    if flags.texts:
        os.environ[texts.VARIABLE] = str(flags.texts)

    short, long = flags.rounds or _ROUNDS, flags.rounds or _ROUNDS_OF_LONG_WORK
    works: dict[str, Callable[[], Results]] = {
        **{name: partial(getattr(transfers, name), short) for name in _TRANSFERS},
        **{name: partial(work, long) for name, work in _LONG_WORKS.items()},
        "questions": partial(evaluations.questions, long, flags.xquad, flags.every),
        "growth": partial(evaluations.growth, long),
        "startup": partial(startup.startup, short),
    }
    results = {}
    for name in flags.only or _WORKS:
        if name == "questions" and flags.xquad is None:
            print("questions: left out, as there is no --xquad\n")
            continue
        results[name] = works[name]()
        print(reporting.costs_table(name, results[name]), flush=True)
    print(reporting.targets_table(results))
    if flags.chart:
        reporting.draw_chart(results, flags.chart)


if __name__ == "__main__":
    main()

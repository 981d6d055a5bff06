"""Real text in which nothing repeats."""

import csv
import json
import os
import random
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

VARIABLE = "FASTNN_BENCHMARK_TEXTS"  # each contender has a process of its own, and inherits it

_PUBLIC_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_WORDS = range(3, 61)


@cache
def sentences() -> list[str]:
    """The lines of the file that the user named, or else the sentences of the public data."""
    if named := os.environ.get(VARIABLE):
        found = Path(named).read_text(encoding="utf-8").splitlines()
    elif _PUBLIC_DATA.is_dir():
        pieces = (piece.strip() for text in _public_texts() for piece in _SENTENCE_END.split(text))
        found = [piece for piece in pieces if len(piece.split()) in _WORDS]
    else:
        raise SystemExit("this work needs real text: name a file of lines with --texts")
    distinct = list(dict.fromkeys(filter(None, found)))
    random.Random(0).shuffle(distinct)
    return distinct


def questions() -> list[tuple[str, str]]:
    """A short text to ask with, and five others as its context."""
    texts = sentences()
    groups = (texts[start : start + 6] for start in range(0, len(texts) // 2, 6))
    ordered = (sorted(group, key=len) for group in groups)
    pairs = [(own[0], " ".join(own[1:])) for own in ordered]
    return [pair for pair in pairs if len(pair[0]) + len(pair[1]) < 900]  # so one window holds it


def _public_texts() -> Iterator[str]:
    def lines(name: str) -> list[str]:
        return (_PUBLIC_DATA / name).read_text(encoding="utf-8").splitlines()

    yield from (json.loads(line)["text"] for line in lines("lambada/lambada_test.jsonl"))
    yield from lines("wikitext2/wiki.test.raw")
    yield from lines("wmt17-en-de/newstest2017.en")
    yield from (text for row in csv.reader(lines("stsb/stsb-en-dev.csv")) for text in row[:2])
    for article in json.loads((_PUBLIC_DATA / "squad/dev-v1.1.json").read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            yield paragraph["context"]
            yield from (asked["question"] for asked in paragraph["qas"])

"""A prediction as one line of JSON, and a writer that leaves only whole lines.

docs/cli.md gives the keys, as format 1. Keys may be added, but none changes its meaning.
"""

import json
import math
import re
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from fastnn_client._values import tasks

_INPUTS = ("question", "text", "text_pair", "tokens", "image")
_LISTED_SCORES = 5
# JSON allows these raw, but line readers split at some and terminals obey others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def prediction_line(example: Mapping[str, Any], result: Any, processor: Any) -> bytes:
    record = {key: example[key] for key in ("id" if "id" in example else "source",)}
    record |= {key: example[key] for key in _INPUTS if isinstance(example.get(key), str | list)}
    if record.get("image") == record.get("source", ""):
        del record["source"]
    record |= _rounded(_describe(example, result, processor))
    line = json.dumps(record, ensure_ascii=False)
    line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
    return f"{line}\n".encode(errors="backslashreplace")


def _describe(example: Mapping[str, Any], result: Any, processor: Any) -> dict[str, Any]:
    match processor.task:
        case tasks.QUESTION_ANSWERING:
            span = {"score": result.score, "start": result.start, "end": result.end}
            return {"answer": result.text, **span}
        case tasks.TOKEN_CLASSIFICATION:
            tags = {"tags": result.tags} if "tokens" in example else {}
            return {"entities": [asdict(entity) for entity in result.entities], **tags}
        case tasks.EMBEDDING if result.pair_vector is not None:
            return {"similarity": result.similarity}
        case tasks.EMBEDDING:
            return {"embedding": result.vector.tolist()}
        case tasks.OBJECT_DETECTION:
            objects = [asdict(found) for found in result.objects]
            return {"objects": objects, "width": result.width, "height": result.height}
    return _classification(result, processor.labels.names, getattr(processor, "problem_type", ""))


def _classification(result: Any, names: Sequence[str], problem_type: str) -> dict[str, Any]:
    ranked = sorted(zip(names, result.scores, strict=True), key=lambda pair: -pair[1])
    if problem_type == "regression":
        return {"score": result.score} if len(names) == 1 else {"scores": dict(ranked)}
    if problem_type == "multi_label_classification":
        return {"labels": result.labels, "scores": dict(ranked)}
    return {"label": result.label, "score": result.score, "scores": dict(ranked[:_LISTED_SCORES])}


def _rounded(value: Any) -> Any:
    """Keep the seven digits that a float32 has. JSON has no infinity, so that becomes null."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


class LineWriter:
    """Writes to `path`, or else to stdout. A file is left as it was until the first line comes."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._size = 0

    def write(self, line: bytes) -> None:
        with _interruptions_held():
            if self._path is None:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
                return
            self._file = self._file or self._path.open("wb", buffering=0)
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:  # a full disk takes part of the line
                if self._file.seekable():
                    self._file.truncate(self._size)
                raise
            self._size += len(line)

    def close(self) -> None:
        if self._file:
            self._file.close()


@contextmanager
def _interruptions_held() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM until the block ends, unless a second one comes."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        if len(held) > 1:
            raise KeyboardInterrupt

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if held:
        raise KeyboardInterrupt

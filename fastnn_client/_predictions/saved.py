"""Reading an earlier run's predictions, and refusing those that do not fit this one."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._predictions.fingerprints import Fingerprints
from fastnn_client._predictions.fingerprints_format_1 import fingerprint_format_1
from fastnn_client._predictions.line_files import first_line, whole_lines
from fastnn_client._predictions.prediction_lines import Record
from fastnn_client._predictions.run_record import FINGERPRINTS, RunRecord
from fastnn_client.processors.examples import name_example

CONTINUES = "batch_continues"  # the last key of every line of a DataLoader's batch but its last
_CONTINUED = f'"{CONTINUES}": true}}'.encode()


class SavedPredictions:
    """The whole lines of a file, by the position of their example or batch.

    Attributes:
        count: How many examples, or batches of a DataLoader, it holds.
        size: Where they end in the file.
        run: What the first line says of the run that wrote them. Format 1 says nothing.
    """

    def __init__(self, path: Path, purpose: str) -> None:
        self.path, self._purpose = path, purpose
        self.count = self.size = seen = 0
        try:
            for line, end in whole_lines(path):
                whole = not line.rstrip().endswith(_CONTINUED)
                seen += whole and bool(line.strip())
                if whole and end is not None:
                    self.count, self.size = seen, end
        except zlib.error as error:
            raise self.refusal(f"its gzip is damaged ({error})") from None
        self._units, self._position = self._read(), 0
        first = next(self._read())[0] if self.count else {}
        self.run: Mapping[str, Any] = first.get("run") or {}
        if not isinstance(self.run, dict):
            self.run = {}
        if not self.count and not is_ours(path):
            raise self.refusal("it is no file of predictions")

    def take(self, position: int) -> list[Record]:
        """The lines at a position below `count`. Positions must rise."""
        records = next(islice(self._units, position - self._position, None))
        self._position = position + 1
        return records

    def take_for(self, fingerprints: Fingerprints, index: int, example: Any) -> list[Record]:
        """As `take`, for lines that must have been made from this example."""
        records = self.take(index)
        saved, is_old = records[0].get("fingerprint"), FINGERPRINTS not in self.run
        if saved != fingerprints(example) and not (
            is_old and saved == fingerprint_format_1(fingerprints.processor, example)
        ):
            name = name_example(example, index)
            raise self.refusal(f"it was made from other data or labels: {name} differs")
        return records

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Name the example whose line cannot be turned back into a result."""
        try:
            yield
        except InputError as error:
            raise self.refusal(f"{name}: {error}") from error
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise self.refusal(f"the line of {name} cannot be read: {error!r}") from error

    def require_run(self, run: RunRecord) -> None:
        """Refuse lines that another model, version or set of options made."""
        if self.count and not self.run:
            raise self.refusal("its first line does not say which model and options made it")
        if self.count and (differing := run.differences(self.run)):
            changes = (
                f"{key} {old!r:.60}, not {new!r:.60}" for key, (old, new) in differing.items()
            )
            advice = ". Name that version with --model-version" * ("version" in differing)
            raise self.refusal(f"it was made with {'; '.join(changes)}{advice}")

    def require_count(self, total: int) -> None:
        if total < self.count:
            raise self.refusal(
                f"it was made from other data: it has {self.count} examples, and the data {total}"
            )

    def refusal(self, reason: str) -> InputError:
        return InputError(f"cannot {self._purpose} {self.path}: {reason}")

    def _read(self) -> Iterator[list[Record]]:
        unit = []
        lines = (line for line, _ in whole_lines(self.path) if line.strip())
        for number, line in enumerate(lines, 1):
            try:
                unit.append(dict(json.loads(line)))
            except (ValueError, TypeError, RecursionError):
                raise self.refusal(f"line {number} is no prediction") from None
            if not unit[-1].get(CONTINUES):
                yield unit
                unit = []


def first_record(path: Path) -> Record:
    """The file's first line, if that is a JSON object."""
    with suppress(ValueError, AttributeError, RecursionError):
        return dict(json.loads(first_line(path)).items())
    return {}


def is_ours(path: Path) -> bool:
    """Whether a run wrote it, even if it was killed within the first line."""
    line = first_line(path)
    if record := first_record(path):
        return "fingerprint" in record and "run" in record
    return not line.endswith(b"\n") and b'{"'.startswith(line[:2])

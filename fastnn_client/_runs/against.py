"""The second model of an evaluation: another served one, or an earlier run's predictions."""

import copy
import inspect
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.fingerprints import processor_options
from fastnn_client._predictions.prediction_lines import Record, plain
from fastnn_client._predictions.saved import SavedPredictions
from fastnn_client._protocol.served_model import served_record
from fastnn_client._reports.report import Change
from fastnn_client._runs.outcomes import Outcome, Scorer
from fastnn_client._runs.pipeline import Numbered
from fastnn_client._runs.tally import shortened
from fastnn_client.metrics import Metric
from fastnn_client.processors.base import Processor, Verdict
from fastnn_client.processors.served_checkpoint import served_labels
from fastnn_client.processors.stages import redefines

_log = logging.getLogger("fastnn_client")

_LISTED = 20


class ServedOther:
    """Another served model, which gets the same examples at the same time."""

    def __init__(self, scorer: Scorer, name: str = "") -> None:
        self.scorer, sender = scorer, scorer.sender
        self.name = name or f"{sender.client.model_name}:{sender.version}".rstrip(":")

    def default_metrics(self) -> dict[str, Metric]:
        return dict(self.scorer.default_metrics())

    def outcomes(self, data: Numbered) -> Generator[Outcome, None, None]:
        with closing(self.scorer.outcomes(data, lambda steps: None, False)) as blocks:
            yield from chain.from_iterable(blocks)

    def require_count(self, total: int) -> None:
        pass


class SavedOther:
    """An earlier run. `evaluate` saves exact results and targets, in that model's own labels.
    Those of `predict` are read back by the processor."""

    def __init__(self, path: Path, scorer: Scorer) -> None:
        if not path.is_file():
            raise InputError(f"there is no file of predictions {path}")
        self.scorer, self.name = scorer, str(path)
        self._saved = saved = SavedPredictions(path, "compare against")
        processor = scorer.processor
        task = processor and (processor.task or type(processor).__name__)
        if saved.run.get("task", task) != task:
            raise saved.refusal(f"it is for {saved.run.get('task')}, not for {task}")
        self._options = saved.run.get("options", {})
        if processor is None and not self._options.get("scored"):
            raise saved.refusal("it holds no targets; write it with evaluate(predictions=)")

    def default_metrics(self) -> dict[str, Metric]:
        if (processor := self.scorer.processor) is None:
            return dict(self.scorer.default_metrics())
        # A number such as a threshold belongs to the model that it was chosen for.
        theirs = copy.copy(processor)
        for name, value in self._options.items():
            if isinstance(value, float) and isinstance(vars(theirs).get(name), float):
                setattr(theirs, name, value)
        return theirs.default_metrics()

    def outcomes(self, data: Numbered) -> Generator[Outcome, None, None]:
        saved = self._saved
        for index, example in data:
            fingerprint, name = self.scorer.identify(index, example)
            if index >= saved.count:
                raise saved.refusal(f"it ends before {name}: it is unfinished, or of other data")
            if (processor := self.scorer.processor) and not self._options.get("scored"):
                yield self._from_prediction(processor, index, example, name)
                continue
            lines = saved.take(index, fingerprint, name)
            with saved.reading(name):
                if self.scorer.processor is None:
                    yield self.scorer.restore(index, example, lines)
                else:
                    yield _as_saved(lines[0], name)

    def require_count(self, total: int) -> None:
        self._saved.require_count(total)

    def _from_prediction(
        self, processor: Processor[Any], index: int, given: Any, name: str
    ) -> Outcome:
        line, example = self._saved.take(index, None, name)[0], processor.as_example(given)
        with self._saved.reading(name):
            result = processor.read_prediction(example, line)
        if not _repeats_inputs(
            line, {**example, **processor.prediction_fields(example, result)}, processor
        ):
            raise self._saved.refusal(f"it was made from other data: {name} differs")
        target = processor.target(example)
        verdict = processor.judge(example, result, target)
        return Outcome(result, target, "", [(name, verdict)] if verdict else [])


def _repeats_inputs(line: Record, example: Any, processor: Processor[Any]) -> bool:
    """Whether all that the line says of its example, which must be something, fits this one."""
    columns = processor.file_columns
    keys = {"id", "tokens", *(columns.inputs if columns else ())} & line.keys() & example.keys()

    def form(key: str, value: Any) -> Any:
        is_file = columns and columns.suffixes and key == columns.main
        return Path(str(value)).name if is_file else plain(value, exact=True)

    return bool(keys) and all(form(key, line[key]) == form(key, example[key]) for key in keys)


def _as_saved(line: Record, name: str) -> Outcome:
    result, target, said = (
        typed_json.load(line["exact"][k]) for k in ("result", "target", "verdict")
    )
    verdicts = [(name, Verdict("", line["expected"], *said))] if said else []
    return Outcome(result, target, line["fingerprint"], verdicts)


def processor_for(
    other: FastNNClient, client: FastNNClient, processor: Processor[Any]
) -> Processor[Any]:
    """The other model's own tokenizer and labels, with the options that the user chose."""
    kind = type(processor)
    if not redefines(kind, "from_pretrained"):
        return processor
    if not _records_its_origin(other):
        _log.warning(
            "model %r records no checkpoint, so it is given the first model's tokenizer and labels",
            other.model_name,
        )
        return processor
    parameters = inspect.signature(kind).parameters
    usual = {name: parameter.default for name, parameter in parameters.items()}
    if _records_its_origin(client):
        usual |= processor_options(kind.from_client(client))
    given = processor_options(processor.for_model(client))
    chosen = {
        name: value for name, value in given.items() if value is not None and value != usual[name]
    }
    if served_labels(other):
        chosen.pop("labels", None)
    return kind.from_client(other, **chosen)


def _records_its_origin(client: FastNNClient) -> bool:
    record = served_record(client)
    return bool(record.checkpoint or record.settings)


class Changes:
    """Counts the examples that only one of two models got right, and keeps the first of them."""

    def __init__(self) -> None:
        self._counts = {"fixed": 0, "broken": 0}
        self._listed: dict[str, list[Change]] = {"fixed": [], "broken": []}
        self._judged = False

    def add(self, outcomes: Sequence[Outcome]) -> None:
        for source, ours, theirs in _verdict_pairs(outcomes):
            self._judged = True
            if (ours.error > 0) != (theirs.error > 0):
                kind = "broken" if ours.error > 0 else "fixed"
                self._counts[kind] += 1
                if len(self._listed[kind]) < _LISTED:
                    texts = ours.input, ours.expected, ours.predicted, theirs.predicted
                    names = "input", "expected", "predicted", "other"
                    shown = dict(zip(names, map(shortened, texts), strict=True))
                    self._listed[kind].append(Change(source=source, **shown))

    def fields(self) -> dict[str, Any]:
        """For the report's `against`. Without verdicts there is nothing to count."""
        listed = {f"{kind}_examples": tuple(some) for kind, some in self._listed.items()}
        return {**self._counts, **listed} if self._judged else {}


def _verdict_pairs(outcomes: Sequence[Outcome]) -> Iterator[tuple[str, Verdict, Verdict]]:
    for outcome in outcomes:
        others = outcome.other.verdicts if outcome.other else ()
        for (source, ours), (same, theirs) in zip(outcome.verdicts, others, strict=False):
            yield source or same, ours, theirs

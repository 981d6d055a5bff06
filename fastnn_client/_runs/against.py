"""The second model of an evaluation: another served one, or an earlier run's predictions."""

import copy
import json
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from fastnn_client._errors import InputError
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.fingerprints_format_1 import fingerprint_format_1
from fastnn_client._predictions.prediction_lines import Record, plain
from fastnn_client._predictions.run_record import shown_options, task_name
from fastnn_client._predictions.saved import SavedPredictions
from fastnn_client._reports.report import Change
from fastnn_client._runs.loaders import BatchScorer, LoaderBatches
from fastnn_client._runs.loop import Numbered, Run
from fastnn_client._runs.outcomes import Outcome, Scorer
from fastnn_client._runs.tally import shortened
from fastnn_client._runs.workers import Work, run_examples
from fastnn_client.metrics import Metric
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import name_example
from fastnn_client.processors.scoring import Verdict

_LISTED = 20


class ServedOther:
    """Another served model, which gets the same examples at the same time."""

    has_our_labels = True  # its results know their own names

    def __init__(self, run: Run, scorer: Scorer) -> None:
        self.run, self.scorer = run, scorer
        self.name = f"{run.model.name}:{run.model.model_version}".rstrip(":")

    def default_metrics(self) -> dict[str, Metric]:
        return self.scorer.processor.default_metrics()

    def outcomes(self, data: Numbered) -> Generator[Outcome, None, None]:
        work = Work(self.scorer.labelled, drain=False, finish=self.scorer.outcomes)
        with closing(run_examples(self.run, data, work)) as blocks:
            for block in blocks:
                yield from block.results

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
        if saved.run.get("task", task := task_name(scorer.processor)) != task:
            raise saved.refusal(f"it is for {saved.run.get('task')}, not for {task}")
        self._options = saved.run.get("options", {})
        self._is_exact = bool(self._options.get("scored"))
        if task is None and not self._is_exact:
            raise saved.refusal("it holds no targets; write it with evaluate(predictions=)")
        labels = shown_options(scorer.processor).get("labels")
        self.has_our_labels = not self._is_exact or self._options.get("labels") == labels

    def default_metrics(self) -> dict[str, Metric]:
        # A number such as a threshold belongs to the model that it was chosen for.
        theirs = copy.copy(self.scorer.processor)
        for name, value in self._options.items():
            if isinstance(value, float) and isinstance(vars(theirs).get(name), float):
                setattr(theirs, name, value)
        return theirs.default_metrics()

    def outcomes(self, data: Numbered) -> Generator[Outcome, None, None]:
        saved, scorer = self._saved, self.scorer
        for index, example in data:
            name = name_example(example, index)
            if index >= saved.count:
                raise saved.refusal(f"it ends before {name}: it is unfinished, or of other data")
            if not self._is_exact:
                yield self._from_prediction(index, example, name)
                continue
            lines = saved.take_for(scorer.fingerprints, index, example)
            with saved.reading(name):
                is_batch = isinstance(scorer, BatchScorer)
                yield (
                    scorer.restore(index, example, lines) if is_batch else _as_saved(lines[0], name)
                )

    def require_count(self, total: int) -> None:
        self._saved.require_count(total)

    def _from_prediction(self, index: int, given: Any, name: str) -> Outcome:
        processor = self.scorer.processor
        line, example = self._saved.take(index)[0], processor.as_example(given)
        with self._saved.reading(name):
            result = processor.read_prediction(example, line)
        if not self._has_inputs(line, example, processor.prediction_fields(example, result)):
            raise self._saved.refusal(f"it was made from other data: {name} differs")
        target = processor.target(example) if self.scorer.labelled else None
        outcome = self.scorer.judged(index, given, result, target)
        outcome.verdicts = [(name, verdict) for _, verdict in outcome.verdicts]
        return outcome

    def _has_inputs(self, line: Record, example: Any, fields: Record) -> bool:
        """Whether all that the line says of its example, which must be something, fits this one."""
        columns, ours = self.scorer.processor.file_columns, {**example, **fields}
        keys = {"id", "tokens", *(columns.inputs if columns else ())} & line.keys() & ours.keys()
        files = keys & {columns.main if columns and columns.suffixes else "image"}
        if not all(line[key] == plain(ours[key], exact=True) for key in keys - files):
            return False
        if "input_fingerprint" in line:
            return bool(line["input_fingerprint"] == self.scorer.fingerprints.of_inputs(example))
        if files and "fingerprint" in line:  # of release 0.2, and of the example without a label
            unlabelled = {
                k: v
                for k, v in example.items()
                if k in keys or k in (columns.extras if columns else ())
            }
            if line["fingerprint"] == fingerprint_format_1(self.scorer.processor, unlabelled):
                return True
            if not self._options.get("keep"):
                return False
        return bool(keys) and all(Path(line[k]).resolve() == Path(ours[k]).resolve() for k in files)


def _as_saved(line: Record, name: str) -> Outcome:
    result, target, said = (
        typed_json.load(line["exact"][k]) for k in ("result", "target", "verdict")
    )
    verdicts = [(name, Verdict("", line["expected"], *said))] if said else []
    return Outcome(result, target, line["fingerprint"], verdicts)


class Agreement(NamedTuple):
    """How two models' results for one example or batch compare."""

    same: float  # the share of its rows
    distance: float | None
    change: Change | None


def agreement_of(
    other: ServedOther | SavedOther,
    processor: Processor[Any],
    index: int,
    example: Any,
    ours: Outcome,
    theirs: Outcome,
) -> Agreement:
    first, second = ours.prediction, theirs.prediction
    distance = processor.distance(first, second) if other.has_our_labels else None
    if isinstance(processor, LoaderBatches):
        same = sum(map(processor.same_prediction, first, second)) / max(len(first), 1)
        return Agreement(same, distance, None)
    if (same := processor.same_prediction(first, second)) or other.scorer.labelled:
        return Agreement(same, distance, None)
    given = processor.as_example(example)
    said = [
        plain(own.prediction_fields(given, result))
        for own, result in ((processor, first), (other.scorer.processor, second))
    ]
    inputs = {
        key
        for key, value in said[0].items()
        if isinstance(given, Mapping) and given.get(key) is not None and value == said[1].get(key)
    }
    return Agreement(
        False,
        distance,
        Change(
            source=name_example(example, index),
            input=shortened(" | ".join(str(said[0][key]) for key in said[0] if key in inputs)),
            predicted=_summary(said[0], inputs),
            other=_summary(said[1], inputs),
        ),
    )


def _summary(fields: Record, inputs: Collection[str]) -> str:
    """The first field of a result, which is its label, answer or text."""
    value = next((own for key, own in fields.items() if key not in inputs), "")
    return shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


class Changes:
    """Counts the examples on which two models differ, and keeps the first of them."""

    def __init__(self) -> None:
        self._counts = {"fixed": 0, "broken": 0}
        self._listed: dict[str, list[Change]] = {"fixed": [], "broken": []}
        self._judged = False
        self._differing: list[Change] = []
        self._examples = self._same = 0.0
        self._distance: float | None = None

    def add(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            same, distance, change = outcome.agreement
            self._examples += outcome.examples
            self._same += same * outcome.examples
            if distance is not None:
                self._distance = max(distance, self._distance or 0.0)
            if change and len(self._differing) < _LISTED:
                self._differing.append(change)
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
        return {
            "agreement": 100 * self._same / self._examples,
            "max_difference": self._distance,
            "differing_examples": tuple(self._differing),
            **({**self._counts, **listed} if self._judged else {}),
        }


def _verdict_pairs(outcomes: Sequence[Outcome]) -> Iterator[tuple[str, Verdict, Verdict]]:
    for outcome in outcomes:
        others = outcome.other.verdicts if outcome.other else ()
        for (source, ours), (same, theirs) in zip(outcome.verdicts, others, strict=False):
            yield source or same, ours, theirs

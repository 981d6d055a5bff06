"""A processor's examples, run and judged."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from fastnn_client._errors import InputError
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.fingerprints import fingerprinter
from fastnn_client._predictions.prediction_lines import Record, plain, prediction_record
from fastnn_client._runs.pipeline import Numbered, Pipeline
from fastnn_client._runs.sender import Sender
from fastnn_client.metrics import Metric
from fastnn_client.processors.base import Processor, Verdict
from fastnn_client.processors.examples import blame, name_example


@dataclass(slots=True)
class Outcome:
    """An example or a batch, ready to be scored. Ranks send these to each other.

    Attributes:
        verdicts: Each after its example's name, which only a wrong one is sure to have.
        lines: What the file of predictions still lacks of it.
        other: The same example's outcome with the model that this one is compared against.
    """

    prediction: Any
    target: Any
    fingerprint: str
    verdicts: Sequence[tuple[str, Verdict]] = ()
    examples: int = 1
    truncated: int = 0
    lines: Sequence[Record] = ()
    other: "Outcome | None" = None


class Scorer(Protocol):
    """Gives the outcomes of a processor's examples, or of a DataLoader's batches."""

    sender: Sender

    @property
    def processor(self) -> Processor[Any] | None: ...

    def default_metrics(self) -> Mapping[str, Metric]: ...

    def outcomes(
        self, data: Numbered, advance: Callable[[int], None], saving: bool
    ) -> Generator[list[Outcome], None, None]:
        """In order, as many at a time as are ready. With `saving`, each has its lines."""

    def identify(self, index: int, example: Any) -> tuple[str, str]:
        """Its fingerprint and its name."""

    def restore(self, index: int, example: Any, lines: list[Record]) -> Outcome:
        """The outcome that was saved as these lines."""

    def metric_inputs(self, outcomes: Sequence[Outcome]) -> tuple[Any, Any]: ...


def scoring_fields(outcome: Outcome, verdict: Verdict | None) -> Record:
    """The keys that a line of `evaluate` has beyond the prediction."""
    exact = {
        "result": typed_json.dump(outcome.prediction),
        "target": typed_json.dump(outcome.target),
        "verdict": verdict and [verdict.predicted, typed_json.dump(float(verdict.error))],
    }
    return {
        "expected": verdict.expected if verdict else plain(outcome.target),
        **({"correct": not verdict.error > 0} if verdict else {}),
        **({"truncated": True} if outcome.truncated else {}),
        "fingerprint": outcome.fingerprint,
        "exact": exact,
    }


class ExampleScorer:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.sender = pipeline, pipeline.sender
        self._fingerprint = fingerprinter(pipeline.processor)

    @property
    def processor(self) -> Processor[Any]:
        return self.pipeline.processor

    def default_metrics(self) -> Mapping[str, Metric]:
        return self.processor.default_metrics()

    def outcomes(
        self, data: Numbered, advance: Callable[[int], None], saving: bool
    ) -> Generator[list[Outcome], None, None]:
        with closing(self.pipeline.run(data, advance, labelled=True, drain=saving)) as blocks:
            for items in blocks:
                outcomes = []
                for item in items:
                    example, index = item.example, item.index
                    outcome = self._judged(index, example, item.result, item.target)
                    outcome.truncated = item.truncated
                    if saving:
                        with blame(example, index):
                            line = prediction_record(self.processor, example, index, item.result)
                            verdict = outcome.verdicts[0][1] if outcome.verdicts else None
                            outcome.lines = [line | scoring_fields(outcome, verdict)]
                    outcomes.append(outcome)
                yield outcomes

    def identify(self, index: int, example: Any) -> tuple[str, str]:
        return self._fingerprint(example), name_example(example, index)

    def restore(self, index: int, example: Any, lines: list[Record]) -> Outcome:
        (line,) = lines
        result, target = (typed_json.load(line["exact"][key]) for key in ("result", "target"))
        outcome = self._judged(index, example, result, target)
        outcome.truncated = line.get("truncated", False)
        return outcome

    def metric_inputs(self, outcomes: Sequence[Outcome]) -> tuple[Any, Any]:
        results = [outcome.prediction for outcome in outcomes]
        return self.processor.metric_inputs(results, [outcome.target for outcome in outcomes])

    def _judged(self, index: int, example: Any, result: Any, target: Any) -> Outcome:
        processor = self.pipeline.processor
        try:
            verdict = processor.judge(processor.as_example(example), result, target)
        except InputError:
            with blame(example, index):
                raise
        name = name_example(example, index) if verdict and verdict.error > 0 else ""
        named = ((name, verdict),) if verdict else ()
        return Outcome(result, target, self._fingerprint(example), named)

"""Judging results, and saving and restoring what came of each example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastnn_client._errors import InputError
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.fingerprints import Fingerprints
from fastnn_client._predictions.prediction_lines import (
    Record,
    plain,
    prediction_record,
    without_name,
)
from fastnn_client._runs.batching import Block
from fastnn_client._runs.callers import nbytes
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import blame, name_example
from fastnn_client.processors.scoring import Verdict

_EXAMPLES_AN_UPDATE = 256
_BYTES_AN_UPDATE = 2**22


@dataclass(slots=True)
class Outcome:
    """An example or a batch, ready to be scored. Ranks send these to each other.

    Attributes:
        verdicts: Each after its example's name, which only a wrong one is sure to have.
        lines: What the file of predictions still lacks of it.
        other: The same example's outcome with the model that this one is compared against.
        agreement: How their two results compare.
    """

    prediction: Any
    target: Any
    fingerprint: str
    verdicts: Sequence[tuple[str, Verdict]] = ()
    examples: int = 1
    truncated: int = 0
    lines: Sequence[Record] = ()
    other: "Outcome | None" = None
    agreement: Any = None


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


class Scorer:
    """Gives the outcomes of a processor's examples.

    Args:
        labelled: Whether the examples have targets.
        saving: Whether each outcome gets its lines for the file of predictions.
    """

    def __init__(self, processor: Processor[Any], labelled: bool, saving: bool) -> None:
        self.processor, self.labelled, self._saving = processor, labelled, saving
        self.fingerprints = Fingerprints(processor)

    def outcomes(self, block: Block) -> list[Outcome]:
        targets = block.targets if self.labelled else [None] * len(block.indices)
        outcomes = list(map(self.judged, block.indices, block.examples, block.results, targets))
        for outcome, cut in zip(outcomes, block.truncated, strict=True):
            outcome.truncated = cut
        if self._saving:
            for index, example, own in zip(block.indices, block.examples, outcomes, strict=True):
                with blame(example, index):
                    own.lines = self.lines(index, example, own)
        return outcomes

    def answers(self, block: Block) -> list[list[Record]]:
        """What the model said of each example, as the file has it."""
        shown = {"expected", "correct", "exact", "fingerprint"}
        return [
            [{k: v for k, v in without_name(line).items() if k not in shown} for line in own.lines]
            for own in self.outcomes(block)
        ]

    def judged(self, index: int, example: Any, result: Any, target: Any) -> Outcome:
        processor = self.processor
        try:
            verdict = self.labelled and processor.judge(
                processor.as_example(example), result, target
            )
        except InputError:
            with blame(example, index):
                raise
        name = name_example(example, index) if verdict and verdict.error > 0 else ""
        named = ((name, verdict),) if verdict else ()
        return Outcome(result, target, self.fingerprints(example), named)

    def lines(self, index: int, example: Any, outcome: Outcome) -> list[Record]:
        line = prediction_record(self.processor, example, index, outcome.prediction)
        return [
            line | scoring_fields(outcome, outcome.verdicts[0][1] if outcome.verdicts else None)
        ]

    def restore(self, index: int, example: Any, lines: list[Record]) -> Outcome:
        """The outcome that was saved as these lines."""
        (line,) = lines
        result, target = (typed_json.load(line["exact"][key]) for key in ("result", "target"))
        outcome = self.judged(index, example, result, target)
        outcome.truncated = line.get("truncated", False)
        return outcome

    def update_size(self, first: Outcome) -> int:
        """How many outcomes make one update of the metrics."""
        size = nbytes(first.prediction) if isinstance(first.prediction, Mapping) else 0
        return max(min(_EXAMPLES_AN_UPDATE, _BYTES_AN_UPDATE // max(size, 1)), 1)

    def metric_inputs(self, outcomes: Sequence[Outcome]) -> tuple[Any, ...]:
        results = [outcome.prediction for outcome in outcomes]
        targets = [outcome.target for outcome in outcomes]
        scores, expected = self.processor.metric_inputs(results, targets)
        # Where each token is scored, an interval must still count whole examples.
        tensors = isinstance(expected, torch.Tensor) and isinstance(targets[0], torch.Tensor)
        if tensors and targets[0].ndim and expected.numel() == expected.shape[-1] != len(targets):
            tokens = [target.numel() for target in targets]
            return scores, expected, tokens if sum(tokens) == expected.numel() else None
        return scores, expected

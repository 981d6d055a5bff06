"""Scoring the batches of the caller's own DataLoader."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from fastnn_client._binding.containers import snapshot
from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.fingerprints import fingerprinter
from fastnn_client._predictions.prediction_lines import Record, plain
from fastnn_client._predictions.saved import CONTINUES
from fastnn_client._protocol.served_model import served_record
from fastnn_client._runs.dispatch import Job
from fastnn_client._runs.outcomes import Outcome, scoring_fields
from fastnn_client._runs.pipeline import Numbered
from fastnn_client._runs.sender import Sender, pin_version
from fastnn_client.metrics import Metric
from fastnn_client.metrics.tensors import TensorScores, is_classification
from fastnn_client.processors.classification import judge_logits
from fastnn_client.processors.examples import LABEL_KEYS
from fastnn_client.processors.text.next_token import NextToken

_REQUESTS_AT_FIRST = 4


class _Note(NamedTuple):
    """What stays here while a batch is at the server."""

    number: int
    target: Any
    fingerprint: str
    input_ids: Any = None

    @property
    def rows(self) -> int:
        return (
            len(self.target) if getattr(self.target, "ndim", hasattr(self.target, "__len__")) else 1
        )


class BatchScorer:
    """Sends batches as they are, and scores one output."""

    processor = None

    def __init__(self, client: FastNNClient, concurrency: int | None, output: str | None) -> None:
        outputs = [output or _only_output(client)]
        self.sender = Sender(
            client, pin_version(client), concurrency, outputs, least=_REQUESTS_AT_FIRST
        )
        self._next_token = NextToken(served_record(client).architecture)
        self._fingerprint = fingerprinter(None)

    def default_metrics(self) -> Mapping[str, Metric]:
        return {"scores": TensorScores()}

    def outcomes(
        self, data: Numbered, advance: Callable[[int], None], saving: bool
    ) -> Generator[list[Outcome], None, None]:
        jobs = (self._job(number, batch) for number, batch in data)
        with closing(self.sender.send(jobs, lambda job: f"batch {job.note.number} failed")) as done:
            for job, answer in done:
                (output,) = answer.outputs.values()
                output, target = self._next_token.align(job.note.input_ids, output, job.note.target)
                outcome = _outcome(job.note._replace(target=target), output)
                outcome.lines = _lines(job.note.number, outcome) if saving else ()
                advance(1)
                yield [outcome]

    def identify(self, index: int, example: Any) -> tuple[str, str]:
        return self._fingerprint(example), f"batch {index}"

    def restore(self, index: int, example: Any, lines: list[Record]) -> Outcome:
        rows = [typed_json.load(line["exact"]["result"]) for line in lines]
        output = torch.cat(rows) if isinstance(rows[0], torch.Tensor) else np.concatenate(rows)
        targets = [typed_json.load(line["exact"]["target"]) for line in lines]
        target = targets[0]
        if len(lines) > 1:
            target = torch.cat(targets) if torch.is_tensor(target) else sum(targets[1:], target)
        return _outcome(_Note(index, target, lines[0]["fingerprint"]), output)

    def metric_inputs(self, outcomes: Sequence[Outcome]) -> tuple[Any, Any]:
        return outcomes[0].prediction, outcomes[0].target

    def _job(self, number: int, batch: Any) -> Job:
        inputs, target = _separate(number, batch)
        inputs = snapshot(inputs)
        ids = inputs.get("input_ids") if isinstance(inputs, dict) else inputs[0]
        ids = ids if isinstance(ids, torch.Tensor) and not ids.is_floating_point() else None
        return Job("request", inputs, note=_Note(number, target, self._fingerprint(batch), ids))


def _lines(number: int, outcome: Outcome) -> list[Record]:
    """A line for each row, or one for the batch if its target is not made of rows."""
    output, target, rows = outcome.prediction, outcome.target, outcome.examples
    if not (isinstance(target, torch.Tensor | list | tuple) and len(target) == rows):
        return [{"source": f"batch {number}", **scoring_fields(outcome, None)}]
    lines = []
    for row in range(rows):
        own = Outcome(output[row : row + 1], target[row : row + 1], outcome.fingerprint)
        verdict = outcome.verdicts[row][1] if outcome.verdicts else None
        line = {"source": f"batch {number}, row {row}", "prediction": plain(output[row])}
        line |= scoring_fields(own, verdict) | {"expected": plain(target[row])}
        lines.append(line | ({CONTINUES: True} if row + 1 < rows else {}))
    return lines


def _only_output(client: FastNNClient) -> str:
    """The name of the model's one output."""
    ours = {theirs: name for name, theirs in client.output_names.items()}
    names = [ours.get(output.name, output.name) for output in client.spec.outputs]
    if len(names) != 1:
        raise InputError(f"the model gives {', '.join(names)}: choose one with output=...")
    return names[0]


def _outcome(note: _Note, output: Any) -> Outcome:
    number, target, fingerprint, _ = note
    if isinstance(target, torch.Tensor) and target.ndim == 0:  # an example without a batch axis
        output, target = output[None], target[None]
    if isinstance(target, torch.Tensor | list) and output.shape[:1] != (len(target),):
        raise InputError(
            f"batch {number} has {len(target)} targets, but the model's output has "
            f"shape {list(output.shape)}"
        )
    if isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor):
        target = target.to(output.device)
    verdicts = []
    if is_classification(output, target) and target.ndim == 1:
        judged = enumerate(judge_logits(output, target))
        verdicts = [(f"batch {number}, row {row}", verdict) for row, verdict in judged]
    return Outcome(output, target, fingerprint, verdicts, examples=len(output))


def _separate(number: int, batch: Any) -> tuple[Any, Any]:
    """The inputs to send, and the target that stays here."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        inputs: Any = {name: value for name, value in batch.items() if name not in LABEL_KEYS}
        if key is None or isinstance(batch.get("text", batch.get("question")), str):
            raise InputError(
                f"batch {number} has the keys {', '.join(map(str, batch))}. Give batches with "
                "'labels', or examples with a processor: evaluate(client, examples, processor)"
            )
        target = batch[key]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        *rest, target = batch
        # A DataLoader gives a column of texts as a tuple, which would bind as several inputs.
        inputs = rest[0] if len(rest) == 1 and not _is_texts(rest[0]) else rest
    else:
        raise InputError(
            f"batch {number} ({type(batch).__name__}) has no target. Give (inputs, target) pairs, "
            "mappings with 'labels', or examples with a processor"
        )
    return inputs, _as_tensor(target)


def _is_texts(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(item, str | bytes) for item in value)


def _as_tensor(target: Any) -> Any:
    """Numbers as a tensor. Any other target goes to the metric as it is."""
    if isinstance(target, torch.Tensor):
        return target.clone()  # the source is read ahead, and may reuse its buffer
    listed = isinstance(target, list | tuple) and all(isinstance(n, int | float) for n in target)
    if listed or isinstance(target, int | float):
        return torch.tensor(target)
    if isinstance(target, np.ndarray | np.generic) and target.dtype.kind in "biuf":
        return torch.tensor(np.array(target))
    return target

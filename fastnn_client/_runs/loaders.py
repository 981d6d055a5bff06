"""Scoring the batches of the caller's own DataLoader."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from fastnn_client._binding.containers import snapshot, unpack
from fastnn_client._errors import InputError
from fastnn_client._predictions import typed_json
from fastnn_client._predictions.prediction_lines import Record, plain
from fastnn_client._predictions.saved import CONTINUES
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._runs.outcomes import Outcome, Scorer, scoring_fields
from fastnn_client.metrics import Metric
from fastnn_client.metrics.tensors import TensorScores, is_classification
from fastnn_client.processors.base import Processor
from fastnn_client.processors.classification import judge_row
from fastnn_client.processors.examples import LABEL_KEYS
from fastnn_client.processors.outputs import largest_difference, same_outputs
from fastnn_client.processors.rows import Row
from fastnn_client.processors.text.next_token import NextToken


class LoaderBatches(Processor[Any]):
    """The processor whose example is a whole batch. A result is the output that is scored."""

    sent_as = "batch"  # type: ignore[assignment]
    _next_token: NextToken

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(model := ServedModel.of(client))
        fitted._next_token = NextToken(model.record.architecture)
        return fitted

    def as_examples(self, examples: Any) -> Any:
        if isinstance(examples, str | bytes | Mapping):
            raise InputError(f"expected batches or a processor, not {type(examples).__name__}")
        return examples

    def encode(self, example: Any) -> Row:
        inputs, target = _separate(example)
        rows = len(target) if getattr(target, "ndim", hasattr(target, "__len__")) else 1
        return Row({"batch": snapshot(inputs)}, context=rows)

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> Any:
        ((name, output),) = outputs[0].items()
        model = self.served_model
        is_flat = model and model.outputs[name].name in model.record.added_axis
        return output.squeeze(-1) if is_flat else output

    def target(self, example: Any) -> Any:
        return _separate(example)[1]

    def aligned(self, batch: Any, output: Any, target: Any) -> tuple[Any, Any]:
        """The output and the target, shifted against each other for a causal model."""
        inputs = unpack(_separate(batch)[0])
        ids = inputs[0] if isinstance(inputs, tuple) else inputs.get("input_ids")
        is_ids = isinstance(ids, torch.Tensor) and not ids.is_floating_point()
        return self._next_token.align(ids if is_ids else None, output, target)

    def default_metrics(self) -> dict[str, Metric]:
        return {"scores": TensorScores()}

    def same_prediction(self, first: Any, second: Any) -> bool:
        return same_outputs({"logits": first}, {"logits": second})

    def distance(self, first: Any, second: Any) -> float | None:
        return largest_difference({"": first}, {"": second})


class BatchScorer(Scorer):
    """Gives an outcome for each batch, with a verdict and a line for each of its rows."""

    processor: LoaderBatches

    def judged(self, index: int, example: Any, result: Any, target: Any) -> Outcome:
        return self._outcome(index, example, *self.processor.aligned(example, result, target))

    def lines(self, index: int, example: Any, outcome: Outcome) -> list[Record]:
        """A line for each row, or one for the batch if its target is not made of rows."""
        output, target, rows = outcome.prediction, outcome.target, outcome.examples
        if not (isinstance(target, torch.Tensor | list | tuple) and len(target) == rows):
            return [{"source": f"batch {index}", **scoring_fields(outcome, None)}]
        lines = []
        for row in range(rows):
            own = Outcome(output[row : row + 1], target[row : row + 1], outcome.fingerprint)
            verdict = outcome.verdicts[row][1] if outcome.verdicts else None
            line = {"source": f"batch {index}, row {row}", "prediction": plain(output[row])}
            line |= scoring_fields(own, verdict) | {"expected": plain(target[row])}
            lines.append(line | ({CONTINUES: True} if row + 1 < rows else {}))
        return lines

    def restore(self, index: int, example: Any, lines: list[Record]) -> Outcome:
        rows = [typed_json.load(line["exact"]["result"]) for line in lines]
        output = torch.cat(rows) if isinstance(rows[0], torch.Tensor) else np.concatenate(rows)
        targets = [typed_json.load(line["exact"]["target"]) for line in lines]
        target = targets[0]
        if len(lines) > 1:
            target = torch.cat(targets) if torch.is_tensor(target) else sum(targets[1:], target)
        return self._outcome(index, example, output, target)

    def update_size(self, first: Outcome) -> int:
        return 1

    def metric_inputs(self, outcomes: Sequence[Outcome]) -> tuple[Any, ...]:
        return outcomes[0].prediction, outcomes[0].target

    def _outcome(self, number: int, batch: Any, output: Any, target: Any) -> Outcome:
        if isinstance(target, torch.Tensor) and target.ndim == 0:  # it has no batch axis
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
            judged = enumerate(map(judge_row, output.float().tolist(), target.long().tolist()))
            verdicts = [(f"batch {number}, row {row}", verdict) for row, verdict in judged]
        return Outcome(output, target, self.fingerprints(batch), verdicts, examples=len(output))


def _separate(batch: Any) -> tuple[Any, Any]:
    """The inputs to send, and the target that stays here."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        inputs: Any = {name: value for name, value in batch.items() if name not in LABEL_KEYS}
        if key is None or isinstance(batch.get("text", batch.get("question")), str):
            raise InputError(
                f"it has the keys {', '.join(map(str, batch))}. Give batches with "
                "'labels', or examples with a processor: evaluate(client, examples, processor)"
            )
        target = batch[key]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        *rest, target = batch
        # A DataLoader gives a column of texts as a tuple, which would bind as several inputs.
        inputs = rest[0] if len(rest) == 1 and not _is_texts(rest[0]) else rest
    else:
        raise InputError(
            f"it is a {type(batch).__name__} with no target. Give (inputs, target) pairs, "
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

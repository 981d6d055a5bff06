"""Scoring the batches of the caller's own DataLoader."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._evaluation.requests import Requests
from fastnn_client._evaluation.tally import Outcome
from fastnn_client._values.errors import InputError
from fastnn_client.metrics.tensors import is_classification
from fastnn_client.processors._shared.classification import judge_logits
from fastnn_client.processors._shared.example_errors import LABEL_KEYS


def only_output(client: FastNNClient) -> str:
    """The name of the model's one output."""
    ours = {theirs: name for name, theirs in client.output_names.items()}
    names = [ours.get(output.name, output.name) for output in client.spec.outputs]
    if len(names) != 1:
        raise InputError(f"the model gives {', '.join(names)}: choose one with output=...")
    return names[0]


def score_batches(
    requests: Requests, batches: Iterable[tuple[int, Any]], advance: Callable[[int], None]
) -> Generator[Outcome, None, None]:
    """The outcome of each numbered batch. `requests` asks for one output."""
    pairs = (_separate(number, batch) for number, batch in batches)
    with closing(requests.send(pairs, lambda note: f"batch {note[0]} failed")) as replies:
        for outputs, (number, target) in replies:
            (output,) = outputs.values()
            advance(1)
            yield _outcome(number, output, target)


def _outcome(number: int, output: Any, target: Any) -> Outcome:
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
    return Outcome(output, target, verdicts, examples=len(output))


def _separate(number: int, batch: Any) -> tuple[Any, tuple[int, Any]]:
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
        inputs = rest[0] if len(rest) == 1 else rest
    else:
        raise InputError(
            f"batch {number} ({type(batch).__name__}) has no target. Give (inputs, target) pairs, "
            "mappings with 'labels', or examples with a processor"
        )
    return inputs, (number, _as_tensor(target))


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

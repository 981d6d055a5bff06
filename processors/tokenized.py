"""Data that is tokenized already."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client._values.errors import InputError
from fastnn_client._values.outputs import Outputs
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import IGNORED
from fastnn_client.metrics.tensors import TensorScores, is_classification
from fastnn_client.processors._shared.base import Described, Processor, Verdict
from fastnn_client.processors._shared.batches import Batch, Row, as_array, has_token_axis, stack
from fastnn_client.processors._shared.checkpoints import load_text_checkpoint, token_limit
from fastnn_client.processors._shared.classification import judge_logits
from fastnn_client.processors._shared.example_errors import LABEL_KEYS, require

if TYPE_CHECKING:
    from typing_extensions import Self


class TokenizedProcessor(Processor[Outputs]):
    """Pads examples that hold `input_ids`. A result is the model's outputs for one example.

    It takes a `datasets.Dataset`, a torch `Dataset`, a `BatchEncoding` or any iterable of dicts.
    A batch keeps `input_ids`, `attention_mask`, `token_type_ids`, the keys of `pad_values` and
    the inputs of a model that the processor knows. `label` or `labels` becomes `labels`, which
    `predict` and `evaluate` never send.

    Args:
        pad_token_id: The filler for `input_ids`.
        pad_values: More keys to keep, each with its filler.
        padding_side: `"right"` or `"left"`.
        max_length: Rows are cut to this many tokens. Each keeps its last one, the separator.
    """

    bare_key = "input_ids"
    single_row = True

    def __init__(
        self,
        pad_token_id: int = 0,
        *,
        pad_values: Mapping[str, float] | None = None,
        padding_side: str = "right",
        max_length: int | None = None,
    ) -> None:
        if padding_side not in ("left", "right"):
            raise InputError(f"padding_side is 'left' or 'right', not {padding_side!r}")
        if max_length is not None and max_length < 2:
            raise InputError(f"max_length {max_length} leaves no room for text")
        usual = {"input_ids": pad_token_id, "attention_mask": 0, "token_type_ids": 0}
        self.pad_values = {**usual, **(pad_values or {})}
        self.padding_side, self.max_length = padding_side, max_length

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Pad as the checkpoint's tokenizer does, and cut to its model's limit."""
        tokenizer, _ = load_text_checkpoint(checkpoint, trust_remote_code)
        settings = {
            "pad_token_id": tokenizer.pad_token_id or 0,
            "padding_side": tokenizer.padding_side,
            "max_length": token_limit(tokenizer),
        }
        return cls(**{**settings, **options})

    def for_model(self, client: Described) -> Self:
        fitted = super().for_model(client)
        fitted.max_length = min(filter(None, [self.max_length, fitted.fixed_width]), default=None)
        return fitted

    def encode(self, example: Mapping[str, Any]) -> Row:
        ids = as_array("input_ids", require(example, "input_ids"))
        if ids.shape[:-1] not in ((), (1,)) or ids.dtype.kind not in "iu" or not ids.ndim:
            raise InputError(
                f"'input_ids' must be a list of integers, not {ids.dtype} {list(ids.shape)}"
            )
        names = {name: name for name in (*self.pad_values, *self._shapes) if name not in LABEL_KEYS}
        names.update((key, "labels") for key in reversed(LABEL_KEYS))
        length = ids.shape[-1]
        cut = self.max_length is not None and length > self.max_length
        kept = [*range((self.max_length or 0) - 1), length - 1] if cut else slice(None)
        row: dict[str, Any] = {"input_ids": ids, "attention_mask": np.ones(length, np.int64)[kept]}
        for key, name in names.items():
            if example.get(key) is None:
                continue
            value = as_array(key, example[key]).copy()  # rows wait, and a source may reuse a buffer
            if ids.ndim == 2 and value.shape == ids.shape:  # as return_tensors gives one text
                value = value[0]
            if name in ("attention_mask", "token_type_ids") and value.shape != (length,):
                raise InputError(f"it has {length} tokens, but {key!r} is {list(value.shape)}")
            row[name] = value[kept] if value.shape[:1] == (length,) else value
        return Row(row, truncated=cut)

    def collate(self, rows: Sequence[Row]) -> Batch:
        unlabelled = [Row({k: v for k, v in row.items() if k != "labels"}) for row in rows]
        for bare, row in zip(unlabelled, rows, strict=True):
            bare.index = row.index
        batch = super().collate(unlabelled)
        batch.rows = rows
        width = batch["input_ids"].shape[1]
        for row in rows:
            row.context = width
        if all("labels" in row for row in rows):
            labels = [row["labels"] for row in rows]
            per_token = all(_is_per_token(row["labels"], row.length) for row in rows)
            shape, left = (width,) * per_token, self.padding_side == "left"
            batch["labels"] = stack("labels", labels, IGNORED, shape, left)
        elif any("labels" in row for row in rows):
            missing = next(row.index for row in rows if "labels" not in row)
            raise InputError(f"example {missing} has no label, though others have")
        return batch

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> Outputs:
        length, width = rows[0].length, rows[0].context
        start = width - length if self.padding_side == "left" else 0
        result = dict(outputs[0])
        for name, value in result.items():
            own = value[start : start + length] if has_token_axis(name, value, width) else value
            result[name] = own.clone() if isinstance(own, torch.Tensor) else own  # frees the batch
        return Outputs(result)

    def target(self, example: Mapping[str, Any]) -> torch.Tensor:
        label = require(self.encode(example), "labels")
        if label.dtype.kind not in "biuf":
            raise InputError(f"the label must be an id or a number, not {label.tolist()!r:.80}")
        return torch.tensor(label)

    def default_metrics(self) -> dict[str, Metric]:
        return {"scores": TensorScores()}

    def metric_inputs(self, results: Sequence[Outputs], targets: Sequence[Any]) -> tuple[Any, Any]:
        outputs = [_only(result) for result in results]
        join = torch.cat if outputs[0].ndim > 1 and targets[0].ndim == 1 else torch.stack
        try:
            return join(outputs), join(list(targets)).to(outputs[0].device)
        except RuntimeError as error:
            raise InputError(f"the outputs or labels of two examples differ: {error}") from error

    def judge(self, example: Any, result: Outputs, target: Any) -> Verdict | None:
        output = _only(result)
        if target.ndim or not is_classification(output, target):
            return None
        text = next((value for value in example.values() if isinstance(value, str)), "")
        return judge_logits(output[None], target[None], text)[0]

    def same_prediction(self, first: Outputs, second: Outputs) -> bool:
        return all(
            torch.equal(first[name].argmax(-1).cpu(), second[name].argmax(-1).cpu())
            if "logits" in name and first[name].shape[-1:] > (1,)
            else torch.allclose(first[name].cpu().float(), second[name].cpu().float(), 1e-3, 1e-3)
            for name in second
        )

    def as_examples(self, examples: Any) -> Any:
        if not isinstance(examples, Mapping) or "input_ids" not in examples:
            return super().as_examples(examples)
        sizes = {name: len(column) for name, column in examples.items()}
        if len(set(sizes.values())) > 1:
            raise InputError(f"the columns differ in length: {sizes}")
        rows = zip(*examples.values(), strict=True)
        return [dict(zip(examples, values, strict=True)) for values in rows]

    def as_example(self, example: Any) -> Any:
        # What a torch Dataset often gives: the tokenizer's output, and the label.
        if isinstance(example, tuple) and len(example) == 2 and isinstance(example[0], Mapping):
            return {**example[0], "labels": example[1]}
        if isinstance(example, tuple):
            raise InputError("a tuple does not say which tensor is which: give a dict")
        return super().as_example(example)


def _is_per_token(labels: Any, length: int) -> bool:
    return bool(labels.shape == (length,) and labels.dtype.kind == "i")


def _only(result: Outputs) -> Any:
    if len(result) != 1:
        raise InputError(f"the model gives {', '.join(result)}: choose one with output=...")
    return next(iter(result.values()))

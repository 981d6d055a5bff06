"""Data that is tokenized already."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client._errors import InputError
from fastnn_client._protocol.outputs import Outputs
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import IGNORED
from fastnn_client.metrics.tensors import TensorScores
from fastnn_client.processors.base import Described, Processor, Verdict, check_widths
from fastnn_client.processors.checkpoints import load_text_checkpoint, token_limit
from fastnn_client.processors.classification import judge_row
from fastnn_client.processors.examples import LABEL_KEYS, require
from fastnn_client.processors.labels import CheckpointLabels, ClassId, Labels
from fastnn_client.processors.rows import (
    Array,
    Batch,
    Row,
    as_array,
    has_token_axis,
    split_flat,
    stack,
)
from fastnn_client.processors.text.next_token import NextToken
from fastnn_client.processors.text.token_ids import (
    architecture_of,
    classifies_sequences,
    cut_before_separator,
    pad_as_model_needs,
    read_token_columns,
    served_config,
)

if TYPE_CHECKING:
    from typing_extensions import Self

_SMALL_BYTES = 2**14
_FEW_CLASSES = 32


class _Logits(Outputs):
    """One example's class scores as floats. A tensor for each takes a fifth of an evaluation."""

    __slots__ = ("_floats", "_name")

    def __init__(self, name: str, floats: list[float]) -> None:
        self._name, self._floats = name, floats

    @property
    def _tensors(self) -> dict[str, Any]:  # type: ignore[override]
        return {self._name: torch.tensor(self._floats, dtype=torch.float32)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._name, self._floats)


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
        labels: The names of the model's labels, by id, for data whose labels have names. Left
            out, those of the checkpoint or of the exported model.
        pad_widths: Pad to the least of these widths, so that Triton can join requests.
    """

    bare_key = "input_ids"
    single_row = True
    _matches_class_names = True
    _only_scores = False  # no code of the user's then sees its batches or its results

    def __init__(
        self,
        pad_token_id: int = 0,
        *,
        pad_values: Mapping[str, float] | None = None,
        padding_side: str = "right",
        max_length: int | None = None,
        labels: Sequence[str] | Mapping[int, str] | None = None,
        pad_widths: Sequence[int] = (),
    ) -> None:
        if padding_side not in ("left", "right"):
            raise InputError(f"padding_side is 'left' or 'right', not {padding_side!r}")
        if max_length is not None and max_length < 2:
            raise InputError(f"max_length {max_length} leaves no room for text")
        usual = {"input_ids": pad_token_id, "attention_mask": 0, "token_type_ids": 0}
        self.pad_values = {**usual, **(pad_values or {})}
        self.padding_side, self.max_length = padding_side, max_length
        self.pad_widths = check_widths(pad_widths)
        self._labels = Labels(CheckpointLabels() if labels is None else labels)
        self._next_token = NextToken()

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Pad as the checkpoint's tokenizer does, or its classifier needs, and cut to its limit."""
        tokenizer, config = load_text_checkpoint(checkpoint, trust_remote_code)
        settings = {
            "pad_token_id": tokenizer.pad_token_id or 0,
            "padding_side": tokenizer.padding_side,
            "max_length": token_limit(tokenizer),
        }
        made = cls(**{**settings, **options})
        if not made._labels:
            made._labels = Labels(CheckpointLabels(config.id2label or {}))
        made._fit_to(config.to_dict())
        return made

    def for_model(self, client: Described) -> Self:
        fitted = super().for_model(client)
        fitted.max_length = min(filter(None, [self.max_length, fitted.fixed_width]), default=None)
        fitted._labels = self._labels.for_model(client)
        fitted._fit_to(served_config(client))
        return fitted

    def _fit_to(self, config: Mapping[str, Any]) -> None:
        if architecture := architecture_of(config):
            self._next_token = NextToken(architecture)
        if classifies_sequences(config):
            pad_as_model_needs(self, config)

    def _for_scoring(self, examples: Any) -> Self:
        fitted = copy.copy(self)
        fitted._only_scores = type(self) is TokenizedProcessor
        if self._next_token.is_causal:
            fitted.padding_side = "right"  # GPT-2 counts positions from the first column
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> list[Row]:
        keys = [key for key in (*self.pad_values, *self._shapes) if key not in LABEL_KEYS]
        columns = read_token_columns(examples, keys)
        ids = columns.pop("input_ids")
        lengths = list(map(len, ids))
        masks = columns.get("attention_mask", [None])
        if any(mask is None for mask in masks):
            masks = split_flat(np.ones(sum(lengths), np.int64), lengths)
        else:
            del columns["attention_mask"]
        rows = [
            Row({"input_ids": own, "attention_mask": mask}, length=length)
            for own, mask, length in zip(ids, masks, lengths, strict=True)
        ]
        columns["labels"] = list(map(self._read_label, examples))
        for name, values in columns.items():
            for row, value in zip(rows, values, strict=True):
                if value is not None:
                    row[name] = value
        return list(map(self._cut, rows))

    def _cut(self, row: Row) -> Row:
        if self.max_length is None or row.length <= self.max_length:
            return row
        return Row(cut_before_separator(row, self.max_length), truncated=True)

    def _read_label(self, example: Mapping[str, Any]) -> Array | None:
        """The example's label as a new array, with the model's ids in place of any names."""
        if (label := example.get("labels")) is None and (label := example.get("label")) is None:
            return None
        if type(label) is int:
            return np.array(label)
        if self._label_names and isinstance(label, (ClassId, str)):
            return np.array(self._labels.find(label))
        if (
            self._label_names
            and type(label) is list
            and not {ClassId, str}.isdisjoint(map(type, label))
        ):
            label = [item if item == IGNORED else self._labels.find(item) for item in label]
        array = as_array("labels", label).copy()
        batched = array.ndim == 2 and array.shape == np.shape(example.get("input_ids", ()))
        return array[0] if batched else array

    def collate(self, rows: Sequence[Row]) -> Batch:
        batch = self._collate(rows, besides="labels")
        width = batch["input_ids"].shape[1]
        for row in rows:
            row.context = width
        if self._only_scores:
            return batch
        labels = [row["labels"] for row in rows if "labels" in row]
        if len(labels) == len(rows):
            per_token = all(_is_per_token(row["labels"], row.length) for row in rows)
            shape, left = (width,) * per_token, self.padding_side == "left"
            batch["labels"] = stack("labels", labels, IGNORED, shape, left)
        elif labels:
            missing = next(row.index for row in rows if "labels" not in row)
            raise InputError(f"example {missing} has no label, though others have")
        return batch

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Outputs]:
        if self._only_scores and len(outputs) == 1:
            ((name, output),) = outputs.items()
            if _holds_few_floats(output) and not has_token_axis(name, output[0], rows[0].context):
                return [_Logits(name, floats) for floats in output.tolist()]
        results: list[dict[str, Any]] = [{} for _ in rows]
        for name, output in outputs.items():
            for result, value in zip(results, self._split(name, output, rows), strict=True):
                result[name] = value
        return list(map(Outputs, results))

    def _split(self, name: str, output: Any, rows: Sequence[Row]) -> Sequence[Any]:
        """Each row's part of an output, without padding. Tensors are copies, to free the batch."""
        width, is_tensor = rows[0].context, isinstance(output, torch.Tensor)
        if not has_token_axis(name, output[0], width):
            if not is_tensor:
                return list(output)
            # A small batch costs less to keep than to copy.
            split: Any = torch.unbind if output.nbytes <= _SMALL_BYTES else torch.unbind_copy
            return list(split(output))
        left = self.padding_side == "left"
        parts = (
            own[width - row.length :] if left else own[: row.length]
            for own, row in zip(output, rows, strict=True)
        )
        return [own.clone() if is_tensor else own for own in parts]

    def target(self, example: Mapping[str, Any]) -> torch.Tensor:
        """The label. A causal model's, shifted by one token, are `[1, tokens - 1]`."""
        given = example.get("labels", example.get("label"))
        if type(given) is int and type(self) is TokenizedProcessor:
            return _class_id(given)
        label = self._read_label(example)
        row: Mapping[str, Any] = {}
        if label is None or label.ndim or type(self) is not TokenizedProcessor:
            # They are cut as the ids are, and a subclass may make its own.
            row = self.encode(example)  # type: ignore[assignment]
            label = as_array("labels", require(row, "labels"))
        if label.dtype.kind not in "biuf":
            raise InputError(f"the label must be an id or a number, not {label.tolist()!r:.80}")
        if label.ndim == 1:
            ids, real = np.asarray(row["input_ids"]), np.asarray(row["attention_mask"]) != 0
            if self._next_token.applies(ids, label):
                return torch.from_numpy(np.where(real[1:] & real[:-1], label[1:], IGNORED)[None])
        return torch.from_numpy(label)

    def default_metrics(self) -> dict[str, Metric]:
        return {"scores": TensorScores(self._label_names or None)}

    @property
    def _label_names(self) -> Sequence[str]:
        return () if self._labels.are_placeholders else self._labels.names

    def metric_inputs(self, results: Sequence[Outputs], targets: Sequence[Any]) -> tuple[Any, Any]:
        if all(type(result) is _Logits for result in results):
            with suppress(ValueError, RuntimeError):  # what differs in shape is named below
                floats = np.array([result._floats for result in results], np.float32)
                return torch.from_numpy(floats), torch.stack(list(targets))
        outputs = [_only(result) for result in results]
        shifted = list(map(_is_shifted, outputs, targets)) if outputs[0].ndim == 2 else []
        if any(shifted):
            outputs = [own[:-1] if s else own for own, s in zip(outputs, shifted, strict=True)]
            targets = [target.reshape(-1) for target in targets]
        join = torch.cat if outputs[0].ndim > 1 and targets[0].ndim == 1 else torch.stack
        try:
            scores, expected = join(outputs), join(list(targets)).to(outputs[0].device)
        except RuntimeError as error:
            raise InputError(f"the outputs or labels of two examples differ: {error}") from error
        if any(shifted):  # with the batch axis that a metric of perplexity wants
            scores, expected = scores[None], expected[None]
        if join is torch.cat:
            expected.tokens_by_example = list(map(len, targets))  # type: ignore[attr-defined]
        return scores, expected

    def judge(self, example: Any, result: Outputs, target: Any) -> Verdict | None:
        if target.ndim:
            return None
        if type(result) is _Logits:
            logits = result._floats
        elif type(output := _only(result)) is torch.Tensor and output.ndim == 1:
            logits = output.tolist()
        else:
            return None
        label = target.tolist()
        if len(logits) < 2 or not isinstance(logits[0], float) or isinstance(label, float):
            return None
        texts = [value for value in example.values() if type(value) is str]
        return judge_row(logits, int(label), texts[0] if texts else "", self._label_names)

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
        if type(example) is dict:
            return example
        # What a torch Dataset often gives: the tokenizer's output, and the label.
        if isinstance(example, tuple) and len(example) == 2 and isinstance(example[0], Mapping):
            return {**example[0], "labels": example[1]}
        if isinstance(example, tuple):
            raise InputError("a tuple does not say which tensor is which: give a dict")
        return super().as_example(example)


@lru_cache(maxsize=1024)
def _class_id(label: int) -> torch.Tensor:
    """Shared, as making and freeing a tensor for each example takes a tenth of a run."""
    return torch.tensor(label)


def _holds_few_floats(output: Any) -> bool:
    """Whether each row is the same after a trip through a short list."""
    is_plain = output.dtype is torch.float32 and output.is_cpu and output.ndim == 2
    return bool(is_plain and output.shape[1] <= _FEW_CLASSES)


def _is_per_token(labels: Any, length: int) -> bool:
    return bool(labels.shape == (length,) and labels.dtype.kind == "i")


def _is_shifted(output: torch.Tensor, target: torch.Tensor) -> bool:
    return target.shape == (1, len(output) - 1) and not target.is_floating_point()


def _only(result: Outputs) -> Any:
    try:
        (output,) = result.values()
    except ValueError:
        message = f"the model gives {', '.join(result)}: choose one with output=..."
        raise InputError(message) from None
    return output

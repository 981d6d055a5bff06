"""Data that is tokenized already."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client import InputError, Outputs
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import IGNORED
from fastnn_client.metrics.tensors import TensorScores
from fastnn_client.processors.base import Processor
from fastnn_client.processors.checkpoints import load_text_checkpoint, token_limit
from fastnn_client.processors.classification import judge_row
from fastnn_client.processors.examples import LABEL_KEYS, require
from fastnn_client.processors.labels import CheckpointLabels, ClassId, Labels
from fastnn_client.processors.outputs import has_token_axis, largest_difference, same_outputs
from fastnn_client.processors.rows import Array, Columns, Row, Rows, as_array, edges_of
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.text.base import check_widths
from fastnn_client.processors.text.next_token import NextToken
from fastnn_client.processors.text.token_ids import (
    BESIDE_IDS,
    architecture_of,
    classifies_sequences,
    keep_tokens,
    pad_as_model_needs,
    read_tokens,
    tokens_that_fit,
)

if TYPE_CHECKING:
    from typing_extensions import Self

_SMALL_BYTES = 2**14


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
    side_effect_free = True
    shown_options = ("padding_side", "labels")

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
        usual = {
            "input_ids": pad_token_id,
            "attention_mask": 0,
            "token_type_ids": 0,
        }
        self.pad_values = {**usual, **(pad_values or {})}
        self.padding_side, self.max_length = padding_side, max_length
        self.pad_widths = check_widths(pad_widths)
        self.labels = Labels(CheckpointLabels() if labels is None else labels)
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
        if not made.labels:
            made.labels = Labels(CheckpointLabels(config.id2label or {}))
        made._fit_to(config.to_dict())
        return made

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        fitted.max_length = min(filter(None, [self.max_length, fitted.fixed_width]), default=None)
        fitted.labels = self.labels.for_model(fitted.served_model)
        fitted._fit_to(fitted.served_model.config)
        if fitted._next_token.is_causal and "padding_side" not in self.options_given:
            fitted.padding_side = "right"  # GPT-2 counts positions from the first column
        return fitted

    def _fit_to(self, config: Mapping[str, Any]) -> None:
        if architecture := architecture_of(config):
            self._next_token = NextToken(architecture)
        if classifies_sequences(config):
            pad_as_model_needs(self, config, self.max_length)

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        given, lengths = read_tokens(examples, BESIDE_IDS)
        given.setdefault("attention_mask", np.ones(lengths.sum(), np.int64))
        values = {"labels": list(map(self._read_label, examples))}
        declared = self.served_model.inputs if self.served_model else ()
        for key in dict.fromkeys([*self.pad_values, *declared]):
            if key not in given and key not in LABEL_KEYS:
                values[key] = [_own_array(key, example) for example in examples]
        values = {k: own for k, own in values.items() if any(v is not None for v in own)}
        real = given["attention_mask"] != 0
        kept, truncated = tokens_that_fit(lengths, real, self.max_length or sys.maxsize)
        if not kept.all():
            flags = np.split(kept, edges_of(lengths)[1:-1])
            values = {key: list(map(_cut, own, flags)) for key, own in values.items()}
        columns = Columns(*keep_tokens(given, lengths, kept), values=values, truncated=truncated)
        if any(value is None for own in values.values() for value in own):
            for row in columns.objects():  # `collate` names an example that lacks a key
                for key in [key for key, value in row.items() if value is None]:
                    del row[key]
        return columns

    def _read_label(self, example: Mapping[str, Any]) -> Any:
        """Its label as an id or a new array, with the model's ids in place of any names."""
        if (label := example.get("labels")) is None and (label := example.get("label")) is None:
            return None
        if type(label) is int:
            return label
        if self._label_names and isinstance(label, (ClassId, str)):
            return self.labels.find(label)
        if (
            self._label_names
            and type(label) is list
            and not {ClassId, str}.isdisjoint(map(type, label))
        ):
            label = [item if item == IGNORED else self.labels.find(item) for item in label]
        return _own_array("labels", {**example, "labels": label})

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Outputs]:
        lengths = Rows.of(rows).lengths.tolist()
        columns = [self._split(name, output, lengths) for name, output in outputs.items()]
        names = list(outputs)
        return [Outputs(dict(zip(names, own, strict=False))) for own in zip(*columns, strict=True)]

    def _split(self, name: str, output: Any, lengths: list[int]) -> Sequence[Any]:
        """Each row's part of an output, without padding. Tensors are copies, to free the batch."""
        width, is_tensor = self.padded_width(max(lengths)), isinstance(output, torch.Tensor)
        if not has_token_axis(name, output[0], width):
            if not is_tensor:
                return list(output)
            # A small batch costs less to keep than to copy.
            split: Any = torch.unbind if output.nbytes <= _SMALL_BYTES else torch.unbind_copy
            return list(split(output))
        left = self.padding_side == "left"
        parts = (
            own[width - length :] if left else own[:length]
            for own, length in zip(output, lengths, strict=True)
        )
        return [own.clone() if is_tensor else own for own in parts]

    def target(self, example: Mapping[str, Any]) -> torch.Tensor:
        """The label. A causal model's labels are shifted, to `[1, tokens - 1]`."""
        label = self._read_label(example)
        if type(label) is int:
            return torch.from_numpy(np.array(label))  # in half the time of torch.tensor
        row: Any = self.encode(example)  # they are cut as the ids are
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
        return () if self.labels.are_placeholders else self.labels.names

    def metric_inputs(self, results: Sequence[Outputs], targets: Sequence[Any]) -> tuple[Any, Any]:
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
        return scores, expected

    def judge(self, example: Any, result: Outputs, target: Any) -> Verdict | None:
        label: Any = None if target.ndim else target.item()
        output = _only(result)
        logits = output.tolist() if isinstance(label, int) and output.ndim == 1 else []
        if len(logits) < 2 or not isinstance(logits[0], float):
            return None
        texts = [value for value in example.values() if type(value) is str]
        return judge_row(logits, int(label), texts[0] if texts else "", self._label_names)

    def same_prediction(self, first: Outputs, second: Outputs) -> bool:
        return same_outputs(first, second)

    def distance(self, first: Outputs, second: Outputs) -> float | None:
        return largest_difference(first, second)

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


def _own_array(key: str, example: Mapping[str, Any]) -> Array | None:
    """A new array, as rows wait and a source may reuse its buffer."""
    if (value := example.get(key)) is None:
        return None
    array = as_array(key, value).copy()
    batched = array.ndim == 2 and array.shape == np.shape(example.get("input_ids", ()))
    return array[0] if batched else array


def _cut(value: Any, kept: Array) -> Any:
    return value[kept] if np.shape(value)[:1] == kept.shape else value


def _is_shifted(output: torch.Tensor, target: torch.Tensor) -> bool:
    return target.shape == (1, len(output) - 1) and not target.is_floating_point()


def _only(result: Outputs) -> Any:
    try:
        (output,) = result.values()
    except ValueError:
        message = f"the model gives {', '.join(result)}: choose one with output=..."
        raise InputError(message) from None
    return output

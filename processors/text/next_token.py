"""Lining up a causal language model's scores with its labels."""

import logging
from typing import Any

import numpy as np
import torch

from fastnn_client.metrics.classification import IGNORED
from fastnn_client.processors.rows import Array

_log = logging.getLogger(__name__)

_CAUSAL_HEADS = ("ForCausalLM", "GPT2LMHeadModel", "GPTLMHeadModel")
_OTHER_HEADS = ("ForMaskedLM", "ForPreTraining", "Classification", "XLNetLMHeadModel")
# A masked model's collator leaves one in ten of its labelled tokens as they were.
_BEYOND_CHANCE = 5


class NextToken:
    """Knows when labels follow transformers' convention for causal models.

    There the labels are the input's own ids, and the scores at one position are for the next.
    Labels that the caller has shifted already differ from the input, and so are left alone.

    Args:
        architecture: The model's transformers class, where that is known.
    """

    def __init__(self, architecture: str | None = None) -> None:
        self.architecture = architecture or ""
        self._warned = False

    @property
    def is_causal(self) -> bool:
        """Whether the model is known to be."""
        return self.architecture.endswith(_CAUSAL_HEADS)

    def applies(self, input_ids: Array, labels: Array) -> bool:
        """Whether these labels, of a row or of a batch, must be shifted."""
        if labels.shape != input_ids.shape or labels.dtype.kind != "i":
            return False
        if self.architecture.endswith(_OTHER_HEADS):
            return False
        counted = labels != IGNORED
        if not np.array_equal(labels[counted], input_ids[counted]):
            return False
        if self.is_causal:
            return True
        if counted.sum() < min(_BEYOND_CHANCE, max(labels.size, 2)):
            return False
        if not self._warned:
            self._warned = True
            _log.warning(
                "The labels equal the input_ids, so the model is scored as a causal language "
                "model: each position against the next token."
            )
        return True

    def align(self, input_ids: Any, output: Any, labels: Any) -> tuple[Any, Any]:
        """A batch's scores and labels, shifted against each other where that applies."""
        tensors = isinstance(output, torch.Tensor) and isinstance(labels, torch.Tensor)
        if input_ids is None or not tensors or output.ndim != 3 or labels.is_floating_point():
            return output, labels
        ids = torch.as_tensor(input_ids).numpy(force=True)
        if output.shape[:2] == labels.shape and self.applies(ids, labels.numpy(force=True)):
            return output[:, :-1].contiguous(), labels[:, 1:].contiguous()
        return output, labels

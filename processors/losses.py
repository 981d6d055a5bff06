"""The loss that a transformers model gives for its labels, computed from its served outputs."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import cross_entropy, ctc_loss

from fastnn_client import InputError

CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel")


def transformers_loss(
    outputs: Mapping[str, Any], inputs: Mapping[str, Any], config: Any
) -> torch.Tensor | None:
    """`None` for a model without logits. Where the loss is in doubt, it raises."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    losses: Mapping[str, Any] = LOSS_MAPPING
    loss: torch.Tensor
    if "start_logits" in outputs and "start_positions" in inputs:
        positions = inputs["start_positions"], inputs["end_positions"]
        both = outputs["start_logits"], outputs["end_logits"]
        spans: torch.Tensor = losses["ForQuestionAnswering"](*both, *positions)
        return spans
    if "logits" not in outputs or "labels" not in inputs:
        return None
    logits, labels = outputs["logits"].float(), inputs["labels"]
    name = (getattr(config, "architectures", None) or [""])[0]
    if logits.ndim == 2:
        kind = SimpleNamespace(
            num_labels=logits.shape[1], problem_type=getattr(config, "problem_type", None)
        )
        loss = losses["ForSequenceClassification"](torch.as_tensor(labels), logits, kind)
    elif name.endswith(CAUSAL_CLASSES):
        loss = losses["ForCausalLM"](logits, labels, logits.shape[-1])
    elif name.endswith(("ForTokenClassification", "ForMaskedLM")) or "decoder_input_ids" in inputs:
        loss = cross_entropy(logits.flatten(0, 1), labels.flatten())
    elif name.endswith("ForCTC"):
        loss = _ctc_loss(logits, labels, inputs.get("attention_mask"), config)
    elif name.endswith("ForObjectDetection") and not getattr(config, "auxiliary_loss", False):
        function = losses.get(name, losses["ForObjectDetection"])
        loss = function(logits, labels, logits.device, outputs["pred_boxes"], config)[0]
    elif name:
        raise InputError(f"that of a {name} cannot be computed from its outputs")
    else:
        raise InputError("its class is not known: set the module's `config` to the checkpoint's")
    return loss


def _ctc_loss(logits: torch.Tensor, labels: torch.Tensor, mask: Any, config: Any) -> torch.Tensor:
    frames = torch.full((len(logits),), logits.shape[1])
    if mask is not None:
        frames = mask.sum(-1)
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            frames = (frames - kernel) // stride + 1
        for _ in range(config.num_adapter_layers if getattr(config, "add_adapter", False) else 0):
            frames = (frames - 1) // config.adapter_stride + 1
    is_label = labels >= 0
    return ctc_loss(
        logits.log_softmax(-1).transpose(0, 1),
        labels[is_label],
        frames,
        is_label.sum(-1),
        blank=config.pad_token_id,
        reduction=config.ctc_loss_reduction,
        zero_infinity=config.ctc_zero_infinity,
    )

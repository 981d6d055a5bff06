"""Pooling a text's token states into one vector: here, or inside an exported model."""

import inspect
import os
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from fastnn_client import InputError
from fastnn_client.processors.checkpoints import read_settings
from fastnn_client.processors.rows import Array

POOLINGS = ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")

_OLD_NAMES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "weightedmean_tokens": "weightedmean",
}


def pooled_name(pooling: str) -> str:
    """An export's output that holds this pooling."""
    return f"pooled_{pooling}"


def pool(states: Array, pooling: str, skipped: int = 0) -> Any:
    """One row's vector, from its states without padding, and without the first `skipped`."""
    skipped = min(skipped, len(states) - 1)
    kept = states[skipped:]
    if pooling in ("cls", "lasttoken"):
        return kept[0 if pooling == "cls" else -1]
    if pooling == "max":
        return kept.max(0)
    if pooling == "weightedmean":
        return np.average(kept, 0, np.arange(skipped, len(states)) + 1)
    return kept.sum(0) / (len(kept) if pooling == "mean" else len(kept) ** 0.5)


class WithPooling(torch.nn.Module):
    """A model that also gives the pooled vector, so that a client need not fetch every state."""

    def __init__(self, model: Any, pooling: str) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self.config = model.config
        self._takes_type_ids = "token_type_ids" in inspect.signature(model.forward).parameters

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        more = {"token_type_ids": token_type_ids} if self._takes_type_ids else {}
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **more)[0]
        pooled = self._pool(states, attention_mask.unsqueeze(-1))
        return {"last_hidden_state": states, pooled_name(self.pooling): pooled}

    def _pool(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self.pooling == "max":
            return states.masked_fill(mask == 0, torch.finfo(states.dtype).min).amax(1)
        weights = mask
        if self.pooling in ("cls", "lasttoken", "weightedmean"):
            weights = mask.cumsum(1) * mask  # each token's position from 1, on either side
            if self.pooling != "weightedmean":
                wanted = 1 if self.pooling == "cls" else mask.sum(1, keepdim=True)
                weights = weights == wanted
        weights = weights.float()
        total = weights.sum(1).clamp(min=1)
        summed = (states.masked_fill(mask == 0, 0) * weights).sum(1)
        divisor = total.sqrt() if self.pooling == "mean_sqrt_len_tokens" else total
        return (summed / divisor).to(states.dtype)


def read_pooling(checkpoint: str | os.PathLike[str], *, mode_given: bool = False) -> dict[str, Any]:
    """`pooling` and `include_prompt`, as a sentence-transformers checkpoint saves them."""
    found = {}
    for module in read_settings(checkpoint, "modules.json") or ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            saved = read_settings(checkpoint, str(PurePosixPath(module["path"], "config.json")))
            found["include_prompt"] = (saved or {}).get("include_prompt", True)
            if not mode_given:
                found["pooling"] = _saved_mode(saved or {})
        elif kind not in ("Transformer", "Normalize") and not mode_given:
            raise InputError(
                f"{os.fspath(checkpoint)!r} has a {kind} module, which this processor does not "
                "run; pass pooling=... to go without it, or if the served model includes it"
            )
    return found


def _saved_mode(settings: Mapping[str, Any]) -> str:
    prefix = "pooling_mode_"
    flags = [key[len(prefix) :] for key, on in settings.items() if key.startswith(prefix) and on]
    modes = settings.get("pooling_mode") or [_OLD_NAMES.get(flag, flag) for flag in flags]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1:
        raise InputError(f"the checkpoint names {len(modes)} poolings: choose one with pooling=...")
    return str(modes[0])

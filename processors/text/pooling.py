"""Pooling a text's token states into one vector: here, or inside an exported model."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnn_client import InputError
from fastnn_client.processors.rows import Array
from fastnn_client.processors.text.sentence_settings import Layer, SentenceSettings

READY = "sentence_embedding"  # the finished vector of a model that pools by itself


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


class SentenceEncoder(torch.nn.Module):
    """A model with its checkpoint's pooling and layers, so that every caller gets one vector."""

    def __init__(self, model: Any, checkpoint: str | None) -> None:
        super().__init__()
        saved = SentenceSettings.of(checkpoint) if checkpoint else SentenceSettings()
        saved.require_known("Export it as a module of your own, with example=")
        self.model, self.poolings = model, saved.poolings or ("mean",)
        self.config, self.size = model.config, saved.model.get("truncate_dim")
        layers = (_load_layer(layer, Path(checkpoint or "")) for layer in saved.layers)
        self.layers = torch.nn.Sequential(*layers).to(model.dtype)
        self._takes_type_ids = "token_type_ids" in inspect.signature(model.forward).parameters

    @property
    def usual_outputs(self) -> tuple[str, str]:
        """One vector only, so that no caller takes an unfinished one."""
        is_plain = len(self.poolings) == 1 and not (self.layers or self.size)
        return "last_hidden_state", pooled_name(self.poolings[0]) if is_plain else READY

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        more = {"token_type_ids": token_type_ids} if self._takes_type_ids else {}
        given = self.model(input_ids=input_ids, attention_mask=attention_mask, **more)
        states, mask = given[0], attention_mask.unsqueeze(-1)
        pooled = {pooled_name(mode): _pool_batch(states, mask, mode) for mode in self.poolings}
        return {
            "last_hidden_state": states,
            **pooled,
            READY: self.layers(torch.cat(list(pooled.values()), 1))[:, : self.size],
            "hidden_states": getattr(given, "hidden_states", None),
        }


def _pool_batch(states: torch.Tensor, mask: torch.Tensor, pooling: str) -> torch.Tensor:
    if pooling == "max":
        return states.masked_fill(mask == 0, torch.finfo(states.dtype).min).amax(1)
    weights = mask
    if pooling in ("cls", "lasttoken", "weightedmean"):
        weights = mask.cumsum(1) * mask  # each token's position from 1, on either side
        if pooling != "weightedmean":
            wanted = 1 if pooling == "cls" else mask.sum(1, keepdim=True)
            weights = weights == wanted
    weights = weights.float()
    total = weights.sum(1).clamp(min=1)
    summed = (states.masked_fill(mask == 0, 0) * weights).sum(1)
    divisor = total.sqrt() if pooling == "mean_sqrt_len_tokens" else total
    return (summed / divisor).to(states.dtype)


class _Normalize(torch.nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=1)


class _Dense(torch.nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        path = settings.get("activation_function", "torch.nn.Tanh")
        if not path.startswith("torch.nn."):
            raise InputError(f"a Dense module has the activation {path}, which is not torch's own")
        self.activation_function = getattr(torch.nn, path.rpartition(".")[2])()
        self.linear = torch.nn.Linear(*sizes, bias=settings.get("bias", True))
        self.residual: torch.nn.Module | None = None
        if settings.get("use_residual"):
            is_square = sizes[0] == sizes[1]
            self.residual = torch.nn.Identity() if is_square else torch.nn.Linear(*sizes, False)

    def forward(self, vectors: torch.Tensor) -> Any:
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


def _load_layer(layer: Layer, checkpoint: Path) -> torch.nn.Module:
    from safetensors.torch import load_file

    if layer.kind == "Normalize":
        return _Normalize()
    try:
        module: torch.nn.Module = (
            _Dense(layer.settings)
            if layer.kind == "Dense"
            else torch.nn.Sequential(
                OrderedDict(norm=torch.nn.LayerNorm(layer.settings["dimension"]))
            )
        )
        if (file := checkpoint / layer.path / "model.safetensors").is_file():
            module.load_state_dict(load_file(file))
        else:
            module.load_state_dict(torch.load(file.with_name("pytorch_model.bin"), "cpu"))
    except (OSError, KeyError, AttributeError, RuntimeError) as error:
        raise InputError(f"the {layer.kind} in {layer.path} cannot be loaded: {error!r}") from error
    return module

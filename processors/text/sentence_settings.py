"""What sentence-transformers saved with a checkpoint. What is not understood here is refused."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastnn_client import InputError
from fastnn_client.processors.checkpoints import position_limit, read_settings

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

# Older releases saved a flag for each pooling.
_ENDINGS = {"cls": "_token", "max": "_tokens", "mean": "_tokens", "weightedmean": "_tokens"}
_FLAGS = {mode: f"pooling_mode_{mode}{_ENDINGS.get(mode, '')}" for mode in POOLINGS}
_VECTOR = "sentence_embedding"
_ON_VECTOR = {"module_input_name": (_VECTOR,), "module_output_name": (_VECTOR,)}
_TEXT = [
    {"text": {"method": "forward", "method_output_name": name}}
    for name in ("last_hidden_state", "logits")
]
# For each file or module, the settings that are followed or change nothing: with any value, or
# with the values listed.
_UNDERSTOOD: dict[str, dict[str, Any]] = {
    "sentence_bert_config.json": {
        **dict.fromkeys(["max_seq_length", "do_lower_case", "unpad_inputs"]),
        "transformer_task": ("feature-extraction", "sequence-classification"),
        "module_output_name": ("token_embeddings", "scores"),
        "modality_config": _TEXT,
    },
    "config_sentence_transformers.json": {
        **dict.fromkeys(["__version__", "prompts", "default_prompt_name", "truncate_dim"]),
        **dict.fromkeys(["similarity_fn_name", "activation_fn", "keep_in_fp32_modules"]),
        "model_type": ("SentenceTransformer", "CrossEncoder"),
    },
    "Pooling": {
        **dict.fromkeys(["embedding_dimension", "word_embedding_dimension", "include_prompt"]),
        **dict.fromkeys(["pooling_mode", *_FLAGS.values()]),
    },
    "Dense": _ON_VECTOR
    | dict.fromkeys(["in_features", "out_features", "bias", "activation_function", "use_residual"]),
    "LayerNorm": {"dimension": None},
    "Dropout": {"dropout": None},
    "Normalize": _ON_VECTOR,
}


@dataclass(frozen=True)
class Layer:
    """A module after the pooling: its kind, its folder and its settings."""

    kind: str
    path: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are those of a checkpoint that sentence-transformers did not save.

    Attributes:
        text: Its `sentence_bert_config.json`.
        model: Its `config_sentence_transformers.json`.
        poolings: Its poolings, whose vectors are joined. Empty where it has none.
        include_prompt: Whether a prompt's tokens are pooled too.
        layers: What follows the pooling.
        unknown: The modules and settings that are not understood.
    """

    text: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    poolings: tuple[str, ...] = ()
    include_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    unknown: tuple[str, ...] = ()

    @classmethod
    def of(cls, checkpoint: str | os.PathLike[str]) -> "SentenceSettings":
        return cls.read(partial(read_settings, checkpoint))

    @classmethod
    def read(cls, file: Callable[[str], Any]) -> "SentenceSettings":
        """`file` gives a checkpoint's JSON file by its name, or `None`."""
        files = {name: file(name) or {} for name in _UNDERSTOOD if name.endswith(".json")}
        unknown = [found for name in files for found in _unknown_settings(name, files[name])]
        pooling: Mapping[str, Any] | None = None
        layers = []
        for place, module in enumerate(file("modules.json") or ()):
            package, _, kind = module["type"].rpartition(".")
            is_stock = package.partition(".")[0] in ("sentence_transformers", "")
            if is_stock and (place, kind) == (0, "Transformer"):
                continue
            if not (is_stock and kind in _UNDERSTOOD and (kind == "Pooling") == (pooling is None)):
                unknown.append(f"the module {kind if is_stock else module['type']}")
                continue
            settings = file(f"{module['path']}/config.json") or {}
            unknown += _unknown_settings(kind, settings)
            if kind == "Pooling":
                pooling = settings
            elif kind != "Dropout":
                layers.append(Layer(kind, module["path"], settings))
        modes = () if pooling is None else _modes(pooling)
        unknown += [f"the pooling {mode}" for mode in modes if mode not in POOLINGS]
        text, model = files.values()
        include_prompt = (pooling or {}).get("include_prompt", True)
        return cls(text, model, modes, include_prompt, tuple(layers), tuple(unknown))

    @property
    def normalizes(self) -> bool:
        return bool(self.layers) and self.layers[-1].kind == "Normalize"

    @property
    def beyond_pooling(self) -> str:
        """What it does that takes more than one pooling and scaling, if anything."""
        kinds = [layer.kind for layer in self.layers[: -1 if self.normalizes else None]]
        return " and ".join(["several poolings"] * (len(self.poolings) > 1) + kinds)

    def max_length(self, config: Any) -> int | None:
        length: int | None = self.text.get("max_seq_length")
        return length and min(length, position_limit(config) or length)

    def require_known(self, way_out: str) -> None:
        if self.unknown:
            raise InputError(
                f"the checkpoint has {' and '.join(self.unknown)} of sentence-transformers, "
                f"which is not supported. {way_out}"
            )


def _unknown_settings(where: str, settings: Mapping[str, Any]) -> list[str]:
    known = _UNDERSTOOD[where]
    return [
        f"the setting {name}={value!r:.60}"
        for name, value in settings.items()
        if value and (name not in known or value not in (known[name] or [value]))
    ]


def _modes(pooling: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged
    return (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])

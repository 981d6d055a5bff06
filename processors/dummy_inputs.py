"""The batches with which a transformers model is traced for export."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from fastnn_client import InputError
from fastnn_client.processors.checkpoints import load_text_checkpoint
from fastnn_client.processors.losses import CAUSAL_CLASSES

_TOKENS = 11

# A batch and its free axes, or None where only trying the model can tell.
DummyInputs = tuple[dict[str, torch.Tensor], dict[str, Sequence[int]] | None]


def dummy_main_input(model: Any, checkpoint: str | None) -> DummyInputs:
    """For a model of no task, by the input that transformers calls its main one."""
    name, config = model.main_input_name, model.config
    generator = torch.Generator().manual_seed(0)
    if name == "input_ids":
        batch, axes = dummy_tokens(model, checkpoint)
    elif name == "pixel_values":
        batch, axes = dummy_pixels(model, checkpoint)
    elif name == "input_values" and hasattr(config, "conv_kernel"):
        batch, axes = {name: torch.randn(2, 4000, generator=generator)}, {name: (1,)}
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        batch, axes = {name: torch.randn(2, config.num_mel_bins, frames, generator=generator)}, {}
    else:
        raise InputError(f"the {name} of a {type(model).__name__} cannot be made up: pass example=")
    if getattr(config, "is_encoder_decoder", False) and takes(model, "decoder_input_ids"):
        size = config.get_text_config(decoder=True).vocab_size
        batch["decoder_input_ids"] = torch.randint(size, (2, 5), generator=generator)
        axes = None if axes is None else {**axes, "decoder_input_ids": (1,)}
    return batch, axes


def dummy_pixels(model: Any, checkpoint: str | None) -> DummyInputs:
    size = _processed_size(checkpoint)
    height, width = size or _any_size(model.config)
    channels = getattr(model.config, "num_channels", 3)
    generator = torch.Generator().manual_seed(0)
    batch = {"pixel_values": torch.randn(2, channels, height, width, generator=generator)}
    if takes(model, "pixel_mask"):
        batch["pixel_mask"] = torch.ones(2, height, width, dtype=torch.int64)
    if size:
        return batch, {}
    if "pixel_mask" in batch:
        return batch, {"pixel_values": (2, 3), "pixel_mask": (1, 2)}
    return batch, None


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def dummy_tokens(model: Any, checkpoint: str | None) -> DummyInputs:
    if not takes(model, "input_ids") and model.main_input_name != "input_ids":
        raise InputError(
            f"a {type(model).__name__} takes {model.main_input_name}, so it is not supported for "
            "a task on text. Load it in Python, and give the model to export_model"
        )
    generator = torch.Generator().manual_seed(0)
    config = model.config.get_text_config()
    ids = torch.randint(
        min(5, config.vocab_size - 1), config.vocab_size, (2, _TOKENS), generator=generator
    )
    if getattr(config, "is_encoder_decoder", False):  # these classify from the last end token
        ids[:, -1] = config.eos_token_id
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if takes(model, "token_type_ids") and _reads_segments(model, checkpoint):
        batch["token_type_ids"] = (torch.arange(_TOKENS) > 3).long().repeat(2, 1)
    return batch, dict.fromkeys(batch, (1,))


def _reads_segments(model: Any, checkpoint: str | None) -> bool:
    # RoBERTa takes the argument, but has one segment only, and its tokenizer gives none.
    if (segments := getattr(model.config.get_text_config(), "type_vocab_size", None)) is not None:
        return bool(segments > 1)
    # XLNet and GPT-2 read whatever their tokenizer gives, except when they score a text.
    if checkpoint is None or type(model).__name__.endswith(CAUSAL_CLASSES):
        return False
    with suppress(InputError):
        return "token_type_ids" in load_text_checkpoint(checkpoint, False)[0].model_input_names
    return False


def _processed_size(checkpoint: str | None) -> tuple[int, int] | None:
    """The size that the checkpoint's image processor gives to every picture, if it has one."""
    from PIL import Image
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if checkpoint is None:
        return None
    try:
        processor = AutoImageProcessor.from_pretrained(
            checkpoint, backend="pil", trust_remote_code=False
        )
    except (OSError, ValueError, ImportError):
        return None
    pictures = (Image.new("RGB", size) for size in ((120, 60), (70, 110)))
    wide, tall = (processor(p, return_tensors="pt")["pixel_values"].shape[-2:] for p in pictures)
    return (wide[0], wide[1]) if wide == tall else None


def _any_size(config: Any) -> tuple[int, int]:
    size = getattr(config, "image_size", None)
    return (size, size) if isinstance(size, int) else (160, 192)

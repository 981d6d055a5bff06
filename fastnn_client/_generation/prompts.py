"""Prompts and images as a model's inputs take them."""

import base64
import io
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastnn_client._generation.options import Prompt
from fastnn_client._values import limits
from fastnn_client._values.config_keys import CHECKPOINT_PARAMETER
from fastnn_client._values.errors import InputError
from fastnn_client._values.spec import ModelSpec


def prompt_text(prompt: Prompt, tokenizer: Any, spec: ModelSpec) -> str:
    if isinstance(prompt, str):
        return prompt
    if (
        not isinstance(prompt, Sequence)
        or not prompt
        or not all(isinstance(m, Mapping) for m in prompt)
    ):
        raise InputError(
            "a prompt is a string or a list of chat messages; for several prompts use generate_many"
        )
    if tokenizer is None:
        tokenizer = spec.parameters.get(CHECKPOINT_PARAMETER)
    if tokenizer is None:
        raise InputError(
            f"chat messages need a chat template, and the config of model {spec.name!r} names no "
            "checkpoint: pass tokenizer="
        )
    try:
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = _load_tokenizer(os.fspath(tokenizer))
        return str(
            tokenizer.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True)
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"cannot apply the chat template: {error}") from error


def image_value(image: Any, chosen: str | None, usual: str) -> str | bytes:
    """`usual` is how the model's convention takes an image that is not a URL."""
    is_url = isinstance(image, str) and bool(re.match(r"https?://", image, re.IGNORECASE))
    form = chosen or ("url" if is_url else usual)
    if form not in ("url", "bytes", "base64"):
        raise InputError(f"image_format must be 'url', 'bytes' or 'base64', not {chosen!r}")
    if form == "url":
        if not isinstance(image, str):
            raise InputError(f"image_format='url' needs a str, not {type(image).__name__}")
        return image
    if is_url:
        raise InputError(f"the client fetches no URLs: for image_format={form!r}, pass the image")
    data = _image_bytes(image)
    return base64.b64encode(data).decode() if form == "base64" else data


def _image_bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        data = bytes(image)
    elif isinstance(image, str | os.PathLike):
        try:
            with Path(image).open("rb") as file:
                data = file.read(limits.IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the image: {str(error)[:300]}") from None
    else:
        from PIL import Image, ImageOps

        if not isinstance(image, Image.Image):
            raise InputError(
                f"an image is a URL, a path, bytes or a PIL image, not {type(image).__name__}"
            )
        upright, encoded = ImageOps.exif_transpose(image), io.BytesIO()
        fits_png = upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (upright if fits_png else upright.convert("RGB")).save(encoded, "PNG")
        data = encoded.getvalue()
    if len(data) > limits.IMAGE_BYTES:
        raise InputError(f"the image is over the limit of {limits.IMAGE_BYTES} bytes")
    return data


@lru_cache(maxsize=4)
def _load_tokenizer(checkpoint: str) -> Any:
    from transformers import AutoProcessor

    # A text model's processor is its tokenizer; a vision model keeps its template here.
    return AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)

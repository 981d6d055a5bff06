"""Prompts and images as a model's inputs take them."""

import base64
import hashlib
import io
import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._generation.options import GenerateOptions, Prompt
from fastnn_client._protocol import limits
from fastnn_client._protocol.served_model import CHECKPOINT_PARAMETER
from fastnn_client._protocol.spec import ModelSpec

# Beside a checkpoint that is a folder: the `template_digest` of that folder.
TEMPLATE_PARAMETER = "fastnn_template_digest"

_TEMPLATE_FILES = ("*config.json", "chat_template.*", "additional_chat_templates/*")
_loading = threading.Lock()  # many prompts begin at once, and one load serves them all
_IMAGE_FORMATS = ("url", "bytes", "base64", "data-url")
# TensorRT-LLM knows this prefix alone, and tells the real format from the bytes.
_DATA_URL = "data:image/jpeg;base64,"


def prompt_text(prompt: Prompt, options: GenerateOptions, spec: ModelSpec) -> str:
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
    templater = _templater(options, spec)
    tokenizer = getattr(templater, "tokenizer", templater)
    try:
        messages: list[Any] = list(prompt)
        if options.get("image") is not None and hasattr(templater, "image_processor"):
            messages = _with_image_part(messages)
        text = str(
            templater.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"cannot apply the chat template: {error}") from error
    start = getattr(tokenizer, "bos_token", None)
    if not start or options.get("adds_start_token") is False:
        return text
    # The server's tokenizer is the same, so it adds a start token where this one does.
    return text.removeprefix(start) if tokenizer.encode("a")[0] == tokenizer.bos_token_id else text


def echoes_of(
    text: str, prompt: Prompt, options: GenerateOptions, spec: ModelSpec
) -> tuple[str, ...]:
    """The forms in which a server may repeat the prompt: as sent, or without special tokens."""
    if isinstance(prompt, str):
        return (text,)
    templater = _templater(options, spec)
    tokenizer = getattr(templater, "tokenizer", templater)
    return text, tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)


def is_url(image: Any) -> bool:
    return isinstance(image, str) and bool(re.match(r"https?://", image, re.IGNORECASE))


def image_value(
    image: Any, chosen: str | None, usual: str, fetches_urls: bool = True
) -> str | bytes:
    """`usual` is how the model's convention takes an image that is not a URL."""
    form = chosen or ("url" if is_url(image) and fetches_urls else usual)
    if form not in _IMAGE_FORMATS:
        raise InputError(f"image_format must be one of {', '.join(_IMAGE_FORMATS)}, not {chosen!r}")
    if form == "url":
        if not isinstance(image, str):
            raise InputError(f"image_format='url' needs a str, not {type(image).__name__}")
        return image
    if is_url(image):
        raise InputError(
            f"the image is to be sent as {form}, and the client fetches no URLs: "
            "download it, and pass its path or bytes"
        )
    data = _image_bytes(image)
    if form == "bytes":
        return data
    return _DATA_URL * (form == "data-url") + base64.b64encode(data).decode()


def template_digest(folder: str | os.PathLike[str]) -> str:
    """A digest of all the files from which a checkpoint's chat template can take its text."""
    files = sorted(file for pattern in _TEMPLATE_FILES for file in Path(folder).glob(pattern))
    return hashlib.sha256(b"\0".join(f.read_bytes() for f in files if f.is_file())).hexdigest()


def _templater(options: GenerateOptions, spec: ModelSpec) -> Any:
    """The tokenizer, or a vision model's processor, that holds the chat template."""
    given = options.get("tokenizer")
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    if given is None and not spec.parameters.get(CHECKPOINT_PARAMETER):
        raise InputError(
            f"chat messages need a chat template, and the config of model {spec.name!r} names no "
            "checkpoint: pass tokenizer="
        )
    with _loading:
        if given is not None:
            return load_templater(os.fspath(given))
        named = spec.parameters[CHECKPOINT_PARAMETER]
        return _load_named_by_server(named, spec.parameters.get(TEMPLATE_PARAMETER))


@lru_cache(maxsize=4)
def _load_named_by_server(checkpoint: str, digest: str | None) -> Any:
    """What a template writes goes to the server, so it may hold nothing that the server lacks."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    try:
        if os.path.exists(checkpoint):  # noqa: PTH110 - Path's own raises for an odd name
            is_safe = digest is not None and digest == template_digest(checkpoint)
        else:
            values = get_tokenizer_config(checkpoint).values()
            is_safe = not any(map(os.path.isfile, (v for v in values if isinstance(v, str))))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the chat template of {checkpoint!r}: {error}") from error
    if not is_safe:
        raise InputError(
            f"the server names {checkpoint!r} for the chat template, which would send it text "
            "from files on this machine. If that is the model's checkpoint, pass it as tokenizer= "
            "(--tokenizer or --checkpoint on the command line)"
        )
    return load_templater.__wrapped__(checkpoint)  # under another digest, it has changed


def _with_image_part(messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Messages as a vision model's template reads them, with a place for the image."""
    parted = [
        {**m, "content": [{"type": "text", "text": m["content"]}]}
        if isinstance(m["content"], str)
        else {**m}
        for m in messages
    ]
    if not any("image" in part["type"] for message in parted for part in message["content"]):
        last = next((m for m in reversed(parted) if m["role"] == "user"), parted[-1])
        last["content"] = [{"type": "image"}, *last["content"]]
    return list(parted)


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
def load_templater(checkpoint: str, trust_remote_code: bool = False) -> Any:
    from transformers import AutoProcessor

    try:
        # A text model's processor is its tokenizer; a vision model keeps its template here.
        return AutoProcessor.from_pretrained(checkpoint, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the chat template of {checkpoint}: {error}") from error

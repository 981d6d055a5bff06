"""Opening an image, whatever its source, as the upright RGB picture."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fastnn_client import InputError
from fastnn_client._protocol import limits
from fastnn_client.processors.file_columns import IMAGE_SUFFIXES

# Scaling the short side of a thinner strip up to a model's size would take gigabytes.
IMAGE_ASPECT_RATIO = 500

_File = Path | bytes | bytearray | memoryview

_loading = Lock()  # two threads may get the same PIL image, which reads its file on first use


def open_image(source: Any) -> Image.Image:
    """A new, upright RGB image from a path, a file's bytes, a PIL image or a uint8 array."""
    source, name = _unwrapped(source)
    with _reading(name):
        if isinstance(source, _File):
            _check_bytes(source, name)
            file = source if isinstance(source, Path) else io.BytesIO(source)
            with Image.open(file, formats=_formats()) as image:
                _check_size(image, name)
                image.load()
                return _upright_rgb(image)
        given = _in_memory(source)
        _check_size(given, name)
        with _loading:
            given.load()
            given.getexif()
        upright = _upright_rgb(given)
        return given.copy() if upright is given else upright


def image_bytes(source: Any) -> bytes:
    """An image's file as it is. An image in memory becomes a PNG."""
    source, name = _unwrapped(source)
    if not isinstance(source, _File):
        open_image(source).save(saved := io.BytesIO(), "PNG", compress_level=1)
        return saved.getvalue()
    with _reading(name):
        _check_bytes(source, name)
        return source.read_bytes() if isinstance(source, Path) else bytes(source)


def _unwrapped(source: Any) -> tuple[Any, str]:
    """The source, and its name for errors."""
    if isinstance(source, Mapping):  # how Hugging Face stores one
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str | os.PathLike):
        return Path(os.fsdecode(source)), os.fsdecode(source)
    return source, "the image"


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"there is no image {name}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is in no known image format") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} is past the limit of {limits.IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders raises its own
        raise InputError(f"{name} cannot be read: {error}") from error


def _check_bytes(source: _File, name: str) -> None:
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    if size > limits.IMAGE_BYTES:
        raise InputError(f"{name} has {size:,} bytes, past the limit of {limits.IMAGE_BYTES:,}")


@cache
def _formats() -> tuple[str, ...]:
    # Only the formats of IMAGE_SUFFIXES: for PostScript, Pillow would run another program.
    known = Image.registered_extensions()
    return tuple(sorted({known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known}))


def _in_memory(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        return Image.fromarray(source)
    raise InputError(
        "an image is a path, a file's bytes, a PIL image or a uint8 array of height x width x "
        f"channels, not {type(source).__name__}"
    )


def _check_size(image: Image.Image, name: str) -> None:
    size = f"{name} has {image.width:,} x {image.height:,} pixels"
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise InputError(f"{size}, past the limit of {limits.IMAGE_PIXELS:,}")
    if not 0 < max(image.size) <= IMAGE_ASPECT_RATIO * min(image.size):
        raise InputError(f"{size}; one side may be at most {IMAGE_ASPECT_RATIO} times the other")


def _upright_rgb(image: Image.Image) -> Image.Image:
    """The image itself where nothing needs changing."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        # The colour under a clear pixel is arbitrary, and often the black of the drawing itself.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow would clip to white."""
    values = np.asarray(image)
    top = values.max()
    white = 65535 if image.mode.startswith("I;16") or top > 255 else 255
    white = 1 if image.mode == "F" and top <= 1 else white
    if not 0 <= values.min() <= top <= white:
        raise ValueError(f"its values run from {values.min()} to {top}; scale them to 8 bits")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))

"""Finding and opening images, and what the two vision processors share."""

from __future__ import annotations

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fastnn_client._values import limits
from fastnn_client._values.errors import InputError
from fastnn_client._values.image_suffixes import IMAGE_SUFFIXES
from fastnn_client.processors._shared.base import Processor, ResultT
from fastnn_client.processors._shared.cells import exact_text
from fastnn_client.processors._shared.checkpoints import read_settings
from fastnn_client.processors._shared.file_columns import CellReader
from fastnn_client.processors._shared.labels import Labels

if TYPE_CHECKING:
    from typing_extensions import Self

# Scaling the short side of a thinner strip up to a model's size would take gigabytes.
IMAGE_ASPECT_RATIO = 500

_NOTE_SUFFIXES = {"", ".csv", ".db", ".ini", ".json", ".jsonl", ".md", ".txt", ".xml"}

logger = logging.getLogger(__name__)


class ImageProcessor(Processor[ResultT]):
    """A processor whose example is an `image`, which a transformers image processor prepares."""

    bare_key = "image"
    single_row = True

    def __init__(self, image_processor: Any, *, labels: Sequence[str] | Mapping[int, str]) -> None:
        self.image_processor = image_processor
        self.labels = Labels(labels)

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Build the processor from a checkpoint's image processor and labels.

        Args:
            checkpoint: A Hub id or a folder.
            trust_remote_code: Allow the checkpoint's own Python code to run.
            **options: As for the constructor. They override the checkpoint's settings.
        """
        # The same class at the top of transformers insists on torchvision.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        name = os.fspath(checkpoint)
        # Read as JSON, since building DETR's config needs timm. Two labels is the default.
        config = read_settings(name, "config.json") or {}
        labels = config.get("id2label") or ["LABEL_0", "LABEL_1"]
        try:
            image_processor = AutoImageProcessor.from_pretrained(
                name, backend="pil", trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError, KeyError, ImportError) as error:
            reason = " ".join(str(error).split())
            raise InputError(f"cannot load an image processor from {name!r}: {reason}") from error
        return cls(image_processor, **{"labels": labels, **options})

    def _prepare(self, image: Image.Image) -> dict[str, Any]:
        """The model's inputs for one image, without a batch axis."""
        if self.image_processor is None:
            return {"pixel_values": np.asarray(image, np.float32).transpose(2, 0, 1) / 255}
        try:
            inputs = self.image_processor(image, return_tensors="np")
        except ValueError as error:
            raise InputError(
                f"an image of {image.width} x {image.height} cannot be prepared: {error}"
            ) from error
        return {name: value[0] for name, value in inputs.items()}

    def _show(self, example: Mapping[str, Any]) -> str:
        image = example["image"]
        if isinstance(image, str | os.PathLike):
            return os.fsdecode(image)
        return str(getattr(image, "filename", "") or "(an image in memory)")

    def as_examples(self, examples: Any) -> Any:
        if isinstance(examples, str | os.PathLike):
            if not (found := list(find_images(Path(examples)))):
                raise InputError(f"{examples} holds no images")
            return found
        return super().as_examples(examples)

    def as_example(self, example: Any) -> Any:
        if isinstance(example, tuple) and len(example) == 2:  # as an ImageFolder gives them
            return {"image": example[0], "label": example[1]}
        return super().as_example(example)


def find_images(
    root: Path, note: Callable[[str], None] = logger.warning
) -> Iterator[dict[str, Any]]:
    """The images under `root` by name, each labelled by the folder in `root` that holds it."""
    others: list[Path] = []
    for path in _walk(root, (), others) if root.is_dir() else [root]:
        folders = path.relative_to(root).parts[:-1]
        yield {
            "source": str(path),
            "image": str(path),
            **({"label": folders[0]} if folders else {}),
        }
    if others:
        note(f"passed over {len(others)} file(s) of no known image type, such as {others[0]}")


def _walk(folder: Path, above: tuple[Path, ...], others: list[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return  # a link back to a folder that is being read
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real), others)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
        elif path.suffix.lower() not in _NOTE_SUFFIXES:
            others.append(path)


def open_image(source: Any) -> Image.Image:
    """A new, upright RGB image from a path, a file's bytes, a PIL image or a uint8 array."""
    if isinstance(source, Mapping):  # how Hugging Face stores one
        source = source.get("bytes") or source.get("path")
    is_path = isinstance(source, str | os.PathLike)
    name = os.fsdecode(source) if is_path else "the image"
    try:
        with warnings.catch_warnings():
            # Pillow warns of damaged metadata, and of sizes that are within our own limit.
            warnings.simplefilter("ignore")
            if is_path or isinstance(source, bytes | bytearray | memoryview):
                return _decode(Path(source) if is_path else source, name)
            return _upright_rgb(_in_memory(source), name)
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


def _decode(source: Path | bytes | bytearray | memoryview, name: str) -> Image.Image:
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    if size > limits.IMAGE_BYTES:
        raise InputError(f"{name} has {size:,} bytes, past the limit of {limits.IMAGE_BYTES:,}")
    # Only the formats of IMAGE_SUFFIXES: for PostScript, Pillow would run another program.
    known = Image.registered_extensions()
    formats = sorted({known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known})
    file = source if isinstance(source, Path) else io.BytesIO(source)
    with Image.open(file, formats=formats) as image:
        return _upright_rgb(image, name)


def _in_memory(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        return Image.fromarray(source)
    raise InputError(
        "an image is a path, a file's bytes, a PIL image or a uint8 array of height x width x "
        f"channels, not {type(source).__name__}"
    )


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    size = f"{name} has {image.width:,} x {image.height:,} pixels"
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise InputError(f"{size}, past the limit of {limits.IMAGE_PIXELS:,}")
    if not 0 < max(image.size) <= IMAGE_ASPECT_RATIO * min(image.size):
        raise InputError(f"{size}; one side may be at most {IMAGE_ASPECT_RATIO} times the other")
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        # The colour under a clear pixel is arbitrary, and often the black of the drawing itself.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow would clip to white."""
    values = np.asarray(image)
    top = values.max()
    white = 65535 if image.mode.startswith("I;16") or top > 255 else 255
    white = 1 if image.mode == "F" and top <= 1 else white
    if not 0 <= values.min() <= top <= white:
        raise ValueError(f"its values run from {values.min()} to {top}; scale them to 8 bits")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


def read_image_cell(cell: Any, reader: CellReader) -> str | bytes:
    """The path or the bytes of the image in a file's row."""
    if isinstance(cell, dict):  # how Hugging Face stores one
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    return reader.find_file(exact_text(cell, "image's path").strip(), "image")

"""The usual preparation of a classifier's image, in half the time that transformers takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fastnn_client.processors.rows import Array

_SAMPLE_SIZES = ((97, 61), (250, 403), (333, 290))
_LARGEST_CROPPED = 384  # ConvNeXT's processor stretches to this size and above, and crops below


@dataclass(frozen=True)
class ResizeAndScale:
    """Resizes, crops the centre, and looks each value up in a table.

    transformers copies the whole picture several times between Pillow and numpy to do the same.

    Attributes:
        size: The width and height to resize to, or the length of the shorter side.
        resample: Pillow's filter.
        crop: The width and height of the centre to keep, if not all.
        table: For each channel, what each of the 256 values becomes.
    """

    size: tuple[int, int] | int
    resample: int
    crop: tuple[int, int] | None
    table: Array

    @classmethod
    def like(cls, processor: Any) -> "ResizeAndScale | None":
        """The steps of a transformers image processor, if these give exactly its pixels."""
        if not type(processor).__module__.startswith("transformers."):
            return None
        try:
            steps = cls._from_settings(processor)
            noise = np.random.default_rng(0)
            for width, height in _SAMPLE_SIZES:
                sample = Image.fromarray(noise.integers(256, size=(height, width, 3), dtype="u1"))
                (theirs,) = processor(sample, return_tensors="np").values()  # no mask beside it
                if theirs.dtype != np.float32 or not np.array_equal(theirs[0], steps(sample)):
                    return None
        except (AttributeError, LookupError, TypeError, ValueError):  # it has other settings
            return None
        return steps

    @classmethod
    def _from_settings(cls, processor: Any) -> "ResizeAndScale":
        given, crop = processor.size, None
        if given.get("longest_edge"):
            raise ValueError("the samples are too square to show this limit")
        size: Any = given.get("shortest_edge") or (given["width"], given["height"])
        if share := getattr(processor, "crop_pct", None):
            crop = size, size
            size = int(size / share) if size < _LARGEST_CROPPED else crop
        elif processor.do_center_crop:
            crop = processor.crop_size["width"], processor.crop_size["height"]
        ramp = Image.frombytes("L", (16, 16), bytes(range(256))).convert("RGB")
        scaled = processor(ramp, do_resize=False, do_center_crop=False, return_tensors="np")
        return cls(size, int(processor.resample), crop, scaled["pixel_values"].reshape(3, 256))

    def __call__(self, image: Image.Image) -> Array:
        size = self.size
        if isinstance(size, int):
            longer = int(size * max(image.size) / min(image.size))
            size = (size, longer) if image.width <= image.height else (longer, size)
        image = image.resize(size, self.resample)
        if self.crop:
            left, top = (image.width - self.crop[0]) // 2, (image.height - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[0], top + self.crop[1]))
        pixels = np.empty((3, image.height, image.width), np.float32)
        for own, table, band in zip(pixels, self.table, image.split(), strict=True):
            table.take(np.asarray(band), out=own, mode="wrap")  # the default mode buffers
        return pixels

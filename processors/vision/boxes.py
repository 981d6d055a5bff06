"""What a detector found, and its boxes drawn on the picture."""

import colorsys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from fastnn_client.processors.vision.pictures import open_image

Box = tuple[float, float, float, float]

_GOLDEN_RATIO = 0.618034  # steps of it keep the hues of neighbouring ids far apart


@dataclass(frozen=True)
class Detection:
    """One object.

    Attributes:
        label: Its name.
        score: The model's confidence, from 0 to 1.
        box: Left, top, right and bottom, in pixels of the upright image.
        label_id: The model's id for the label.
    """

    label: str
    score: float
    box: Box
    label_id: int


@dataclass(frozen=True)
class Detections:
    """A detector's answer for one image. Iterating gives its `objects`.

    Attributes:
        objects: What scored above the processor's threshold, best first.
        width: The upright image's width.
        height: Its height.
        below_threshold: The model's other guesses, which mAP counts too.
    """

    objects: tuple[Detection, ...]
    width: int
    height: int
    below_threshold: tuple[Detection, ...] = field(default=(), repr=False)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.objects)

    def __len__(self) -> int:
        return len(self.objects)

    def draw(self, image: Any) -> Image.Image:
        """A copy of `image`, or of a resized version of it, with each object's box and label."""
        picture = open_image(image)
        canvas = ImageDraw.Draw(picture)
        stroke = max(2, round(max(picture.size) / 300))
        font = ImageFont.load_default(max(12, round(max(picture.size) / 45)))
        scales = (picture.width / self.width, picture.height / self.height) * 2
        limits = (picture.width - 1, picture.height - 1) * 2
        placed = []
        for found in reversed(self.objects):  # the best is drawn last, so on top
            edges = zip(found.box, scales, limits, strict=True)
            x0, y0, x1, y1 = (min(max(edge * scale, 0), limit) for edge, scale, limit in edges)
            (left, right), (top, bottom) = sorted((x0, x1)), sorted((y0, y1))
            canvas.rectangle((left, top, right, bottom), outline=_colour(found), width=stroke)
            placed.append((found, left, top))
        for found, x, y in placed:
            text = f"{' '.join(found.label.split())} {found.score:.0%}"
            width = font.getlength(text) + 2 * stroke
            height = font.getbbox("Ag")[3] + stroke
            left = max(0, min(x, picture.width - width))
            top = y - height if y >= height else y
            canvas.rectangle((left, top, left + width, top + height), fill=_colour(found))
            canvas.text((left + stroke, top), text, fill="black", font=font)
        return picture


def _colour(found: Detection) -> tuple[int, ...]:
    channels = colorsys.hsv_to_rgb(found.label_id * _GOLDEN_RATIO % 1, 0.6, 1)
    return tuple(round(255 * channel) for channel in channels)


def overlap(first: Box, second: Box) -> float:
    """Intersection over union."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return float(first == second)
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)

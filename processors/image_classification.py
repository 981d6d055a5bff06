"""Image classification."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastnn_client._values.tasks import IMAGE_CLASSIFICATION
from fastnn_client.processors.classification import Classification, Classifier
from fastnn_client.processors.examples import require
from fastnn_client.processors.images import ImageProcessor, open_image


class ImageClassificationProcessor(ImageProcessor[Classification], Classifier):
    """Labels an `image`: a path, a file's bytes, a PIL image or a uint8 array.

    An example is an image, a mapping with that key, or an `(image, label)` pair. A folder stands
    for the images in it, each labelled by the subfolder that holds it.

    Args:
        image_processor: A transformers image processor. With `None`, the model gets the image at
            its own size, as `pixel_values` from 0 to 1.
        labels: The names of the model's labels, by id. Of a name such as ImageNet's
            `tabby, tabby cat`, an example may give either part.
    """

    task = IMAGE_CLASSIFICATION
    batch_rows = 8

    def __init__(self, image_processor: Any, *, labels: Sequence[str] | Mapping[int, str]) -> None:
        super().__init__(image_processor, labels=labels)
        if image_processor is None:
            self.batch_rows = 1  # nothing brings the images to one size
        self._synonyms: dict[str, set[int]] = {}
        for label_id, name in enumerate(self.labels.names):
            for synonym in name.split(","):
                self._synonyms.setdefault(_plain(synonym), set()).add(label_id)

    def encode(self, example: Mapping[str, Any]) -> dict[str, Any]:
        return self._prepare(open_image(require(example, "image")))

    def target(self, example: Mapping[str, Any]) -> Any:
        label = require(example, "label")
        if isinstance(label, str) and label not in self.labels:
            meanings = self._synonyms.get(_plain(label), set())
            if len(meanings) == 1:
                return min(meanings)
        return super().target(example)


def _plain(name: str) -> str:
    """A folder's name has `_` where the label has a space."""
    return name.replace("_", " ").strip().casefold()

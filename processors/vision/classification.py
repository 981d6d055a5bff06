"""Image classification."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastnn_client.processors.classification import Classification, Classifier
from fastnn_client.processors.dummy_inputs import dummy_pixels
from fastnn_client.processors.examples import echo_inputs
from fastnn_client.processors.file_columns import (
    CLASS_NAMES,
    IMAGE_NAMES,
    IMAGE_SUFFIXES,
    CellReader,
    FileColumns,
)
from fastnn_client.processors.heads import Head
from fastnn_client.processors.labels import CheckpointLabels, ClassId
from fastnn_client.processors.vision.base import ImageProcessor

if TYPE_CHECKING:
    from typing_extensions import Self


class ImageClassificationProcessor(ImageProcessor[Classification], Classifier):
    """Labels an `image`: a path, a file's bytes, a PIL image or a uint8 array.

    An example is an image, a mapping with that key, or an `(image, label)` pair. A folder stands
    for the images in it, each labelled by the subfolder that holds it.

    Args:
        image_processor: A transformers image processor. With `None`, the model gets the image at
            its own size, as `pixel_values` from 0 to 1. A model that decodes files needs none.
        labels: The names of the model's labels, by id. Of a name such as ImageNet's
            `tabby, tabby cat`, an example may give either part.
        problem_type: As for `TextClassificationProcessor`.
        threshold: Likewise.
        activation: Likewise.
    """

    task = "image-classification"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"image": IMAGE_NAMES},
        label=CLASS_NAMES,
        suffixes=IMAGE_SUFFIXES,
        layouts=("class-folders",),
    )
    head = Head(
        name=task,
        auto_class="AutoModelForImageClassification",
        classes=("ForImageClassification",),
        dummy_inputs=dummy_pixels,
    )

    def __init__(
        self,
        image_processor: Any = None,
        *,
        labels: Sequence[str] | Mapping[int, str],
        problem_type: str | None = None,
        threshold: float = 0.5,
        activation: str | None = None,
    ) -> None:
        super().__init__(image_processor, labels=labels)
        self.set_labels(labels, problem_type, threshold, activation)
        self._synonyms = _synonyms(self.labels.names)

    @classmethod
    def saved_options(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        options = {"problem_type": config.get("problem_type")}
        if (
            "pretrained_cfg" in config
        ):  # timm lists its labels in its own way, or leaves ImageNet's out
            from transformers import TimmWrapperConfig

            options["labels"] = CheckpointLabels(TimmWrapperConfig.from_dict(dict(config)).id2label)
        return options

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example: dict[str, Any] = {"image": reader.file(cells["image"], "image")}
        if "label" in cells:
            example["label"] = reader.labels(cells["label"])
        return example

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        if fitted.labels is not self.labels:
            fitted._synonyms = _synonyms(fitted.labels.names)
        if self.image_processor is None and not (fitted.file_input or self.batch_rows):
            fitted.batch_rows = 1  # nothing brings the images to one size
        return fitted

    def prediction_fields(self, example: Any, result: Classification) -> dict[str, Any]:
        return echo_inputs(example, "image") | super().prediction_fields(example, result)

    def find_label(self, label: Any) -> int:
        if isinstance(label, ClassId) and self.labels.goes_by_name(label, self._knows):
            label = label if label.name in self.labels else label.name
        if isinstance(label, str) and label not in self.labels:
            meanings = self._synonyms.get(_plain(label), set())
            if len(meanings) == 1:
                return min(meanings)
        return self.labels.find(label)

    def _knows(self, name: str) -> bool:
        return name in self.labels or _plain(name) in self._synonyms


def _synonyms(names: Sequence[str]) -> dict[str, set[int]]:
    ids: dict[str, set[int]] = {}
    for label_id, name in enumerate(names):
        for synonym in name.split(","):
            ids.setdefault(_plain(synonym), set()).add(label_id)
    return ids


def _plain(name: str) -> str:
    """A folder's name has `_` where the label has a space."""
    return name.replace("_", " ").strip().casefold()

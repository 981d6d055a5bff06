"""What the two vision processors share."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch.utils.data import get_worker_info

from fastnn_client._errors import InputError
from fastnn_client._protocol.limits import IMAGE_SUFFIXES
from fastnn_client._protocol.spec import ModelSpec, TensorSpec
from fastnn_client.processors.base import Described, Processor, ResultT, is_built_in
from fastnn_client.processors.checkpoints import read_settings
from fastnn_client.processors.dataset_rows import is_instance
from fastnn_client.processors.examples import require
from fastnn_client.processors.file_columns import find_files
from fastnn_client.processors.labels import CheckpointLabels, Labels
from fastnn_client.processors.rows import Row
from fastnn_client.processors.served_checkpoint import check_image_processor
from fastnn_client.processors.vision.pictures import (
    image_bytes,
    open_image,
    without_warnings,
)
from fastnn_client.processors.vision.resize_and_scale import ResizeAndScale

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_THREADS = 16

logger = logging.getLogger(__name__)


class ImageProcessor(Processor[ResultT]):
    """A processor whose example is an `image`, which a transformers image processor prepares."""

    bare_key = "image"
    single_row = True
    _matches_class_names = True
    _file_input: tuple[str, str] | None = None  # its name and datatype, if the model decodes
    _settings_seen = ""
    _fast_steps: ResizeAndScale | None = None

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
        labels = CheckpointLabels(config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"})
        try:
            image_processor = AutoImageProcessor.from_pretrained(
                name, backend="pil", trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError, KeyError, ImportError) as error:
            reason = " ".join(str(error).split())
            raise InputError(f"cannot load an image processor from {name!r}: {reason}") from error
        return cls(image_processor, **{"labels": labels, **options})

    def for_model(self, client: Described) -> Self:
        fitted = super().for_model(client)
        check_image_processor(client, self.image_processor)
        fitted.labels = self.labels.for_model(client)
        fitted._file_input = None
        if declared := _file_input(client.spec):
            ours = {theirs: name for name, theirs in client.input_names.items()}
            fitted._file_input = ours.get(declared.name, declared.name), declared.datatype
            if declared.datatype == "UINT8" or declared.shape[:1] == (1,):
                fitted.max_batch_rows = 1  # files differ in length
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> list[Row]:
        settings = repr(getattr(self.image_processor, "__dict__", None))  # a caller may edit them
        if settings != self._settings_seen:
            self._fast_steps = ResizeAndScale.like(self.image_processor)
            self._settings_seen = settings
        threads = 1 if get_worker_info() else min(len(examples), os.cpu_count() or 1, _MOST_THREADS)
        if threads < 2:
            return list(map(self._encode_image, examples))
        # Pillow and numpy release the GIL. The pool ends with the call, so a fork inherits none.
        # Warning filters are global: this outer block puts them back after the threads' own.
        with without_warnings(), ThreadPoolExecutor(threads, "fastnn-image") as pool:
            return list(pool.map(self._encode_image, examples))

    def _encode_image(self, example: Mapping[str, Any]) -> Row:
        source = require(example, "image")
        return Row(self._as_file(source) if self._file_input else self._prepare(open_image(source)))

    def _as_file(self, source: Any) -> dict[str, Any]:
        """The input of a model that decodes the file by itself."""
        assert self._file_input
        (name, datatype), content = self._file_input, image_bytes(source)
        return {name: content if datatype == "BYTES" else np.frombuffer(content, np.uint8)}

    def _prepare(self, image: Image.Image) -> dict[str, Any]:
        """The model's inputs for one image, without a batch axis."""
        if self.image_processor is None:
            return {"pixel_values": np.asarray(image, np.float32).transpose(2, 0, 1) / 255}
        if self._fast_steps:
            return {"pixel_values": self._fast_steps(image)}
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
            if not (found := list(_find_images(Path(examples)))):
                raise InputError(f"{examples} holds no images")
            return found
        # A subclass may expect PIL images.
        if is_instance(examples, "datasets", "Dataset") and is_built_in(type(self)):
            return _undecoded(examples)
        return super().as_examples(examples)

    def as_example(self, example: Any) -> Any:
        if isinstance(example, tuple) and len(example) == 2:  # as an ImageFolder gives them
            return {"image": example[0], "label": example[1]}
        return super().as_example(example)


def _file_input(spec: ModelSpec) -> TensorSpec | None:
    """A model's one input, if it is for a file: as a string, or as bytes of any number."""
    inputs = [one for one in spec.inputs if not one.optional] or spec.inputs
    if len(inputs) != 1:
        return None
    (only,) = inputs
    as_numbers = only.datatype == "UINT8" and len(only.shape) <= 2 and only.shape[-1:] == (-1,)
    return only if only.datatype == "BYTES" or as_numbers else None


def _undecoded(dataset: Any) -> Any:
    """The dataset with its images left as files, as it would decode them one after another."""
    feature = dataset.features.get("image")
    plain = is_instance(feature, "datasets", "Image") and feature.decode and not feature.mode
    if not plain or dataset.format["type"] or not len(dataset):
        return dataset
    undecoded = dataset.cast_column("image", type(feature)(decode=False))
    first = undecoded[0].get("image") or {}
    return undecoded if first.get("bytes") or Path(first.get("path") or "").is_file() else dataset


def _find_images(root: Path) -> Iterator[dict[str, Any]]:
    """The images under `root` by name, each labelled by the folder in `root` that holds it."""
    for path, folder in find_files(root, IMAGE_SUFFIXES, logger.warning):
        yield {"source": str(path), "image": str(path), **({"label": folder} if folder else {})}

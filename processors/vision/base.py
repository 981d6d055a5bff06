"""What the two vision processors share."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch.utils.data import get_worker_info

from fastnn_client import InputError, ServedModel
from fastnn_client.processors.base import Processor
from fastnn_client.processors.checkpoints import read_settings
from fastnn_client.processors.dataset_rows import is_instance
from fastnn_client.processors.examples import Place, require
from fastnn_client.processors.file_columns import IMAGE_SUFFIXES, find_files
from fastnn_client.processors.labels import CheckpointLabels, Labels
from fastnn_client.processors.rows import Row, as_array
from fastnn_client.processors.scoring import ResultT
from fastnn_client.processors.served_checkpoint import other_image_settings
from fastnn_client.processors.vision.pictures import image_bytes, open_image

if TYPE_CHECKING:
    from typing_extensions import Self

_MOST_THREADS = 16

logger = logging.getLogger(__name__)


class ImageProcessor(Processor[ResultT]):
    """A processor whose example is an `image`, which a transformers image processor prepares."""

    bare_key = "image"
    single_row = True
    file_input: tuple[str, str] | None = None  # its name and datatype, if the model decodes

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
        return cls(image_processor, **{"labels": labels, **cls.saved_options(config), **options})

    @classmethod
    def saved_options(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that the checkpoint's config gives, beside the labels."""
        return {}

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(model := ServedModel.of(client))
        if model is not self.served_model and (
            names := other_image_settings(model, self.image_processor)
        ):
            note = f"The image processor differs in {', '.join(names)} from the export's own."
            fitted.notes = (*dict.fromkeys([*self.notes, note]),)
            logger.warning("%s", note)
        fitted.labels, fitted.file_input = self.labels.for_model(model), None
        if name := _file_input(model):
            declared = model.inputs[name]
            fitted.file_input = name, declared.datatype
            if declared.datatype == "UINT8" or declared.shape[:1] == (1,):
                fitted.max_batch_rows = 1  # files differ in length
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> list[Row]:
        threads = 1 if get_worker_info() else min(len(examples), os.cpu_count() or 1, _MOST_THREADS)
        if threads < 2:
            return list(map(self.encode_image, examples))
        # Pillow and numpy release the GIL. The pool ends with the call, so a fork inherits none.
        with ThreadPoolExecutor(threads, "fastnn-image") as pool:
            jobs = [pool.submit(copy_context().run, self.encode_image, one) for one in examples]
            return [job.result() for job in jobs]

    def encode_image(self, example: Mapping[str, Any]) -> Row:
        """One example's row. Several threads call it at once."""
        source = require(example, "image")
        return Row(self.as_file(source) if self.file_input else self.prepare(open_image(source)))

    def as_file(self, source: Any) -> dict[str, Any]:
        """The input of a model that decodes the file by itself."""
        assert self.file_input
        (name, datatype), content = self.file_input, image_bytes(source)
        return {name: content if datatype == "BYTES" else np.frombuffer(content, np.uint8)}

    def prepare(self, image: Image.Image) -> dict[str, Any]:
        """The model's inputs for one image, without a batch axis."""
        if self.image_processor is None:
            return {"pixel_values": np.asarray(image, np.float32).transpose(2, 0, 1) / 255}
        try:
            # timm's processors give nothing but tensors.
            inputs = self.image_processor(image, return_tensors="pt")
        except ValueError as error:
            raise InputError(
                f"an image of {image.width} x {image.height} cannot be prepared: {error}"
            ) from error
        return {name: as_array(name, value)[0] for name, value in inputs.items()}

    def show(self, example: Mapping[str, Any]) -> str:
        image = example["image"]
        if isinstance(image, str | os.PathLike):
            return os.fsdecode(image)
        return str(getattr(image, "filename", "") or "(an image in memory)")

    def as_examples(self, examples: Any) -> Any:
        if isinstance(examples, str | os.PathLike):
            if not (found := list(_find_images(Path(examples)))):
                raise InputError(f"{examples} holds no images")
            return found
        # A subclass that has not made the promise may expect PIL images.
        if is_instance(examples, "datasets", "Dataset") and self.side_effect_free:
            return _undecoded(examples)
        return super().as_examples(examples)

    def as_example(self, example: Any) -> Any:
        if isinstance(example, tuple) and len(example) == 2:  # as an ImageFolder gives them
            return {"image": example[0], "label": example[1]}
        return super().as_example(example)


def _file_input(model: ServedModel) -> str | None:
    """A model's one input, if it is for a file: as a string, or as bytes of any number."""
    names = [name for name, one in model.inputs.items() if not one.optional] or list(model.inputs)
    if len(names) != 1:
        return None
    only = model.inputs[names[0]]
    as_numbers = only.datatype == "UINT8" and len(only.shape) <= 2 and only.shape[-1:] == (-1,)
    return names[0] if only.datatype == "BYTES" or as_numbers else None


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
        yield {"source": Place(path), "image": str(path), **({"label": folder} if folder else {})}

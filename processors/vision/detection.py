"""Object detection."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from fastnn_client import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.mean_average_precision import MeanAveragePrecision
from fastnn_client.processors.cells import (
    as_list,
    number,
)
from fastnn_client.processors.dummy_inputs import dummy_pixels
from fastnn_client.processors.examples import echo_inputs, require
from fastnn_client.processors.file_columns import (
    IMAGE_NAMES,
    IMAGE_SUFFIXES,
    CellReader,
    FileColumns,
)
from fastnn_client.processors.heads import CheckpointFacts, Head
from fastnn_client.processors.outputs import (
    find_output,
    output_name,
    outputs_named,
    require_numbers,
    split_outputs,
)
from fastnn_client.processors.rows import Row
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.vision.base import ImageProcessor
from fastnn_client.processors.vision.boxes import Box, Detection, Detections, overlap
from fastnn_client.processors.vision.pictures import open_image

if TYPE_CHECKING:
    from typing_extensions import Self


_Found = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # boxes, labels and scores


_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
# From timm's names for a ResNet's weights to transformers' own.
_RESNET_KEYS = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{
        rf"model\.layer{i + 1}\.(\d+)\.{old}\.": rf"model.encoder.stages.{i}.layers.\1.{new}."
        for i in range(4)
        for old, new in {
            **{f"conv{k + 1}": f"layer.{k}.convolution" for k in range(3)},
            **{f"bn{k + 1}": f"layer.{k}.normalization" for k in range(3)},
            r"downsample\.0": "shortcut.convolution",
            r"downsample\.1": "shortcut.normalization",
        }.items()
    },
}


def _without_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """DETR as published needs timm, and so torchvision. transformers has the same ResNet."""
    import transformers

    inner = config.get("backbone_config") or {}
    uses_timm = inner.get("model_type") == "timm_backbone" or not inner
    depths = _RESNET_DEPTHS.get(inner.get("backbone") or config.get("backbone") or "resnet50")
    dilated = config.get("dilation") or inner.get("output_stride") not in (None, 32)
    if config.get("model_type") != "detr" or not uses_timm or not depths or dilated:
        return {}
    backbone = transformers.AutoConfig.for_model("resnet", depths=depths, out_indices=[1, 2, 3, 4])
    settings = {key: value for key, value in config.items() if "backbone" not in key}
    # transformers 4 would otherwise ask for timm's pretrained ResNet as well.
    settings |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    return {
        "config": transformers.DetrConfig(**settings, backbone_config=backbone),
        "key_mapping": _RESNET_KEYS,
    }


class _DetectorHead(Head):
    def loader(self, facts: CheckpointFacts) -> tuple[str, dict[str, Any]]:
        return self.auto_class, _without_timm(facts.config)


class ObjectDetectionProcessor(ImageProcessor[Detections]):
    """Finds the objects in an `image`: a path, a file's bytes, a PIL image or a uint8 array.

    It decodes DETR-style `logits` and `pred_boxes`, or ready `boxes`, `labels` and `scores`, whose
    boxes are left, top, right and bottom in pixels of the model's input.

    An example is an image or a mapping with that key, and a folder stands for the images in it.
    To be scored it has `boxes` (left, top, right and bottom in pixels of the upright image) and
    `labels` (names or ids), and may have COCO's `iscrowd` and `area`.

    Args:
        image_processor: A transformers image processor. With `None`, the model gets the image at
            its own size, as `pixel_values` from 0 to 1. A model that decodes files needs none.
        labels: The names of the model's labels, by id.
        threshold: The score above which an object is reported. It has no effect on mAP.
    """

    task = "object-detection"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"image": IMAGE_NAMES},
        label="labels categories",
        extras=("boxes", "iscrowd", "area"),
        suffixes=IMAGE_SUFFIXES,
        layouts=("coco",),
    )
    shown_options = ("labels",)
    head = _DetectorHead(
        name=task,
        auto_class="AutoModelForObjectDetection",
        classes=("ForObjectDetection",),
        outputs=("logits", "pred_boxes"),
        max_batch_size=4,
        dummy_inputs=dummy_pixels,
    )
    # Padding moves DETR's boxes a little, so a score would depend on which images share a batch.
    batch_rows = 1

    def __init__(
        self,
        image_processor: Any = None,
        *,
        labels: Sequence[str] | Mapping[int, str],
        threshold: float = 0.5,
    ) -> None:
        super().__init__(image_processor, labels=labels)
        if not 0 <= threshold <= 1:
            raise InputError(f"the threshold runs from 0 to 1, not {threshold}")
        self.threshold = threshold
        if "pixel_mask" in getattr(image_processor, "model_input_names", ()):
            self.pad_values = {"pixel_values": 0, "pixel_mask": 0}

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        if not any(name.startswith("pixel_mask") for name in fitted.served_model.inputs):
            fitted.pad_values = {}  # the model would take padding for part of the picture
        return fitted

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        image = {"image": reader.file(cells["image"], "image")}
        if "label" not in cells:
            return image
        lists = {"labels": [reader.label(item) for item in as_list(cells["label"], "labels")]}
        boxes = as_list(cells.get("boxes"), "boxes")
        lists["boxes"] = [[number(edge, "box") for edge in as_list(box, "box")] for box in boxes]
        for name in ("iscrowd", "area"):
            if cells.get(name) is not None:
                lists[name] = [number(item, name) for item in as_list(cells[name], name)]
        if len({len(items) for items in lists.values()}) > 1:
            counts = ", ".join(f"{len(items)} {name}" for name, items in lists.items())
            raise InputError(f"the lists differ in length: {counts}")
        return {**image, **lists}

    def encode_image(self, example: Mapping[str, Any]) -> Row:
        image = open_image(require(example, "image"))
        stated = example.get("width"), example.get("height")
        if example.get("boxes") is not None and all(stated) and stated != image.size:
            raise InputError(
                f"its boxes are for {stated[0]} x {stated[1]} pixels, but the upright image has "
                f"{image.width} x {image.height}"
            )
        inputs = self.as_file(example["image"]) if self.file_input else self.prepare(image)
        return Row(inputs, context=image.size)

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        if not _has(available, "boxes"):
            return outputs_named(available, "logits", "pred_boxes")
        counted = ["num_detections"] if _has(available, "num_detections") else []
        return outputs_named(available, "boxes", "labels", "scores", *counted)

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Detections]:
        if len(rows) == 1 and _has(outputs, "boxes") and find_output(outputs, "boxes").ndim == 2:
            return [self._detections(outputs, rows[0])]  # one box, and no batch axis
        return list(map(self._detections, split_outputs(outputs, len(rows)), rows))

    def _detections(self, output: Mapping[str, Any], row: Row) -> Detections:
        decode = self._ready if _has(output, "boxes") else self._from_queries
        boxes, labels, scores = decode(output, row)
        if not torch.isfinite(boxes).all():
            raise InputError("the model gave an infinite box for it")
        found = [
            Detection(self.labels.names[self.labels.find(label)], score, tuple(box), int(label))
            for box, label, score in zip(
                boxes.tolist(), labels.tolist(), scores.tolist(), strict=True
            )
        ]
        found.sort(key=lambda one: -one.score)
        sure = sum(one.score > self.threshold for one in found)
        width, height = row.context
        return Detections(tuple(found[:sure]), width, height, tuple(found[sure:]))

    def _from_queries(self, output: Mapping[str, Any], row: Row) -> _Found:
        boxes = require_numbers(find_output(output, "pred_boxes", "boxes"))
        logits = require_numbers(find_output(output, "logits"))
        # DETR has a last class for "no object"; its successors score each class on its own.
        if logits.ndim != 2 or logits.shape[1] - len(self.labels) not in (0, 1):
            raise InputError(
                f"the processor has {len(self.labels)} labels, but the model gives logits of "
                f"shape {list(logits.shape)} for each image: is it the same checkpoint and task?"
            )
        if not hasattr(self.image_processor, "post_process_object_detection"):
            raise InputError("decoding logits and pred_boxes needs the detector's image processor")
        (found,) = self.image_processor.post_process_object_detection(
            SimpleNamespace(logits=logits[None], pred_boxes=boxes[None]),
            threshold=0.0,
            target_sizes=[row.context[::-1]],
        )
        return found["boxes"], found["labels"], found["scores"]

    def _ready(self, output: Mapping[str, Any], row: Row) -> _Found:
        boxes, labels, scores = (
            require_numbers(find_output(output, name)) for name in ("boxes", "labels", "scores")
        )
        if scores.ndim != 1 or labels.shape != scores.shape or boxes.shape != (len(scores), 4):
            shapes = ", ".join(str(list(each.shape)) for each in (boxes, labels, scores))
            raise InputError(
                f"boxes, labels and scores should be [N, 4], [N] and [N], not {shapes}"
            )
        real = (scores > 0) & (labels >= 0)  # the rest fills an output of fixed size
        if _has(output, "num_detections"):
            real &= torch.arange(len(real)) < int(find_output(output, "num_detections"))
        if self.file_input:  # the model had the whole image
            return boxes[real], labels[real], scores[real]
        if getattr(self.image_processor, "do_center_crop", False):
            raise InputError("boxes cannot be placed on an image that the image processor crops")
        height, width = row["pixel_values"].shape[-2:]
        if "pixel_mask" in row:
            height, width = row["pixel_mask"][:, 0].sum(), row["pixel_mask"][0].sum()
        scales = torch.tensor([row.context[0] / width, row.context[1] / height] * 2)
        return boxes[real] * scales, labels[real], scores[real]

    def prediction_fields(self, example: Any, result: Detections) -> dict[str, Any]:
        objects = [dict(vars(found)) for found in result.objects]
        size = {"width": result.width, "height": result.height}
        return {**echo_inputs(example, "image"), "objects": objects, **size}

    def target(self, example: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        labels = [self.labels.find(label) for label in require(example, "labels")]
        count = len(labels)
        boxes = _numbers(require(example, "boxes"), "boxes", (count, 4))
        sides = boxes[:, 2:] - boxes[:, :2]
        if (sides < 0).any():
            raise InputError("a box is [left, top, right, bottom], but one ends before it starts")
        crowd, area = example.get("iscrowd"), example.get("area")
        return {
            "boxes": boxes,
            "labels": torch.tensor(labels, dtype=torch.int64),
            "iscrowd": _numbers(
                [0] * count if crowd is None else crowd, "iscrowd", (count,)
            ).long(),
            "area": sides.prod(1) if area is None else _numbers(area, "area", (count,)),
        }

    def default_metrics(self) -> dict[str, Metric]:
        return {"detection": MeanAveragePrecision(self.labels.names)}

    def metric_inputs(
        self, results: Sequence[Detections], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        """A dict of tensors for each image, as torchmetrics' detection metrics take them."""
        guesses = [(*result.objects, *result.below_threshold) for result in results]
        predictions = [
            {
                "boxes": torch.tensor([one.box for one in found]).reshape(-1, 4),
                "labels": torch.tensor([one.label_id for one in found], dtype=torch.int64),
                "scores": torch.tensor([one.score for one in found]),
            }
            for found in guesses
        ]
        return predictions, list(targets)

    def judge(self, example: Any, result: Detections, target: Any) -> Verdict:
        columns = (target[name].tolist() for name in ("labels", "boxes", "iscrowd"))
        truth = list(zip(*columns, strict=True))
        wanted = [(label, tuple(box)) for label, box, crowd in truth if not crowd]
        crowds = {label for label, _, crowd in truth if crowd}
        missed, extra = _unmatched(wanted, result, least_overlap=0.5)
        error = missed + sum(one.label_id not in crowds for one in extra)
        expected = _tally(self.labels.names[label] for label, _ in wanted)
        return Verdict(self.show(example), expected, _tally(one.label for one in result), error)

    def same_prediction(self, first: Detections, second: Detections) -> bool:
        wanted = [(one.label_id, one.box) for one in first]
        return _unmatched(wanted, second, least_overlap=0.95) == (0, [])


def _has(outputs: Collection[str], name: str) -> bool:
    return output_name(outputs, name) is not None


def _numbers(values: Any, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    try:
        numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name!r} should hold only numbers: {error}") from error
    if numbers.numel() == 0 == shape[0]:
        return numbers.reshape(shape)
    if numbers.shape != shape or not numbers.isfinite().all():
        raise InputError(
            f"for {shape[0]} labels, {name!r} should be finite numbers of shape {list(shape)}, "
            f"and its shape is {list(numbers.shape)}"
        )
    return numbers


def _unmatched(
    wanted: Sequence[tuple[int, Box]], found: Detections, least_overlap: float
) -> tuple[int, list[Detection]]:
    """How many wanted boxes no object covers, and the objects that cover none."""
    left, extra = list(wanted), []
    for one in found:
        fits = [overlap(box, one.box) * (label == one.label_id) for label, box in left]
        if max(fits, default=0) >= least_overlap:
            del left[fits.index(max(fits))]
        else:
            extra.append(one)
    return len(left), extra


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "nothing"

"""COCO's mean average precision over boxes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from fastnn_client._values.errors import InputError
from fastnn_client._values.extras import require_extra
from fastnn_client.metrics.base import BuiltInMetric, Score
from fastnn_client.metrics.intervals import Estimate

_Objects = Mapping[str, torch.Tensor]


class MeanAveragePrecision(BuiltInMetric):
    """`map` over overlaps from 0.5 to 0.95, and `map_50` and `map_75` at one overlap each.

    It keeps every box until `compute`, since precision ranks them over the whole dataset.
    """

    scores: ClassVar[Mapping[str, Score]] = {"map": Score(), "map_50": Score(), "map_75": Score()}

    def __init__(self) -> None:
        require_extra("detection", "COCO mAP", "faster_coco_eval")
        super().__init__()

    def reset(self) -> None:
        self._images = 0
        self._predicted: list[dict[str, Any]] = []
        self._expected: list[dict[str, Any]] = []

    def update(self, predictions: Sequence[_Objects], targets: Sequence[_Objects]) -> None:
        """Take each image's `boxes` (xyxy) and `labels`, with `scores` or `iscrowd` and `area`."""
        for predicted, expected in zip(predictions, targets, strict=True):
            self._images += 1
            self._predicted += self._entries(predicted, score="scores")
            self._expected += self._entries(expected, iscrowd="iscrowd", area="area")

    def _entries(self, objects: _Objects, **fields: str) -> list[dict[str, Any]]:
        boxes = objects["boxes"].double()
        columns = {
            "bbox": torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1),
            "category_id": objects["labels"],
            **{field: objects[key] for field, key in fields.items()},
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True), image_id=self._images) for row in rows]

    def estimates(self) -> dict[str, Estimate]:
        return {}

    def compute(self) -> dict[str, float]:
        from faster_coco_eval import COCO, COCOeval_faster

        if all(entry["iscrowd"] for entry in self._expected):
            raise InputError("no example has a box, so there is nothing to score")
        scores = [0.0] * 3
        if self._predicted:
            labels = sorted({entry["category_id"] for entry in self._expected})
            truth = COCO(
                {
                    "images": [{"id": number + 1} for number in range(self._images)],
                    "categories": [{"id": label, "name": str(label)} for label in labels],
                    # An id of 0 would read as "no match".
                    "annotations": [{**e, "id": n} for n, e in enumerate(self._expected, 1)],
                }
            )
            guesses = truth.loadRes([dict(entry) for entry in self._predicted])
            evaluation = COCOeval_faster(truth, guesses, "bbox", print_function=lambda *_: None)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            scores = [100 * float(score) for score in evaluation.stats[:3]]
        return dict(zip(("map", "map_50", "map_75"), scores, strict=True))

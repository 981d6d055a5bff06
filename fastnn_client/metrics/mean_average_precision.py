"""COCO's mean average precision over boxes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from fastnn_client._errors import InputError, require_extra
from fastnn_client.metrics.base import BuiltInMetric, ClassScores, Score, classes_are_too_rare
from fastnn_client.metrics.box_matches import (
    GROUPS,
    Matches,
    Objects,
    match_boxes,
    precision_without_each_group,
)
from fastnn_client.metrics.intervals import Estimate, Floats, jackknife_bias

# Interpolation lifts precision by an amount that fades like this power of the number of images.
# The jackknife assumes a power of 1, and so sees only this part of the bias.
_BIAS_DECAY = 2 / 3


class MeanAveragePrecision(BuiltInMetric):
    """`map` over overlaps from 0.5 to 0.95, and `map_50` and `map_75` at one overlap each.

    It keeps every box until `compute`, since precision ranks them over the whole dataset.
    """

    scores: ClassVar[Mapping[str, Score]] = {"map": Score(), "map_50": Score(), "map_75": Score()}

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        require_extra("detection", "COCO mAP", "faster_coco_eval")
        super().__init__()
        self._labels = labels or ()

    def reset(self) -> None:
        self._matches: list[Matches] = []
        self._classes: list[ClassScores] | None = None
        self._predicted: list[dict[str, Any]] = []
        self._expected: list[dict[str, Any]] = []

    def update(self, predictions: Sequence[Objects], targets: Sequence[Objects]) -> None:
        """Take each image's `boxes` (xyxy) and `labels`, with `scores` or `iscrowd` and `area`."""
        for predicted, expected in zip(predictions, targets, strict=True):
            self._classes = None
            self._matches.append(match_boxes(predicted, expected))
            self._predicted += self._entries(predicted, score="scores")
            self._expected += self._entries(expected, iscrowd="iscrowd", area="area")

    def _entries(self, objects: Objects, **fields: str) -> list[dict[str, Any]]:
        boxes = objects["boxes"].double().clone()
        boxes[:, 2:] -= boxes[:, :2]  # COCO takes a corner and a size
        columns = {
            "bbox": boxes,
            "category_id": objects["labels"],
            **{field: objects[key] for field, key in fields.items()},
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        image = len(self._matches)
        return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]

    def compute(self) -> dict[str, float]:
        by_class = [one.scores for one in self.per_class()]
        return {name: fmean(own[name] for own in by_class) for name in self.scores}

    def per_class(self) -> list[ClassScores]:
        if self._classes is None:
            support = Counter(e["category_id"] for e in self._expected if not e["iscrowd"])
            if not support:
                raise InputError("no example has a box, so there is nothing to score")
            labels, names = sorted(support), dict(enumerate(self._labels))
            self._classes = [
                ClassScores(
                    label=str(names.get(label, label)),
                    support=support[label],
                    scores={name: float(score) for name, score in _by_name(own).items()},
                )
                for label, own in zip(labels, self._average_precisions(labels), strict=True)
            ]
        return self._classes

    def estimates(self) -> dict[str, Estimate]:
        if classes_are_too_rare([one.support for one in self.per_class()]):
            return {}
        values, images = self.compute(), len(self._matches)
        precisions, groups = precision_without_each_group(self._matches), min(images, GROUPS)
        estimates = {}
        for name, shifts in _by_name(precisions[:-1] - precisions[-1]).items():
            bias = jackknife_bias(shifts, groups) / _BIAS_DECAY
            estimates[name] = Estimate(values[name], "share", images, groups, shifts, bias)
        return estimates

    def _average_precisions(self, labels: list[int]) -> Floats:
        """A row for each of these classes, with its average precision at each overlap."""
        from faster_coco_eval import COCO, COCOeval_faster

        if not self._predicted:
            return np.zeros((len(labels), 10))
        truth = COCO(
            {
                "images": [{"id": number + 1} for number in range(len(self._matches))],
                "categories": [{"id": label, "name": str(label)} for label in labels],
                # An id of 0 would read as "no match".
                "annotations": [{**e, "id": n} for n, e in enumerate(self._expected, 1)],
            }
        )
        guesses = truth.loadRes([dict(entry) for entry in self._predicted])
        evaluation = COCOeval_faster(truth, guesses, "bbox", print_function=lambda *_: None)
        evaluation.evaluate()
        evaluation.accumulate()
        # The axes: overlap, recall, class, size of box (first, all) and most detections.
        precisions: Floats = 100 * evaluation.eval["precision"][:, :, :, 0, -1].mean(1).T
        return precisions


def _by_name(at_overlaps: Floats) -> dict[str, Floats]:
    """The three scores, from those at each overlap on the last axis."""
    return {
        "map": at_overlaps.mean(-1),
        "map_50": at_overlaps[..., 0],
        "map_75": at_overlaps[..., 5],
    }

"""How average precision moves when some images are left out.

COCO's evaluator gives only totals, and running it again for each group of images would take
minutes. So each image's boxes are matched once more here, by the same rules.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn_client.metrics.base import Integers, groups_of
from fastnn_client.metrics.intervals import Floats

if TYPE_CHECKING:
    import torch

Objects = Mapping[str, "torch.Tensor"]

GROUPS = 64
_OVERLAPS = np.linspace(0.5, 0.95, 10)
_FALSE, _TRUE, _IGNORED = range(3)


class Matches(NamedTuple):
    """An image's detections, best first, with each one's outcome at each overlap."""

    labels: Integers
    scores: Floats
    outcomes: NDArray[np.int8]
    expected: Integers  # the labels of the boxes to find


def match_boxes(predicted: Objects, expected: Objects) -> Matches:
    order = predicted["scores"].argsort(descending=True, stable=True)
    labels, scores = (predicted[key][order].numpy(force=True) for key in ("labels", "scores"))
    wanted = expected["labels"].numpy(force=True)
    crowd = expected["iscrowd"].bool().numpy(force=True)
    overlaps = _overlaps(predicted["boxes"][order], expected["boxes"], crowd)
    overlaps *= labels[:, None] == wanted
    in_a_crowd = overlaps[:, crowd].max(1, initial=0)[:, None] >= _OVERLAPS
    outcomes = np.where(in_a_crowd, _IGNORED, _FALSE).astype(np.int8)
    overlaps, levels = overlaps[:, ~crowd], np.arange(len(_OVERLAPS))
    free = np.ones((len(_OVERLAPS), overlaps.shape[1]))
    for detection in np.flatnonzero(overlaps.max(1, initial=0) >= _OVERLAPS[0]):
        candidates = overlaps[detection] * free
        best = candidates.argmax(1)
        found = candidates[levels, best] >= _OVERLAPS
        outcomes[detection, found] = _TRUE
        free[levels[found], best[found]] = 0
    return Matches(labels, scores, outcomes, wanted[~crowd])


def _overlaps(predicted: torch.Tensor, expected: torch.Tensor, crowd: NDArray[Any]) -> Floats:
    """Intersection over union, or over the detection's own area against a crowd."""
    ours = predicted.double().numpy(force=True)[:, None]
    theirs = expected.double().numpy(force=True)
    sides = np.minimum(ours[..., 2:], theirs[:, 2:]) - np.maximum(ours[..., :2], theirs[:, :2])
    shared = sides.clip(0).prod(-1)
    own, other = ((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (ours, theirs))
    overlaps: Floats = shared / np.where(crowd, own, own + other - shared).clip(1e-12)
    return overlaps


def precision_without_each_group(images: Sequence[Matches]) -> Floats:
    """Mean average precision at each overlap: a row without each group, then one with all."""
    labels, scores, outcomes, expected = map(np.concatenate, zip(*images, strict=True))
    of_image = groups_of(0, len(images), GROUPS)
    groups = of_image.repeat([len(image.labels) for image in images])
    expected_groups = of_image.repeat([len(image.expected) for image in images])
    order = np.argsort(-scores, kind="stable")
    labels, groups, outcomes = labels[order], groups[order], outcomes[order]
    sums, classes = np.zeros((GROUPS + 1, len(_OVERLAPS))), np.zeros(GROUPS + 1)
    for label in np.unique(expected):
        in_group = np.bincount(expected_groups[expected == label], minlength=GROUPS + 1)
        to_find, own = in_group.sum() - in_group, labels == label
        classes += to_find > 0
        own_groups = groups[own]
        for level, at_level in enumerate(outcomes[own].T):
            kept = at_level != _IGNORED
            precisions = _precisions(at_level[kept] == _TRUE, own_groups[kept])
            sums[:, level] += precisions / to_find.clip(1)
    means: Floats = 100 * sums / np.where(classes, classes, np.nan)[:, None]
    return means


def _precisions(true: NDArray[np.bool_], groups: Integers) -> Floats:
    """Without each group in turn, the sum of the interpolated precision at each true detection."""
    hits = int(true.sum())
    # Only the ranks of true detections matter, so the others are counted up to the next one.
    cells = groups * (hits + 1) + true.cumsum() - true
    ranked = np.bincount(cells, minlength=(GROUPS + 1) * (hits + 1)).reshape(GROUPS + 1, -1)
    ranked = ranked[:, :hits].cumsum(1)
    kept = groups[true] != np.arange(GROUPS + 1)[:, None]
    precision = kept.cumsum(1) / (ranked.sum(0) - ranked).clip(1)
    sums: Floats = (np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1] * kept).sum(1)
    return sums

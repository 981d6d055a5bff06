"""mAP as pycocotools computes it."""

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def reference_scores(dataset, detections):
    truth = COCO()
    truth.dataset = {"info": {}, **dataset}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(zip(("map", "map_50", "map_75"), 100 * evaluation.stats[:3], strict=True))


def coco_box(box):
    left, top, right, bottom = map(float, box)
    return [left, top, right - left, bottom - top]

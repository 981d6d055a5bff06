import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from text.serverless import scores_of
from text.tiny_checkpoints import pil_image_processor
from vision.coco_reference import coco_box, reference_scores

from fastnn_client import InputError
from fastnn_client.processors import Detection, Detections, ObjectDetectionProcessor

LABELS = ["cat", "dog", "bird"]
WIDE, TALL = Image.new("RGB", (200, 100)), Image.new("RGB", (50, 80))


@pytest.fixture
def processor():
    resizing = pil_image_processor("Detr", size={"shortest_edge": 20, "longest_edge": 100})
    return pickle.loads(pickle.dumps(ObjectDetectionProcessor(resizing, labels=LABELS)))


def decode(processor, images, **outputs):
    (batch,) = processor.process_batch(images)
    tensors = {name: torch.tensor(value) for name, value in outputs.items()}
    return processor.process_output_batch(tensors, batch)


def test_queries_become_pixels_of_each_image_in_a_padded_batch(processor):
    (batch,) = processor.process_batch([WIDE, TALL])
    assert batch["pixel_mask"].sum((1, 2)).tolist() == [20 * 40, 32 * 20]
    logits = [[0, 9.0, 0, 0], [1, 0, 0, 9]]  # a dog, and "no object"
    boxes = [[0.5, 0.5, 0.5, 0.2], [0.5, 0.5, 1, 1]]
    wide, tall = decode(processor, [WIDE, TALL], logits=[logits] * 2, pred_boxes=[boxes] * 2)
    assert [(one.label, one.box) for one in wide] == [("dog", pytest.approx((50, 40, 150, 60)))]
    assert tall.objects[0].box == pytest.approx((12.5, 32, 37.5, 48))
    assert [one.label for one in wide.below_threshold] == ["cat"]


@pytest.mark.parametrize("batch_axis", [True, False])
def test_ready_boxes_are_scaled_back_and_fillers_dropped(processor, batch_axis):
    outputs = {
        "boxes__0": [[0, 0, 4.0, 4], [10, 4, 30, 20], [0, 0, 0, 0]],
        "labels__1": [0, 2, -1],
        "scores__2": [0.25, 0.75, 0],
    }
    outputs = {name: [value] if batch_axis else value for name, value in outputs.items()}
    (found,) = decode(processor, [WIDE], **outputs)
    weak = Detection("cat", 0.25, (0, 0, 20, 20), 0)
    assert found == Detections((Detection("bird", 0.75, (50, 20, 150, 100), 2),), 200, 100, (weak,))


def test_without_an_image_processor_the_image_goes_as_it_is():
    plain = ObjectDetectionProcessor(None, labels=LABELS)
    (batch,) = plain.process_batch([Image.new("RGB", (3, 2), (255, 0, 51))])
    assert batch["pixel_values"][0, :, 1, 2].tolist() == pytest.approx([1, 0, 0.2])
    (found,) = decode(plain, [WIDE], boxes=[[[1.0, 2, 3, 4]]], labels=[[1]], scores=[[0.9]])
    assert found.objects[0].box == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"logits": [[[0.0] * 9]], "pred_boxes": [[[0.0] * 4]]}, "has 3 labels"),
        ({"logits": [[[0.0] * 4]], "pred_boxes": [[[np.nan] * 4]]}, "NaN"),
        ({"boxes": [[[0.0] * 4]], "labels": [[7]], "scores": [[1.0]]}, "unknown label 7"),
        ({"boxes": [[[0.0] * 5]], "labels": [[0]], "scores": [[1.0]]}, r"\[N, 4\]"),
        ({"other": [[1.0]]}, "'pred_boxes' or 'boxes'"),
    ],
)
def test_outputs_that_make_no_sense(processor, outputs, message):
    with pytest.raises(InputError, match=message):
        decode(processor, [WIDE], **outputs)


def test_annotations_that_make_no_sense(processor):
    for boxes, message in [([[9, 9, 2, 2]], "ends before it starts"), ([], "for 1 labels")]:
        with pytest.raises(InputError, match=message):
            processor.target({"boxes": boxes, "labels": ["cat"]})
    with pytest.raises(InputError, match="boxes are for 100 x 200 pixels"):
        list(processor.process_batch([{"image": WIDE, "boxes": [], "width": 100, "height": 200}]))


def test_drawing_leaves_the_original_and_follows_a_resize():
    found = Detections((Detection("cat", 0.9, (50, 40, 150, 90), 0),), 200, 100)
    for scale in (1, 2):
        image = WIDE.resize((200 * scale, 100 * scale))
        drawn = found.draw(image)
        assert image.getbbox() is None
        left, top, right, bottom = drawn.getbbox()
        assert (left, right, bottom) == (50 * scale, 150 * scale + 1, 90 * scale + 1)
        assert top < 40 * scale  # the label sits above
        assert drawn.getpixel((100 * scale, 65 * scale)) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(3))
def test_map_equals_pycocotools(processor, seed, capsys):
    rng = random.Random(seed)
    examples, results, annotations, detections = [], [], [], []
    for image in range(20):
        corners = [(rng.randrange(99), rng.randrange(99)) for _ in range(rng.randrange(4))]
        boxes = [[x, y, x + rng.randrange(20, 99), y + rng.randrange(20, 99)] for x, y in corners]
        labels, crowds = [rng.randrange(2) for _ in boxes], [rng.random() < 0.2 for _ in boxes]
        examples.append({"boxes": boxes, "labels": labels, "iscrowd": crowds})
        guesses = []
        for box, label, crowd in zip(boxes, labels, crowds, strict=True):
            entry = {"image_id": image, "category_id": label, "bbox": coco_box(box), "area": 1}
            annotations.append({**entry, "iscrowd": crowd, "id": len(annotations) + 1})
            for guess in rng.choices([label, label, 2], k=rng.randrange(3)):
                moved = tuple(edge + rng.randrange(-6, 7) for edge in box)
                guesses.append(Detection("", rng.randrange(1, 64) / 64, moved, guess))
                entry = {"image_id": image, "category_id": guess, "bbox": coco_box(moved)}
                detections.append({**entry, "score": guesses[-1].score})
        results.append(Detections(tuple(guesses[:1]), 200, 200, tuple(guesses[1:])))
    scores = scores_of(processor, results, examples)
    assert capsys.readouterr() == ("", "")
    images, categories = ([{"id": i} for i in range(count)] for count in (20, 3))
    dataset = {"images": images, "categories": categories, "annotations": annotations}
    assert scores == pytest.approx(reference_scores(dataset, detections))
    assert 0 < scores["map"] < scores["map_50"]


def test_map_with_nothing_found_or_nothing_to_find(processor):
    nothing = [Detections((), 9, 9)]
    assert scores_of(processor, nothing, [{"boxes": [[0, 0, 5, 5]], "labels": [0]}])["map"] == 0
    with pytest.raises(InputError, match="no example has a box"):
        scores_of(processor, nothing, [{"boxes": [], "labels": []}])


def test_errors_count_what_was_missed_and_what_was_invented(processor):
    example = {"image": "a.png", "boxes": [[0, 0, 9, 9], [20, 20, 29, 29]], "labels": ["Cat", 1]}
    cats = [Detection("cat", 0.9, (x, x, x + 9, x + 9), 0) for x in (1, 20)]
    found = Detections(tuple(cats), 30, 30)
    verdict = processor.judge(example, found, processor.target(example))
    assert (verdict.expected, verdict.predicted, verdict.error) == ("1 cat, 1 dog", "2 cat", 2)
    assert processor.same_prediction(found, Detections(tuple(cats[::-1]), 30, 30))
    assert not processor.same_prediction(found, Detections(tuple(cats[:1]), 30, 30))

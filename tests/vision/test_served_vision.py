import json

import pytest
import torch
import transformers
from cli.conftest import fastnn  # noqa: F401
from cli.serving import client_of
from PIL import Image
from server_watch import watched
from text.tiny_checkpoints import pil_image_processor
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from vision.coco_reference import coco_box, reference_scores

from fastnn_client import (
    FastNNClient,
    InputError,
    LocalTriton,
    evaluate,
    export_model,
    predict,
    read_examples,
)
from fastnn_client.processors import ImageClassificationProcessor, ObjectDetectionProcessor

RESNET, DETR = "microsoft/resnet-50", "facebook/detr-resnet-50"
LABELS = {0: "tabby, tabby cat", 1: "sea lion"}


class FindsTheBrightPatch(torch.nn.Module):
    """A detector with ready outputs: the box around what is not black, labelled by its colour."""

    def forward(self, pixel_values):
        lit = pixel_values.sum(1) > 0
        columns, rows = lit.any(1).float(), lit.any(2).float()
        left, top = columns.argmax(1), rows.argmax(1)
        boxes = torch.stack([left, top, left + columns.sum(1), top + rows.sum(1)], 1)
        scores, labels = pixel_values.amax((2, 3)).max(1)
        return boxes[:, None], labels[:, None], scores[:, None]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=LABELS
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    pil_image_processor("ConvNext", size={"shortest_edge": 32}).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoint):
    repository = tmp_path_factory.mktemp("repository")
    export_model(checkpoint, repository, name="tiny")
    export_model(
        FindsTheBrightPatch(),
        repository,
        name="patch",
        example={"pixel_values": torch.rand(2, 3, 8, 9)},
        output_names=["boxes", "labels", "scores"],
        free_axes={"pixel_values": (2, 3)},
        format="torchscript",
    )
    with watched(LocalTriton(repository)) as started:
        yield started


def pipeline(task, checkpoint):
    image_processor = AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
    return transformers.pipeline(task, checkpoint, image_processor=image_processor)


def assert_classifies_as_the_pipeline(client, checkpoint, paths):
    results = predict(client, paths, ImageClassificationProcessor.from_client(client))
    reference = pipeline("image-classification", checkpoint)([str(path) for path in paths])
    assert [result.label for result in results] == [best[0]["label"] for best in reference]
    expected = [best[0]["score"] for best in reference]
    assert [result.score for result in results] == pytest.approx(expected, abs=1e-3)
    return results


def test_a_folder_through_a_small_classifier(server, checkpoint, tmp_path):
    folder = tmp_path / "images"
    paths = [folder / name / f"{n}.png" for name in ("Sea_Lion", "tabby") for n in range(6)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + number, 50), f"hsv({30 * number},100%,90%)").save(path)

    with FastNNClient(server.grpc_url, "tiny") as client:
        results = assert_classifies_as_the_pipeline(client, checkpoint, paths)
        assert len({round(result.score, 4) for result in results}) > 6
        processor = ImageClassificationProcessor.from_client(client)
        right = sum(result.label == LABELS[n < 6] for n, result in enumerate(results))
        assert evaluate(client, folder, processor).metrics["accuracy"] == 100 * right / 12
        with pytest.raises(InputError, match="example 1: the image is in no known image format"):
            predict(client, [paths[0].read_bytes(), b"text"], processor)

    plain, by_workers = (list(processor.process_batch(folder, 4, num_workers=n)) for n in (0, 2))
    assert torch.equal(
        *(torch.cat([b["pixel_values"] for b in run]) for run in (plain, by_workers))
    )


def test_a_detector_with_ready_outputs(server, fastnn):  # noqa: F811
    examples = []
    for colour, size, box in [("red", (30, 20), (2, 3, 12, 9)), ("blue", (16, 40), (5, 20, 9, 33))]:
        image = Image.new("RGB", size)
        image.paste(colour, box)
        examples.append({"image": image, "boxes": [box], "labels": [colour]})
    processor = ObjectDetectionProcessor(None, labels=["red", "green", "blue"])
    with FastNNClient(server.http_url, "patch") as client:
        results, report = (
            predict(client, examples, processor),
            evaluate(client, examples, processor),
        )
    assert [[(one.label, one.box) for one in found] for found in results] == [
        [(example["labels"][0], example["boxes"][0])] for example in examples
    ]
    assert report.metrics == pytest.approx(dict.fromkeys(["map", "map_50", "map_75"], 100))
    examples[0]["image"].save("a.png")
    model = ["-m", "patch", "-u", server.http_url, "--task", "object-detection"]
    run = fastnn("predict", "a.png", *model, "--option", 'labels=["red", "green", "blue"]')
    line = json.loads(run.out)
    found = {"label": "red", "score": 1, "box": [2, 3, 12, 9], "label_id": 0}
    assert line == {"image": "a.png", "objects": [found], "width": 30, "height": 20}


@pytest.mark.full
def test_resnet_50_gives_the_pipelines_predictions(shared_data):
    paths = sorted(p for p in (shared_data / "images").rglob("*") if p.suffix in (".png", ".jpg"))
    with client_of(RESNET, "HTTP") as client:
        results = assert_classifies_as_the_pipeline(client, RESNET, paths)
    labels = {path.name: result.label for path, result in zip(paths, results, strict=True)}
    assert "cat" in labels["chelsea.png"]
    assert labels["Landscape_1.jpg"] == labels["Landscape_6.jpg"]


@pytest.fixture(scope="module")
def detr(shared_data):
    with client_of(DETR) as client:
        yield client


@pytest.mark.full
def test_detr_finds_the_two_cats(detr, shared_data):
    photo = shared_data / "images/coco/000000555705.jpg"
    (found,) = predict(detr, [photo], ObjectDetectionProcessor.from_client(detr))
    left, right = sorted(one.box for one in found if one.label == "cat")
    assert left[2] == pytest.approx(320, abs=20) == right[0]


@pytest.mark.full
def test_detr_map_equals_pycocotools_on_the_local_model(detr, shared_data):
    # transformers loads this checkpoint only with timm, which needs torchvision.
    from fastnn_client._export.pretrained import load_model

    path = shared_data / "images/coco/instances.json"
    processor = ObjectDetectionProcessor.from_client(detr)
    report = evaluate(detr, read_examples(path, "object-detection"), processor)

    dataset, detections = json.loads(path.read_bytes()), []
    model, prepare = load_model(DETR), AutoImageProcessor.from_pretrained(DETR, backend="pil")
    for entry in dataset["images"]:
        with Image.open(path.with_name(entry["file_name"])) as image, torch.no_grad():
            outputs = model(**prepare(image, return_tensors="pt"))
        (found,) = prepare.post_process_object_detection(outputs, 0, [image.size[::-1]])
        for box, label, score in zip(found["boxes"], found["labels"], found["scores"], strict=True):
            guess = {"category_id": int(label), "bbox": coco_box(box), "score": float(score)}
            detections.append({"image_id": entry["id"], **guess})
    assert report.examples == 5
    assert report.metrics == pytest.approx(reference_scores(dataset, detections), abs=1e-6)

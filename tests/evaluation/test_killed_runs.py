"""Every task that has scores, killed five times and resumed, ends as an unbroken run does."""

import json
import multiprocessing
import random
import signal

import numpy as np
import pytest
import torch
import transformers
from client.signatures import MODELS, write_model
from evaluation import doomed_run
from PIL import Image
from scoring.tiny_scorers import save_causal, save_ctc
from server_watch import watched
from text import tiny_checkpoints as tiny
from vision.test_served_vision import FindsTheBrightPatch

from fastnn_client import FastNNClient, LocalTriton, export_model, processors

pytestmark = pytest.mark.full

PUBLIC = [getattr(processors, name) for name in processors.__all__]
TASKS = {getattr(kind, "task", None): kind for kind in PUBLIC}
COUNT = 80
COLOURS = ["red", "green", "blue"]


def patch(n):
    image, box = Image.new("RGB", (32, 32)), (2, 3, 9 + n % 20, 12 + n % 11)
    image.paste(COLOURS[n % 3], box)
    return {"image": image, "boxes": [(2, 3, 12, 16)], "labels": [COLOURS[n % 2]], "label": n % 2}


def words(n):
    return tiny.sentence(2 + n % 9, n)


EXAMPLES = {
    "question-answering": lambda n: {"question": "who", "context": words(n), "answers": ["anna"]},
    "text-classification": lambda n: {"text": words(n), "label": n % 3},
    "token-classification": lambda n: {
        "tokens": words(n).split(),
        "tags": random.Random(n).choices(tiny.TAGS, k=2 + n % 9),
    },
    "embedding": lambda n: {"text": words(n), "text_pair": words(n + 1), "label": n % 5},
    "reranking": lambda n: {
        "query": words(n),
        "candidates": [words(n + 1), words(n + 2), words(n + 3)],
        "grades": [n % 3, 1, 0],
    },
    "retrieval": lambda n: {"_id": f"q{n}", "text": words(n)},
    "image-classification": patch,
    "object-detection": patch,
    "text-generation": lambda n: {"prompt": words(n), "reference": words(n - n % 2)},
    "language-modeling": lambda n: {"text": words(n)},
    "speech-recognition": lambda n: {
        "audio": {"array": np.random.default_rng(n).normal(0, 0.1, 3200), "sampling_rate": 16000},
        "text": "a b",
    },
}
MODEL_OF = {"text-generation": "vllm", "retrieval": "embedding"}


def as_collection(queries, folder):
    corpus = [{"_id": f"d{n}", "text": words(n + COUNT)} for n in range(20)]
    (folder / "qrels").mkdir(parents=True)
    for name, lines in ("queries", queries), ("corpus", corpus):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in lines))
    grades = "".join(f"q{n}\td{n % 20}\t1\n" for n in range(COUNT))
    (folder / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{grades}")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    repository = folder / "repository"
    for task, kind, labels in [
        ("question-answering", "BertForQuestionAnswering", None),
        ("text-classification", "BertForSequenceClassification", tiny.SENTIMENTS),
        ("token-classification", "BertForTokenClassification", tiny.TAGS),
        ("embedding", "BertModel", None),
        ("reranking", "BertForSequenceClassification", ["score"]),
    ]:
        tiny.save_checkpoint(folder / task, kind, labels)
        export_model(folder / task, repository, format="torchscript")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(
        folder / "image-classification"
    )
    resizer = tiny.pil_image_processor("ConvNext", size={"shortest_edge": 32})
    resizer.save_pretrained(folder / "image-classification")
    save_causal(folder / "language-modeling")
    save_ctc(folder / "speech-recognition")
    for task in ("image-classification", "language-modeling", "speech-recognition"):
        export_model(folder / task, repository, task=task)
    export_model(
        FindsTheBrightPatch(),
        repository,
        name="object-detection",
        example={"pixel_values": torch.rand(2, 3, 32, 32)},
        output_names=["boxes", "labels", "scores"],
        format="torchscript",
    )
    write_model(repository, "vllm", *MODELS["vllm"])
    with watched(LocalTriton(repository)) as started:
        yield started


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {None, "text-to-speech"}))
def test_five_kills_change_nothing(server, tmp_path, task):
    client = FastNNClient(server.grpc_url, MODEL_OF.get(task, task))
    if task == "object-detection":
        processor = processors.ObjectDetectionProcessor(None, labels=COLOURS)
    else:
        processor = TASKS[task].from_client(client)
    examples, path = list(map(EXAMPLES[task], range(COUNT))), tmp_path / "killed.jsonl"
    if task == "retrieval":
        examples = as_collection(examples, tmp_path / "collection")
    whole = doomed_run.run(client, examples, processor, tmp_path / "whole.jsonl")

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fastnn_client.processors", "grpc", "transformers.modeling_utils"]
    )
    content = (tmp_path / "whole.jsonl").read_bytes()
    for size in sorted(random.Random(task).sample(range(1, len(content)), 5)):
        child = context.Process(
            target=doomed_run.run, args=(client, examples, processor, path, size)
        )
        child.start()
        child.join()
        assert (child.exitcode, path.stat().st_size) == (-signal.SIGXFSZ, size)
    resumed = doomed_run.run(client, examples, processor, path)
    assert 0 < resumed.resumed < COUNT
    assert (resumed.metrics, resumed.intervals) == (whole.metrics, whole.intervals)
    assert resumed.worst_errors == whole.worst_errors
    assert path.read_bytes() == content

"""The runs whose unfinished files lie in samples/, in a folder for each release that wrote them.

To add a release's, run this from tests/ with that release's Python: `python -m stored.runs`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image
from stored import made_up, toys
from stored.made_up import NUMBERS, examples
from torch.utils.data import DataLoader, TensorDataset

import fastnn_client
from fastnn_client import FastNNClient, LocalTriton, evaluate, processors, read_examples

SAMPLES = Path(__file__).with_name("samples")
SAVED = 4  # of the eight examples


@dataclass(frozen=True)
class Evaluation:
    """A call of `evaluate`. `data` makes the examples, and `build` the processor from a client."""

    model: str
    build: Callable
    data: Callable | None = None
    version: int = 1
    options: dict = field(default_factory=dict)

    def run(self, connect, part=slice(None), options=(), **keywords):
        client = connect(self.model, self.version)
        data = self.data() if self.data else examples(self.model)
        if part != slice(None):
            data = _part(data, part)
        processor = self.build(client, **{**self.options, **dict(options)})
        return evaluate(client, data, processor, progress=False, **keywords)


def _part(data, part):
    if isinstance(data, datasets.Dataset):
        return data.select(NUMBERS[part])
    if isinstance(data, DataLoader):
        return DataLoader([data.dataset[number] for number in NUMBERS[part]], data.batch_size)
    return list(data)[part]


def served(model, kind, data=None, **options):
    """A run whose processor has the export's own tokenizer and labels."""
    return Evaluation(model, getattr(processors, kind).from_client, data, options=options)


def by_hand(model, kind, data=None, version=1, **options):
    """A run whose processor, if it has one, comes from its constructor."""
    return Evaluation(model, lambda client, **given: kind and kind(**given), data, version, options)


class Corner:
    """An image processor. The settings of transformers' own change from release to release."""

    def __call__(self, image, return_tensors=None):
        pictures = image if isinstance(image, list) else [image]
        corners = np.float32([np.asarray(one)[:4, :4] for one in pictures])
        return {"pixel_values": corners.transpose(0, 3, 1, 2) / 255}

    def to_dict(self):
        return {"size": {"height": 4, "width": 4}, "image_mean": (0.5, 0.5), "do_resize": True}


def changed(model, **makers):
    """A function that gives the toy's examples with more keys, or with other values."""
    return lambda: [
        {**example, **{key: make(number) for key, make in makers.items()}}
        for number, example in enumerate(examples(model))
    ]


def with_class_labels(model, key, names):
    def make():
        feature = datasets.ClassLabel(names=names)
        data = datasets.Dataset.from_list(examples(model))
        feature = datasets.List(feature) if key == "tags" else feature
        features = datasets.Features({**data.features, key: feature})
        return datasets.Dataset.from_list(examples(model), features)

    return make


def tokenized():
    encoded = toys.tokenizer()([made_up.text(number) for number in NUMBERS]).input_ids
    return [{"input_ids": ids, "labels": number % 3} for number, ids in enumerate(encoded)]


def loader_of_dicts():
    rows = [
        {"input_ids": torch.arange(4) * n, "attention_mask": torch.ones(4).long(), "labels": n % 3}
        for n in NUMBERS
    ]
    return DataLoader(rows, 2)


def loader_of_large_pairs():
    pictures = np.float32([made_up.pixels(number, 128) for number in NUMBERS]) / 256
    pictures = torch.from_numpy(pictures.transpose(0, 3, 1, 2).copy())
    return DataLoader(TensorDataset(pictures, torch.arange(8) % 3), 2)


classes = partial(served, "classifier", "TextClassificationProcessor")
tags = partial(served, "tagger", "TokenClassificationProcessor")
speech = partial(served, "listener", "SpeechRecognitionProcessor")
pictures = partial(by_hand, "viewer", processors.ImageClassificationProcessor, labels=toys.CLASSES)
boxes = partial(by_hand, "detector", processors.ObjectDetectionProcessor, labels=toys.CLASSES)

# "Large" is over 65,536 values, of which release 0.2.0 read only some for a digest.
EVALUATIONS = {
    "classes": classes(),
    "classes-cut": classes(max_length=6, pad_widths=[8]),
    "classes-several": classes(problem_type="multi_label_classification", threshold=0.7),
    "classes-csv": classes(lambda: read_examples("reviews.csv", "text-classification")),
    "classes-dataset": classes(with_class_labels("classifier", "label", toys.CLASSES[::-1])),
    "classes-by-hand": by_hand(
        "classifier",
        partial(processors.TextClassificationProcessor, toys.tokenizer()),
        changed("classifier", source=lambda n: f"a.csv:{n}", id=int),
        labels=toys.CLASSES,
    ),
    "tags": tags(max_length=7, overlap=1),
    "tags-dataset": tags(with_class_labels("tagger", "tags", toys.TAGS[::-1])),
    "answers": served(
        "answerer", "QuestionAnsweringProcessor", max_length=12, max_answer_length=2, n_best=2
    ),
    "embeddings": served(
        "embedder", "EmbeddingProcessor", truncate_dim=3, pooling="weightedmean", prompt="who "
    ),
    "embeddings-plain": served("embedder", "EmbeddingProcessor"),
    "perplexity": served("predictor", "LanguageModelingProcessor", max_length=5, overlap=2),
    "generation": served(
        "writer", "TextGenerationProcessor", max_tokens=6, template="who {source}", stop="film"
    ),
    "speech-english": speech(),
    "speech": speech(language="de"),
    "speech-large": speech(
        changed("listener", audio=lambda n: (made_up.samples(n, 72_000), 16_000)), normalizer=False
    ),
    "pictures": pictures(image_processor=Corner()),
    "pictures-folder": pictures(lambda: read_examples("pictures", "image-classification")),
    "pictures-pil": pictures(changed("viewer", image=lambda n: Image.fromarray(made_up.pixels(n)))),
    "pictures-large": pictures(changed("viewer", image=lambda n: made_up.pixels(n, 160))),
    "boxes": boxes(version=3, threshold=0.75),
    "tokenized": served("classifier", "TokenizedProcessor", tokenized, max_length=6),
    "tokenized-by-hand": by_hand("classifier", processors.TokenizedProcessor, tokenized),
    "loader": by_hand("classifier", None, loader_of_dicts),
    "loader-large": by_hand("viewer", None, loader_of_large_pairs),
    "own": by_hand(
        "classifier",
        made_up.Lengths,
        changed(
            "classifier",
            note=lambda n: "é",
            ids=lambda n: [n, 2**40],
            share=lambda n: n / 2,
            pixels=lambda n: torch.full((2, 2), n / 4),
        ),
        repeat=2,
        offset=1,
        text_key="text",
    ),
}


@dataclass(frozen=True)
class Command:
    """A run of `fastnn eval` or `fastnn predict`. Its file has the name of its entry below."""

    verb: str
    data: str
    model: str
    flags: tuple = ()
    keep: tuple = ()
    version: int = 1

    def arguments(self, url, verb=None):
        model = "--url", url, "--model", self.model, "--model-version", str(self.version)
        return [verb or self.verb, self.data, *model, *self.flags]

    def writing(self, url, name):
        flag = "--predictions" if self.verb == "eval" else "--output"
        return [*self.arguments(url), *(f"--keep={column}" for column in self.keep), flag, name]


DETECTION = "--task=object-detection", '--option=labels=["cat", "dog", "bird"]'
COMMANDS = {
    "eval-classes.jsonl": Command("eval", "reviews.csv", "classifier", ("--option=max_length=6",)),
    "eval-answers.jsonl.gz": Command("eval", "answerer.jsonl", "answerer", ("--option=n_best=1",)),
    "eval-generation.jsonl": Command(
        "eval", "writer.jsonl", "writer", ("--task=text-generation", "--option=template={source}")
    ),
    "predict-classes.jsonl": Command(
        "predict", "reviews.csv", "classifier", ("--option=max_length=6",), ("place", "score")
    ),
    "predict-tags.jsonl.gz": Command("predict", "tagger.jsonl", "tagger"),
    "predict-vectors.npy": Command(
        "predict", "reviews.csv", "embedder", ("--option=pooling=max",), ("place",)
    ),
    "predict-classes.parquet": Command("predict", "reviews.csv", "classifier", keep=("place",)),
    "predict-answers.jsonl": Command("predict", "answerer.jsonl", "answerer"),
    "predict-perplexity.jsonl": Command("predict", "predictor.jsonl", "predictor"),
    "predict-speech.jsonl": Command("predict", "listener.jsonl", "listener"),
    "predict-boxes.jsonl": Command("predict", "pictures", "detector", DETECTION, version=3),
}


def write_samples(url, folder):
    def connect(model, version):
        return FastNNClient(url, model, version)

    for name, evaluation in EVALUATIONS.items():
        evaluation.run(connect, predictions=(path := Path(f"{name}.jsonl")))
        # As after SIGKILL: part of a line, and for a loader part of a batch.
        lines, whole = path.read_bytes().splitlines(keepends=True), SAVED + ("loader" in name)
        (folder / path).write_bytes(b"".join(lines[:whole]) + lines[whole][:20])
    for output, command in COMMANDS.items():
        # A run that is stopped leaves only these lines of a Parquet file.
        name = output.replace(".parquet", ".parquet.partial.jsonl")
        arguments = [*command.writing(url, name), f"--limit={SAVED}"]
        subprocess.run([sys.executable, "-m", "fastnn_client", *arguments], check=True)
        for path in Path().glob(f"{name}*"):
            shutil.copy(path, folder)


if __name__ == "__main__":
    (release := SAMPLES.absolute() / fastnn_client.__version__).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        made_up.write_files(scratch)
        toys.write_toys(Path(scratch, "toys"))
        with LocalTriton("toys") as server:
            write_samples(server.grpc_url, release)

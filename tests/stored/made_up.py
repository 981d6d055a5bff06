"""Eight labelled examples for each toy, and their files.

The samples hold digests of these, so change nothing that exists: add to it.
"""

import csv
import json
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from stored.toys import CLASSES, TAGS, WORDS

from fastnn_client.processors import Processor

NUMBERS = range(8)
SAID = ["mister", "grey", "is", "20", "in", "Paris,", "The", "color"]


def text(number, words=None):
    places = range(words or 3 + number)
    return " ".join(WORDS[(5 * number + place * (place + number + 1)) % 12] for place in places)


def pixels(number, side=4):
    values = np.arange(side * side * 3).reshape(side, side, 3) % 7
    return (values + 29 * number).astype(np.uint8)


def samples(number, length=800):
    return (np.arange(length + 100 * number) % 50 * 100).astype(np.int16)


def picture(number):
    """A file's name. Each class has a folder."""
    return f"pictures/{CLASSES[number % 3]}/{number}.ppm"


_EXAMPLE = {
    "classifier": lambda n: {"text": text(n), "label": CLASSES[n % 3]},
    "tagger": lambda n: {
        "tokens": text(n).split(),
        "tags": [TAGS[(n + place) % 2] for place in range(3 + n)],
    },
    "answerer": lambda n: {
        "question": "who works",
        "context": text(n, 12),
        "answers": [text(n, 12).split()[n]],
    },
    "embedder": lambda n: {"text": text(n), "text_pair": text(n + 1), "label": n * 3 % 8 / 2},
    "predictor": lambda n: {"text": text(n)},
    "viewer": lambda n: {"image": picture(n), "label": CLASSES[n % 3]},
    "detector": lambda n: {
        "image": picture(n),
        "boxes": [[0, 0, 3, 3]],
        "labels": [CLASSES[n % 3]],
    },
    "listener": lambda n: {"audio": f"{n}.wav", "text": " ".join((SAID * 2)[n : n + 4])},
    "writer": lambda n: {"source": text(n, 9), "reference": text(n, 5)},
}


def examples(model):
    """They name their pictures and clips by the paths that `write_files` gives them."""
    return list(map(_EXAMPLE[model], NUMBERS))


def write_files(folder):
    """Pictures, clips, MODEL.jsonl for each toy, and reviews.csv. No codec shapes their bytes."""
    for number in NUMBERS:
        (path := Path(folder, picture(number))).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P6 4 4 255\n" + pixels(number).tobytes())
        with wave.open(str(Path(folder, f"{number}.wav")), "wb") as clip:
            clip.setparams((1, 2, 16_000, 0, "NONE", ""))
            clip.writeframes(samples(number).tobytes())
    for model in _EXAMPLE:
        lines = (json.dumps(example) + "\n" for example in examples(model))
        Path(folder, f"{model}.jsonl").write_text("".join(lines))
    with Path(folder, "reviews.csv").open("w", newline="", encoding="utf-8") as file:
        rows = ((f"r{n}", text(n), CLASSES[n % 3], f"café {n}", n / 4) for n in NUMBERS)
        csv.writer(file).writerows([("id", "text", "label", "place", "score"), *rows])


@dataclass(frozen=True)
class Guess:
    best: int
    logits: tuple


class MeanGuess:
    def __init__(self):
        self.logits = []

    def update(self, results, targets):
        self.logits += [result.logits[result.best] for result in results]

    def compute(self):
        return sum(self.logits) / len(self.logits)


class Lengths(Processor):
    """A user's processor for `classifier`. Only its first option is an attribute by that name."""

    pad_values = {"input_ids": 0, "attention_mask": 0}  # noqa: RUF012

    def __init__(self, repeat: int = 1, offset: int = 0, text_key: str = "label"):
        self.repeat, self.added, self.text_key = repeat, offset, text_key

    def encode(self, example):
        ids = [len(word) + self.added for word in example[self.text_key].split()] * self.repeat
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def decode(self, outputs, rows):
        logits = outputs[0]["logits"]
        return Guess(int(logits.argmax()), tuple(logits.tolist()))

    def default_metrics(self):
        return {"mean": MeanGuess()}

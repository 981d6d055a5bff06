"""Whole runs against servers that are faster than the client, beside an expert's scripts."""

import csv
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tuned_scripts
from benchmarks.clients import ByHand
from benchmarks.distance import far_away
from benchmarks.measuring import Contender, Noted, Operation, Results, race
from benchmarks.texts import questions, sentences
from benchmarks.transfers import MODELS

CHECKPOINTS = {
    "BERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "RoBERTa": "FacebookAI/roberta-base",
}

_CHECKPOINT = CHECKPOINTS["BERT"]
_SERVERS = {"free": ("free", 0), "sleeping": ("sleeping", 0), "distant": ("sleeping", 0.02)}
_GRID = (1024, 4096, 16384), (2, 8, 32)
_CPU_GRID = (256, 1024, 4096), (1, 2, 4)


def load_tokenizer(kind: str = "BERT") -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(CHECKPOINTS[kind])


def _warm(run: Callable[[Any], Any], data: Any) -> Operation:
    run(data[:64])  # imports and connections are no part of the work
    return lambda: run(data)


def _predictor(url: str, model: str, processor: Any, **pacing: Any) -> Callable[[Any], list[Any]]:
    from fastnn_client import FastNNClient, predict

    return partial(predict, FastNNClient(url, model), processor=processor, progress=False, **pacing)


def _classifier(url: str, model: str, kind: str = "BERT", **pacing: Any) -> Callable[[Any], Any]:
    from fastnn_client.processors import TextClassificationProcessor

    processor = TextClassificationProcessor(load_tokenizer(kind), labels=["0", "1"])
    run = _predictor(url, model, processor, **pacing)
    return lambda texts: [np.array([result.label == "1" for result in run(texts)], np.int64)]


def _our_texts(url: str, model: str, kind: str, count: int | None = None) -> Operation:
    return _warm(_classifier(url, model, kind), sentences()[:count])


def _their_texts(url: str, model: str, kind: str) -> Operation:
    run = partial(tuned_scripts.classify, ByHand(url, model), load_tokenizer(kind))
    return _warm(lambda texts: [run(texts)], sentences())


def _best_of_grid(url: str, model: str, count: int | None, grid: Any) -> Operation:
    """Each setting runs once on a fifth of the texts, and the quickest then takes its turns."""
    texts, trials = sentences()[:count], []
    for tokens, concurrency in product(*grid):
        run = _classifier(url, model, batch_tokens=tokens, concurrency=concurrency)
        trial, began = _warm(run, texts[: len(texts) // 5]), time.perf_counter()
        trial()
        trials.append((time.perf_counter() - began, tokens, concurrency, run))
    _, tokens, concurrency, run = min(trials, key=lambda trial: trial[0])
    return lambda: Noted(run(texts), {"batch_tokens": tokens, "concurrency": concurrency})


@contextmanager
def served(model: str, distance: float = 0) -> Iterator[str]:
    from fastnn_client import LocalTriton

    with ExitStack() as stack:
        url = stack.enter_context(LocalTriton(MODELS, models=[model])).grpc_url
        yield stack.enter_context(far_away(url, distance)) if distance else url


def _race(contenders: Mapping[str, Contender], rounds: int) -> Results:
    return race(contenders, rounds=rounds, repeats=1, answer=None)


def _texts(model: str, distance: float, kind: str, rounds: int) -> Results:
    with served(model, distance) as url:
        contenders = {
            "ours": partial(_our_texts, url, model, kind),
            "an expert's script": partial(_their_texts, url, model, kind),
        }
        if kind == "BERT":
            contenders["the best of a grid"] = partial(_best_of_grid, url, model, None, _GRID)
        return _race(contenders, rounds)


def _texts_on_the_cpu(rounds: int) -> Results:
    from fastnn_client._serving.resolve import serve_model

    with serve_model(_CHECKPOINT) as (server, model):
        contenders = {
            "ours": partial(_our_texts, server.grpc_url, model, "BERT", 1000),
            "the best of a grid": partial(_best_of_grid, server.grpc_url, model, 1000, _CPU_GRID),
        }
        return _race(contenders, rounds)


def _tokenized(ours: bool, url: str, model: str) -> Operation:
    from datasets import Dataset

    from fastnn_client import FastNNClient, evaluate
    from fastnn_client.processors import TokenizedProcessor

    tokenizer, client, hand = load_tokenizer(), FastNNClient(url, model), ByHand(url, model)
    encoded = tokenizer(sentences(), return_token_type_ids=False)
    dataset = Dataset.from_dict({**encoded, "labels": [n % 2 for n in range(len(sentences()))]})

    def run(data: Any) -> dict[str, float]:
        if not ours:
            return {"accuracy": tuned_scripts.accuracy(hand, tokenizer, data)}
        report = evaluate(client, data, TokenizedProcessor(), progress=False)
        return {"accuracy": report.metrics["accuracy"]}

    run(dataset.select(range(64)))
    return lambda: run(dataset)


def _tagging(ours: bool, url: str, model: str) -> Operation:
    from fastnn_client.processors import TokenClassificationProcessor

    tokenizer, hand = load_tokenizer(), ByHand(url, model)
    tag = _predictor(
        url, model, TokenClassificationProcessor(tokenizer, labels=["O", "B-X", "I-X"])
    )

    def run(texts: list[str]) -> list[Any]:
        if ours:
            return [[entity.end for result in tag(texts) for entity in result.entities]]
        return [[entity[2] for own in tuned_scripts.tag(hand, tokenizer, texts) for entity in own]]

    return _warm(run, sentences()[::2])


def _embeddings(ours: bool, url: str, model: str) -> Operation:
    from fastnn_client.processors import EmbeddingProcessor

    tokenizer, hand = load_tokenizer(), ByHand(url, model)
    embed = _predictor(url, model, EmbeddingProcessor(tokenizer))

    def run(texts: list[str]) -> list[Any]:
        if ours:
            return [[result.vector.numpy()[0] > 0 for result in embed(texts)]]
        return [tuned_scripts.embed(hand, tokenizer, texts)[:, 0] > 0]

    return _warm(run, sentences())


def _answers(ours: bool, url: str, model: str) -> Operation:
    from fastnn_client.processors import QuestionAnsweringProcessor

    tokenizer, hand = load_tokenizer(), ByHand(url, model)
    answer = _predictor(url, model, QuestionAnsweringProcessor(tokenizer))

    def run(pairs: list[tuple[str, str]]) -> list[Any]:
        if ours:
            texts = [result.text for result in answer(pairs)]
        else:
            texts = [text for text, _ in tuned_scripts.answer(hand, tokenizer, pairs)]
        return [np.array(texts, object)]

    return _warm(run, questions())


def _images(ours: bool, url: str, model: str) -> Operation:
    from PIL import Image
    from transformers import ViTImageProcessorPil

    from fastnn_client.processors import ImageClassificationProcessor

    folder, chance = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    paths = [f"{folder.name}/{number}.jpg" for number in range(50)]
    for path in paths:
        Image.fromarray(chance.integers(0, 256, (38, 50, 3), "u1")).resize((500, 375)).save(path)
    resizer, hand = ViTImageProcessorPil(), ByHand(url, model)
    labels = list(map(str, range(10)))
    classify = _predictor(url, model, ImageClassificationProcessor(resizer, labels=labels))

    def run(own: list[str], keep: object = folder) -> list[Any]:
        if ours:
            return [[int(result.label) for result in classify(own)]]
        return [tuned_scripts.classify_images(hand, resizer, own)]

    return _warm(run, paths * 16)


def _csv(ours: bool, url: str, model: str) -> Operation:
    from fastnn_client import FastNNClient, evaluate
    from fastnn_client._cli.app import app
    from fastnn_client.processors import TextClassificationProcessor

    labels, folder = ["NEGATIVE", "POSITIVE"], tempfile.TemporaryDirectory()
    rows = [{"text": text, "label": labels[len(text) % 2]} for text in sentences()]
    path = Path(folder.name, "rows.csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *(row.values() for row in rows)])
    client = FastNNClient(url, model)
    processor = TextClassificationProcessor.from_pretrained(_CHECKPOINT)
    command = ["eval", str(path), "-m", model, "-u", url, "--checkpoint", _CHECKPOINT, "--json"]

    def run(count: int, keep: object = folder) -> Any:
        if not ours:
            return evaluate(client, rows[:count], processor, progress=False).metrics
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
            app([*command, "--limit", str(count)], standalone_mode=False)
        return json.loads(printed.getvalue())["metrics"]

    run(64)
    return partial(run, len(rows))


def _pair(
    work: Any, model: str, rounds: int, names: Any = ("ours", "an expert's script")
) -> Results:
    with served(model) as url:
        return _race({name: partial(work, name == names[0], url, model) for name in names}, rounds)


WORKS: dict[str, Callable[[int], Results]] = {
    **{
        f"texts_{server}_{kind.lower()}": partial(_texts, *place, kind)
        for server, place in _SERVERS.items()
        for kind in CHECKPOINTS
    },
    "texts_cpu": _texts_on_the_cpu,
    "tokenized": partial(_pair, _tokenized, "sleeping", names=("ours", "a DataLoader")),
    "tagging": partial(_pair, _tagging, "tagger"),
    "embeddings": partial(_pair, _embeddings, "embedder"),
    "answers": partial(_pair, _answers, "answerer"),
    "images": partial(_pair, _images, "viewer"),
    "csv": partial(_pair, _csv, "sleeping", names=("fastnn eval", "in memory")),
}

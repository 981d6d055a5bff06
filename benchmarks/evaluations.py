"""Whole evaluations: a real model on real questions, and the same job at two sizes."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.clients import ByHand
from benchmarks.measuring import Noted, Operation, Results, race
from benchmarks.transfers import MODELS
from fastnn_client import LocalTriton

_MODEL = "distilbert-squad"
_CHECKPOINT = "distilbert/distilbert-base-cased-distilled-squad"
_FEW_TEXTS = 30_000


def questions(rounds: int, path: Path, every: int) -> Results:
    from fastnn_client import read_examples

    examples = list(read_examples(path, "question-answering"))[::every]
    with LocalTriton(models=[_MODEL]) as server:
        contenders = {
            "ours, gRPC": partial(_evaluate, server.grpc_url, examples),
            "tritonclient, gRPC": partial(_by_hand, server.grpc_url, examples, width=None),
            "FastNN's recipe": partial(_by_hand, server.http_url, examples, width=512),
        }
        return race(contenders, rounds=rounds, repeats=1, answer=None)


def growth(rounds: int) -> Results:
    with LocalTriton(MODELS, models=["parity"]) as server:
        sizes = (_FEW_TEXTS, 10 * _FEW_TEXTS)
        contenders = {f"{n:,} texts": partial(_classify, server.http_url, n) for n in sizes}
        return race(contenders, rounds=rounds, repeats=1, answer={"accuracy": 100.0, "f1": 100.0})


def _timing_the_server(url: str, score: Operation) -> Operation:
    from fastnn_client import FastNNClient

    client = FastNNClient(url, _MODEL)
    ones = torch.ones(4, 384)
    list(client.map([(ones, ones)] * 4))  # or the first contender would warm the model for all

    def computing() -> float:
        """Seconds so far, as the mean over the model's instances."""
        batches = (batch for entry in client.server.statistics() for batch in entry["batch_stats"])
        nanoseconds = sum(int(batch["compute_infer"]["ns"]) for batch in batches)
        return nanoseconds / 1e9 / client.spec.instances

    def run() -> Noted:
        before, started = computing(), time.perf_counter()
        scores = score()
        seconds = time.perf_counter() - started
        return Noted(scores, {"server busy": (computing() - before) / seconds, **scores})

    return run


def _evaluate(url: str, examples: list[Any]) -> Operation:
    from fastnn_client import FastNNClient, evaluate
    from fastnn_client.processors import QuestionAnsweringProcessor

    client = FastNNClient(url, _MODEL)
    processor = QuestionAnsweringProcessor.from_pretrained(_CHECKPOINT)
    return _timing_the_server(
        url, lambda: evaluate(client, examples, processor, progress=False).metrics
    )


def _by_hand(url: str, examples: list[Any], width: int | None) -> Operation:
    """Batches of 8, one at a time: padded to `width` and sent as JSON, or padded per batch."""
    from fastnn_client.processors import QuestionAnsweringProcessor

    client = ByHand(url, _MODEL, binary=width is None)
    processor = QuestionAnsweringProcessor.from_pretrained(_CHECKPOINT)

    def score() -> Any:
        answers = []
        for batch in processor.process_batch(examples, mini_batch_size=8):
            length = batch["input_ids"].shape[1]
            padding = ((0, 0), (0, (width or length) - length))
            inputs = {
                name: np.pad(batch[name], padding) for name in ("input_ids", "attention_mask")
            }
            logits = (torch.tensor(array[:, :length]) for array in client.request(inputs))
            outputs = dict(zip(client.names, logits, strict=True))
            answers += processor.process_output_batch(outputs, batch)
        (metric,) = processor.default_metrics().values()
        metric.update(*processor.metric_inputs(answers, [processor.target(e) for e in examples]))
        return metric.compute()

    return _timing_the_server(url, score)


def _classify(url: str, count: int) -> Operation:
    from transformers import AutoTokenizer

    from fastnn_client import FastNNClient, evaluate
    from fastnn_client.processors import TextClassificationProcessor

    client, tokenizer = FastNNClient(url, "parity"), AutoTokenizer.from_pretrained(_CHECKPOINT)
    processor = TextClassificationProcessor(tokenizer, labels=["even", "odd"])

    def texts(count: int) -> Iterator[dict[str, Any]]:
        for number in range(count):
            words = 1 + number * 7 % 41
            yield {"text": "word " * words, "label": words % 2}

    evaluate(client, texts(100), processor, progress=False)  # imports are no part of the work
    return lambda: evaluate(client, texts(count), processor, progress=False).metrics

"""Evaluate DistilBERT through a local Triton, and show some of its answers."""

from itertools import islice
from pathlib import Path

from fastnn_client import FastNNClient, LocalTriton, evaluate, predict, read_examples
from fastnn_client.processors import QuestionAnsweringProcessor

examples = read_examples(Path(__file__).parent / "data/questions.json", "question-answering")

with (
    LocalTriton(models=["distilbert-squad"]) as triton,
    FastNNClient(triton.grpc_url, "distilbert-squad") as client,
):
    processor = QuestionAnsweringProcessor.from_client(client)
    some = list(islice(examples, 0, None, 4))
    for example, answer in zip(some, predict(client, some, processor, progress=False), strict=True):
        print(f"{example['question']}\n    {answer.text}  ({answer.score:.0%} sure)")
    print()
    print(evaluate(client, examples, processor))

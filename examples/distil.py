"""Train a tiny student on the answers of a served teacher, here a sentiment classifier.

`teacher.map` keeps requests in flight, so the teacher works on the next batches while the student
takes its step.
"""

import argparse
import random
from contextlib import ExitStack
from itertools import product, tee
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn import functional

from fastnn_client import FastNNClient, LocalTriton, export_model
from fastnn_client.processors import TextClassificationProcessor

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEMPERATURE = 2.0


class Student(torch.nn.Module):
    """The mean of one learnt vector for each token."""

    def __init__(self, vocabulary: int, labels: int) -> None:
        super().__init__()
        self.votes = torch.nn.Parameter(torch.zeros(vocabulary, labels))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        mask = attention_mask[..., None]
        return (self.votes[input_ids] * mask).sum(1) / mask.sum(1)


def sample_texts() -> list[str]:
    subjects = ["The film", "Her new album", "Our dinner", "The last chapter", "This hotel"]
    verbs = ["was", "seemed", "turned out", "felt"]
    verdicts = ["wonderful", "dull", "a delight", "a mess", "moving", "clumsy", "fresh", "stale"]
    return [f"{' '.join(words)}." for words in product(subjects, verbs, verdicts)]


def distil(teacher: FastNNClient, texts: list[str], epochs: int) -> Student:
    processor = TextClassificationProcessor.from_client(teacher)
    student = Student(len(processor.tokenizer), len(processor.labels))
    optimizer = torch.optim.Adam(student.parameters(), lr=0.5)
    shuffler = random.Random(0)
    for epoch in range(1, epochs + 1):
        shuffler.shuffle(texts)
        # One pass over the loader feeds both. `tee` holds the few batches that are in flight.
        to_teacher, to_student = tee(processor.process_batch(texts, mini_batch_size=16))
        losses = []
        for taught, batch in zip(teacher.map(to_teacher), to_student, strict=True):
            logits = student(batch["input_ids"], batch["attention_mask"])
            loss = functional.kl_div(
                (logits / TEMPERATURE).log_softmax(-1),
                (taught.logits / TEMPERATURE).softmax(-1),
                reduction="batchmean",
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
    return student


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="?", type=Path, help="a text on each line; else a sample")
    parser.add_argument("--url", help="a running Triton; else one is started")
    parser.add_argument("--model", default="teacher", help="an exported text classifier there")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    texts = args.texts.read_text(encoding="utf-8").splitlines() if args.texts else sample_texts()
    with ExitStack() as stack:
        if args.url is None:
            repository = stack.enter_context(TemporaryDirectory())
            export_model(TEACHER, repository, name=args.model)
            args.url = stack.enter_context(LocalTriton(repository)).grpc_url
        distil(stack.enter_context(FastNNClient(args.url, args.model)), texts, args.epochs)


if __name__ == "__main__":
    main()

import json
import random

import pytest
from cli.conftest import fastnn  # noqa: F401
from sentence_transformers import SentenceTransformer
from server_watch import watched
from text import tiny_checkpoints as tiny

from fastnn_client import FastNNClient, LocalTriton, export_model

PROMPTS = {"query": "anna ", "document": "bob works "}


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """An embedder with prompts and a dot product, another by cosine, and a cross-encoder."""
    folder = tmp_path_factory.mktemp("search")
    for seed, (name, similarity) in enumerate({"embedder": "dot", "other": "cosine"}.items()):
        tiny.save_checkpoint(folder / "base", "BertModel", seed=seed)
        options = {"prompts": PROMPTS, "similarity_fn_name": similarity, "device": "cpu"}
        SentenceTransformer(str(folder / "base"), **options).save(str(folder / name))
    tiny.save_checkpoint(folder / "reranker", "BertForSequenceClassification", ["LABEL_0"])
    return folder


@pytest.fixture(scope="package")
def server(folder):
    for name in "embedder", "other", "reranker":
        export_model(folder / name, folder / "models", format="torchscript")
    with watched(LocalTriton(folder / "models")) as server:
        yield server


@pytest.fixture(scope="package")
def clients(server):
    made = {name: FastNNClient(server.grpc_url, name) for name in ("embedder", "other", "reranker")}
    yield made
    for client in made.values():
        client.close()


@pytest.fixture(scope="package")
def local(folder):
    return SentenceTransformer(str(folder / "embedder"), device="cpu")


class Collection:
    """More documents than are compared at once. One is empty, and two judged ids are unknown."""

    def __init__(self, path):
        chance = random.Random(0)
        rows = [(tiny.sentence(n % 3, -n), tiny.sentence(8 + n % 9, n)) for n in range(2300)]
        self.rows = {f"d{n}": row for n, row in enumerate([*rows, ("", "")])}
        self.corpus = {name: " ".join(row).strip() for name, row in self.rows.items()}
        self.queries = {f"q{n}": tiny.sentence(5, 10_000 + n) for n in range(24)}
        self.grades = {
            query: {name: chance.choice([0, 1, 2]) for name in chance.sample([*self.corpus], 400)}
            for query in self.queries
        }
        self.grades["q0"]["lost"] = 2
        (path / "qrels").mkdir(parents=True)
        self.path = path
        self.write("corpus", ({"_id": n, "title": a, "text": b} for n, (a, b) in self.rows.items()))
        self.write("queries", ({"_id": n, "text": text} for n, text in self.queries.items()))
        lines = [f"{q}\t{d}\t{g}" for q, own in self.grades.items() for d, g in own.items()]
        table = "\n".join(["query-id\tcorpus-id\tscore", *lines, "unasked\td1\t1\n"])
        (path / "qrels/test.tsv").write_text(table)

    def write(self, name, rows):
        (self.path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def collection(tmp_path):
    return Collection(tmp_path / "collection")

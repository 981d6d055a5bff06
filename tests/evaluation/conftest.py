"""One real Triton, with tiny models that the tests export."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from server_watch import watched
from text import tiny_checkpoints as tiny

from fastnn_client import FastNNClient, LocalTriton, export_model


@dataclass
class Served:
    server: LocalTriton
    folder: Path
    modules: dict

    def client(self, name, protocol="grpc", **options):
        return FastNNClient(getattr(self.server, f"{protocol}_url"), name, **options)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    repository = shutil.copytree(Path(__file__).parent / "models", folder / "repository")
    modules = {
        "sentiment": tiny.save_checkpoint(
            folder / "sentiment", "BertForSequenceClassification", tiny.SENTIMENTS
        ),
        "answers": tiny.save_checkpoint(folder / "answers", "BertForQuestionAnswering"),
    }
    for name in modules:
        export_model(folder / name, repository, format="torchscript")
    modules["linear"] = torch.nn.Linear(4, 3)
    export_model(modules["linear"], repository, example=torch.zeros(2, 4), format="torchscript")
    with watched(LocalTriton(repository)) as server:
        yield Served(server, folder, modules)

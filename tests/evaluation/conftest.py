"""One real Triton, with tiny models that the tests export."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from evaluation.by_hand import IDS, RIGHT, WRONG, write_model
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


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Models that record nothing. `logged` writes down the length of each row that it gets."""
    folder = tmp_path_factory.mktemp("plain")
    log = f"print(*i['attention_mask'].sum(1), file=open({str(folder / 'rows')!r}, 'a'))\n"
    failing = "assert (i['input_ids'] != 1).all(), 'an unknown word'\n"
    write_model(folder, "right")
    write_model(folder, "wrong", WRONG)
    write_model(folder, "logged", log + failing + RIGHT)
    write_model(folder, "maskless", inputs=IDS[:1])
    write_model(folder, "softmaxed", RIGHT.replace("* 3.0", "* 0.9 + 0.05"), output="out FP32 2")
    lengths = (
        "return i['attention_mask'].sum(1, keepdims=True) / i['attention_mask'].sum() * [1, 2]"
    )
    write_model(folder, "together", lengths, more="dynamic_batching {}")
    with watched(LocalTriton(folder, server_args=["--disable-auto-complete-config"])) as server:
        yield Served(server, folder, {})

from contextlib import ExitStack

import pytest
import torch
import transformers
from scoring.tiny_scorers import save_causal, save_ctc, write_speech_toys, write_text_toys
from server_watch import watched

from fastnn_client import FastNNClient, LocalTriton, export_model


class Logits(torch.nn.Module):
    """A causal model as someone else might export it: logits, and no mask."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        mask = torch.ones_like(input_ids)  # without one, transformers cannot be traced
        return {"logits": self.model(input_ids, attention_mask=mask, use_cache=False).logits}


@pytest.fixture(scope="package")
def causal(tmp_path_factory):
    save_causal(folder := tmp_path_factory.mktemp("checkpoints") / "causal")
    return folder


@pytest.fixture(scope="package")
def ctc(tmp_path_factory):
    save_ctc(folder := tmp_path_factory.mktemp("checkpoints") / "ctc")
    return folder


@pytest.fixture(scope="package")
def server(tmp_path_factory, causal, ctc):
    repository = tmp_path_factory.mktemp("repository")
    export_model(causal, repository, task="language-modeling")
    export_model(ctc, repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(causal, attn_implementation="eager")
    example = torch.arange(10).view(2, 5)
    export_model(Logits(model), repository, example=example, free_axes={"input_ids": [1]})
    write_text_toys(repository, causal)
    write_speech_toys(repository)
    with watched(LocalTriton(repository)) as started:
        yield started


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def client(model, protocol="grpc", **options):
            url = getattr(server, f"{protocol}_url")
            return stack.enter_context(FastNNClient(url, model, **options))

        yield client

"""`device=`, as far as a CPU shows it: the test's own torch is made to count GPUs."""

import numpy as np
import pytest
import torch
from serving.reference_client import infer
from serving.repositories import copy_bundled
from text.tiny_checkpoints import save_checkpoint, save_decoder, wordpiece_tokenizer

from fastnn_client import FastNNClient, FastNNError, InputError, LocalTriton, export_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="expects CUDA to fail")

ROWS = torch.rand(2, 4)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("devices")
    export_model(torch.nn.Tanh(), root / "models", name="onnx", example=ROWS)
    save_decoder(root / "causal", "GPT2LMHeadModel", wordpiece_tokenizer(), 0)
    copy_bundled("llm", root / "models/llm", root / "causal")
    save_checkpoint(root / "answerer", "BertForQuestionAnswering", type_vocab_size=1)
    copy_bundled("distilbert-squad", root / "models/checkpoint", root / "answerer")
    return root / "models"


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "cpu, auto or cuda:N"), ("cuda", "torch sees 0 GPU")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pytest.raises(InputError, match=message):
        LocalTriton(device=device)


@pytest.mark.parametrize("gpus", [0, 1])
def test_auto_leaves_on_the_cpu_what_cannot_use_a_gpu(repository, gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with LocalTriton(repository, models=["onnx"], device="auto") as server:
        served = infer(server, "onnx", {"input": ROWS})["output"]
        assert "fastnn_device" not in FastNNClient(server.http_url, "onnx").spec.parameters
    np.testing.assert_allclose(served, ROWS.tanh(), atol=1e-6)


def test_an_onnx_runtime_without_cuda_is_named(repository, two_gpus):
    with pytest.raises(InputError, match="cuda:1, as this ONNX Runtime has no CUDA.*TorchScript"):
        LocalTriton(repository, models=["onnx"], device="cuda:1").start()


def test_onnx_runtime_never_falls_back_in_silence(repository, two_gpus, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(FastNNError, match="could not start its CUDAExecutionProvider"):
        LocalTriton(repository, models=["onnx"], device="cuda:1").start()


@pytest.mark.parametrize("model", ["checkpoint", pytest.param("llm", marks=pytest.mark.full)])
def test_torch_is_sent_to_the_gpu(repository, two_gpus, cache, model):
    with pytest.raises(FastNNError, match=f"(?s)load the model '{model}'.*(CUDA|NVIDIA)"):
        LocalTriton(repository, models=[model], device="cuda:1").start()
    assert not list(cache.glob("exports/**/*.onnx"))

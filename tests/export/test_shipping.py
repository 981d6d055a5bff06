"""Smaller weights, teachers, and versions of a model that takes raw text."""

import json
import logging
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from scoring.tiny_scorers import causal_tokenizer
from server_watch import watched
from serving.reference_client import infer
from serving.repositories import QUICKLY, another_python, config_of, record_of, serving
from text.tiny_checkpoints import save_checkpoint, save_decoder, sentence, wordpiece_tokenizer

from fastnn_client import FastNNClient, LocalTriton, export_model, predict
from fastnn_client.processors import LanguageModelingProcessor, TextClassificationProcessor

TEXTS = [sentence(2 + 3 * number, number) for number in range(8)]
TOKENIZER = wordpiece_tokenizer()
BATCH = TOKENIZER(TEXTS, padding=True, return_tensors="pt")
ROWS = torch.linspace(-1, 1, 3 * 256).view(3, 256) ** 3


def save_wide(folder, labels):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256}
    config = hf.BertConfig(
        vocab_size=len(TOKENIZER),
        num_hidden_layers=2,
        max_position_embeddings=64,
        initializer_range=0.1,
        id2label=dict(enumerate(labels)),
        **sizes,
    )
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("shipping")
    models, local = root / "models", {"wide": save_wide(root / "wide", ["no", "yes"])}
    export_model(root / "wide", models, with_tokenizer=True)
    export_model(root / "wide", models, dtype="fp16")
    save_wide(root / "wide", ["ja", "nein"])
    export_model(root / "wide", models, quantize="int8")
    local["layers"] = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 4))
    export_model(local["layers"], models, name="layers", example=ROWS, quantize="int8")
    local["causal"] = save_decoder(root / "causal", "GPT2LMHeadModel", causal_tokenizer(), 0)
    export_model(root / "causal", models, top_k=5, hidden_states=[-1, 0])
    local["encoder"] = save_checkpoint(root / "encoder", "BertModel")
    export_model(root / "encoder", models, hidden_states=[-1, 1])
    for model in local.values():
        model.requires_grad_(False)
    with watched(LocalTriton(models, **QUICKLY)) as server:
        yield server, models, local


@pytest.mark.parametrize(
    ("version", "precision", "size", "most"), [(2, "fp16", 0.6, 0.01), (3, "int8", 0.4, 0.1)]
)
def test_smaller_weights_answer_nearly_alike_and_record_it(served, version, precision, size, most):
    server, models, local = served
    sizes = [(models / f"wide/{number}/model.onnx").stat().st_size for number in (version, 1)]
    assert sizes[0] < size * sizes[1]
    expected = local["wide"](**BATCH).logits.numpy()
    moved = np.abs(infer(server, "wide", BATCH, str(version))["logits"] - expected).max()
    record = record_of(models / "wide", version)
    assert record["precision"] == precision
    assert 0 < record["difference"] < most and 0 < moved < most * np.abs(expected).max()


def test_in_int8_a_row_answers_alone_as_among_others(served):
    server, _, local = served
    alone = [infer(server, "wide", TOKENIZER([x], return_tensors="pt"))["logits"] for x in TEXTS]
    together = infer(server, "wide", BATCH)["logits"]
    np.testing.assert_allclose(np.concatenate(alone), together, atol=1e-4)
    rows = ROWS * torch.tensor([[1], [1000], [1]])
    found = infer(server, "layers", {"input": rows})["output"][:1]
    np.testing.assert_allclose(found, infer(server, "layers", {"input": rows[:1]})["output"], 1e-5)
    np.testing.assert_allclose(found, local["layers"](rows[:1]), atol=0.01)


def test_the_model_for_raw_text_follows_each_new_version(served):
    server, models, _ = served
    results = {}
    for name in ("wide", "wide-text"):
        with FastNNClient(server.grpc_url, name) as client:
            results[name] = predict(client, TEXTS, TextClassificationProcessor.from_client(client))
            assert client.spec.versions[-1] == "3"
    for ours, theirs in zip(*results.values(), strict=True):
        assert (ours.label, ours.scores) == (theirs.label, pytest.approx(theirs.scores, abs=1e-4))
    assert ours.label in ("ja", "nein")
    # Triton's one file of labels would be wrong for a version.
    assert not config_of(models / "wide").output[0].label_filename
    assert len([key for key in config_of(models / "wide").parameters if "tokenizer" in key]) == 1


@pytest.mark.full
def test_raw_text_needs_only_numpy_of_the_servers_python(served):
    server, models, _ = served
    texts = {"text": np.array([[text.encode()] for text in TEXTS], object)}
    with LocalTriton(models, models=["wide-text"], python=another_python(10, 11, 12)) as bare:
        found, expected = (infer(one, "wide-text", texts)["scores"] for one in (bare, server))
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_a_teacher_gives_its_likeliest_tokens_and_its_states_with_its_tokenizer(served):
    server, _, local = served
    with FastNNClient(server.grpc_url, "causal") as client:
        tokenizer = LanguageModelingProcessor.from_client(client).tokenizer
        batch = tokenizer(TEXTS[:1], return_tensors="pt", return_token_type_ids=False)
        found = dict(client.request(batch))
    given = local["causal"](**batch, output_hidden_states=True)
    top = given.logits.log_softmax(-1).topk(5)
    expected = {"top_ids": top.indices, "top_logprobs": top.values}
    expected |= {f"hidden_state_{n}": given.hidden_states[n] for n in (0, 1)}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    found = infer(server, "encoder", BATCH)
    assert set(found) == {"last_hidden_state", "pooled_mean", "hidden_state_2", "hidden_state_1"}
    states = local["encoder"](**BATCH, output_hidden_states=True).hidden_states
    np.testing.assert_allclose(found["hidden_state_1"], states[1], atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype bf16", "choose fp32 or fp16"),
        ("--quantize int4", "choose int8"),
        ("--dtype fp16 --quantize int8", "choose either"),
        ("--quantize int8 --format torchscript", "needs the format onnx"),
        ("--top-k 9", "from 1 to 2 here"),
        ("--hidden-states=3", "from 0 to 2, not 3"),
        ("--hidden-states last", "takes numbers"),
        ("--with-tokenizer", "classifier, reranker or embedder"),
    ],
)
def test_a_wrong_flag_is_named(flags, message, refusal, tmp_path):
    save_checkpoint(tmp_path / "c", "BertForTokenClassification")
    assert message in refusal("export", tmp_path / "c", tmp_path / "models", *flags.split())
    assert not (tmp_path / "models").exists()


def test_onnx_runtimes_tools_leave_the_callers_logging_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    export_model(torch.nn.Linear(256, 4), tmp_path, example=ROWS, quantize="int8")
    assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_guide_runs(refusal, tmp_path, monkeypatch, capfd):
    guide = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    *offline, serve, curl, score = re.findall(r"^(?:fastnn|curl) .*", guide, re.M)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FASTNN_URL", raising=False)
    model = save_wide("runs/checkpoint-900", ["no", "yes"])
    texts = [sentence(3 + number % 9, number).replace(",", "a") for number in range(500)]
    chances = model(**TOKENIZER(texts, padding=True, return_tensors="pt")).logits.softmax(1)[:, 1]
    rows = [
        (text, x) for text, x in zip(texts, chances.tolist(), strict=True) if abs(x - 0.5) > 0.02
    ]
    lines = (f"{text},{'yes' if chance > 0.5 else 'no'}\n" for text, chance in rows)
    Path("held-out.csv").write_text("text,label\n" + "".join(lines))
    for line in offline:
        assert not refusal(*shlex.split(line)[1:]), capfd.readouterr()
    with serving(*shlex.split(serve.replace("--http-port 8000", ""))[2:]) as server:
        curl, score = (
            shlex.split(x.replace("localhost:8000", server.http_url)) for x in (curl, score)
        )
        reply = json.loads(subprocess.check_output([*curl, "--noproxy", "*"]))
        capfd.readouterr()
        assert not refusal(*score[1:], "--json")
    assert json.loads(capfd.readouterr().out)["metrics"]["accuracy"] == 100
    expected = model(**TOKENIZER("a good film", return_tensors="pt")).logits[0].softmax(0)
    assert reply["scores"] == pytest.approx(expected.tolist(), abs=0.02)

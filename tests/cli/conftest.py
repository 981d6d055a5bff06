import random
import shutil
import signal
import sys
from dataclasses import dataclass

import pytest
import torch
import transformers
from client.signatures import serve_signatures
from google.protobuf import text_format
from server_watch import watched
from text.tiny_checkpoints import bert_tokenizer
from tritonclient.grpc.model_config_pb2 import ModelConfig

from fastnn_client import LocalTriton, export_model
from fastnn_client._cli.app import main

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very", "plot"]


@dataclass
class Run:
    code: int
    out: str
    err: str

    def failure(self):
        """The one line of an expected failure."""
        assert (self.code != 0, self.out) == (True, "")
        (line,) = self.err.splitlines()
        return line


@pytest.fixture
def fastnn(monkeypatch, capfd, tmp_path):
    """Run a command in this process, which has torch imported already."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["fastnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        code, (out, err) = ending.value.code, capfd.readouterr()
        return Run(1, out, err + code) if isinstance(code, str) else Run(code or 0, out, err)

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    def make(head, labels=("neg", "pos"), seed=0):
        folder = tmp_path_factory.mktemp("checkpoint")
        torch.manual_seed(seed)
        sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1, "initializer_range": 1.0}
        config = transformers.DistilBertConfig(
            vocab_size=len(WORDS), id2label=dict(enumerate(labels)), **sizes
        )
        getattr(transformers, f"DistilBert{head}")(config).save_pretrained(folder)
        bert_tokenizer(WORDS).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def classifier(make_checkpoint):
    return make_checkpoint("ForSequenceClassification")


@pytest.fixture(scope="session")
def checkpoints(make_checkpoint, classifier):
    return {
        "classifier": classifier,
        "contrary": make_checkpoint("ForSequenceClassification", ("pos", "neg")),
        "tagger": make_checkpoint("ForTokenClassification", ("O", "B-THING", "I-THING")),
        "embedder": make_checkpoint("Model"),
        "answerer": make_checkpoint("ForQuestionAnswering"),
    }


@pytest.fixture(scope="session")
def server(tmp_path_factory, checkpoints):
    """Serves a small model of each text task, and `bare`, whose config records nothing."""
    repository = tmp_path_factory.mktemp("repository")
    for name, checkpoint in checkpoints.items():
        export_model(checkpoint, repository, name=name, format="torchscript")
    bare = shutil.copytree(repository / "classifier", repository / "bare")
    config = text_format.Parse((bare / "config.pbtxt").read_text(), ModelConfig())
    config.ClearField("parameters")
    config.ClearField("name")
    (bare / "config.pbtxt").write_text(text_format.MessageToString(config))
    with watched(LocalTriton(repository)) as triton:
        yield triton


@pytest.fixture(scope="session")
def parrots(tmp_path_factory):
    """Serves toys with the signatures of generative backends."""
    names = ["vllm", "tensorrt_llm", "iterative", "spark"]
    with serve_signatures(tmp_path_factory.mktemp("signatures"), names) as server:
        yield server


@pytest.fixture(scope="session")
def reviews(tmp_path_factory, classifier):
    """A CSV, and what transformers' pipeline says of each row. The first 30 of 40 labels agree."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[5:], k=rng.randint(1, 12))) for _ in range(40)]
    said = transformers.pipeline("text-classification", str(classifier))(texts)
    other = {"neg": "pos", "pos": "neg"}
    labels = [one["label"] if n < 30 else other[one["label"]] for n, one in enumerate(said)]
    path = tmp_path_factory.mktemp("data") / "reviews.csv"
    rows = [("Text", "Label"), *zip(texts, labels, strict=True)]
    path.write_text("".join(f"{text};{label.upper()}\n" for text, label in rows))
    return path, [{"text": text, **one} for text, one in zip(texts, said, strict=True)]

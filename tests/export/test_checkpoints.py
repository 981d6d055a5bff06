import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from serving.reference_client import infer

from fastnn_client import InputError, LocalTriton, export_model
from fastnn_client._export import origin
from fastnn_client._export.cache import cached_export
from fastnn_client._export.config import parameters_of, read_config
from fastnn_client._export.origin import find_origin
from fastnn_client._export.pretrained import load_model
from fastnn_client._serving.resolve import serve_model

TEXT = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.5,  # large enough for a lost mask to show
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
DETR = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
IDS = ["input_ids", "attention_mask"]
MODELS = {
    "question-answering": (
        lambda: hf.BertForQuestionAnswering(hf.BertConfig(**TEXT)),
        [*IDS, "token_type_ids"],
    ),
    "text-classification": (
        lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**TEXT, type_vocab_size=1)),
        IDS,
    ),
    "token-classification": (
        lambda: hf.DistilBertForTokenClassification(
            hf.DistilBertConfig(
                dim=16, n_layers=1, n_heads=2, hidden_dim=16, vocab_size=50, initializer_range=0.5
            )
        ),
        IDS,
    ),
    "embedding": (lambda: hf.MPNetModel(hf.MPNetConfig(**TEXT)), IDS),
    "image-classification": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)),
        ["pixel_values"],
    ),
    "object-detection": (
        lambda: hf.DetrForObjectDetection(
            hf.DetrConfig(**DETR, backbone_config=hf.ResNetConfig(**RESNET, out_indices=[4]))
        ),
        ["pixel_values", "pixel_mask"],
    ),
}


def save(task, folder):
    model = MODELS[task][0]().eval()
    model.save_pretrained(folder)
    return model


def padded_batch(names):
    mask = (torch.arange(37) < torch.tensor([37, 4, 20, 9, 30])[:, None]).long()
    pixel_mask = torch.ones(2, 131, 97, dtype=torch.int64)
    pixel_mask[0, 70:] = 0
    batch = {
        "input_ids": torch.randint(5, 50, (5, 37)) * mask + (1 - mask),
        "attention_mask": mask,
        "token_type_ids": torch.randint(2, (5, 37)),
        "pixel_values": torch.randn(2, 3, 131, 97),
        "pixel_mask": pixel_mask,
    }
    return {name: batch[name] for name in names}


def assert_serves(server, name, model, inputs):
    batch = padded_batch(inputs)
    served = infer(server, name, batch)
    with torch.no_grad():
        expected = model(**batch)
    assert served
    for output, array in served.items():
        scale = float(expected[output].abs().max())
        np.testing.assert_allclose(array, expected[output], atol=1e-4 * scale)


def fastnn(*arguments):
    command = [sys.executable, "-m", "fastnn_client", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("exports").resolve()
    models = {task: save(task, root / task) for task in MODELS}
    for task in MODELS:
        export_model(root / task, root / "models")
    done = fastnn(
        "export",
        root / "question-answering",
        root / "models",
        "--name=traced",
        "--format=torchscript",
    )
    assert (done.returncode, done.stdout) == (0, f"{root}/models/traced\n"), done.stderr
    assert "Warning" not in done.stderr
    with LocalTriton(root / "models") as server:
        yield root, server, models


@pytest.mark.parametrize("task", MODELS)
def test_each_task_is_found_exported_and_served(exported, task):
    root, server, models = exported
    config = read_config(root / "models" / task)
    assert [port.name for port in config.input] == MODELS[task][1]
    assert parameters_of(config) == {
        "fastnn_task": task,
        "fastnn_checkpoint": str(root / task),
        "fastnn_format": "1",
    }
    assert_serves(server, task, models[task], MODELS[task][1])


def test_the_command_writes_torchscript_with_the_same_names(exported):
    _, server, models = exported
    assert_serves(server, "traced", models["question-answering"], MODELS["question-answering"][1])


def test_a_model_in_memory_records_its_checkpoint_only_while_the_labels_match(tmp_path):
    save("text-classification", tmp_path / "base")
    model = load_model(tmp_path / "base")
    same = export_model(model, tmp_path, name="same", format="torchscript")
    model.config.id2label = {0: "bad", 1: "good"}
    relabelled = export_model(model, tmp_path, name="relabelled", format="torchscript")
    assert parameters_of(read_config(same))["fastnn_checkpoint"] == str(tmp_path / "base")
    assert "fastnn_checkpoint" not in parameters_of(read_config(relabelled))


def test_the_cache_notices_a_folder_that_was_saved_again(tmp_path, capsys):
    task, folder = "token-classification", tmp_path / "my checkpoint"
    save(task, folder)
    first = cached_export(origin.find_origin(folder), task=None)
    assert "Exporting" in capsys.readouterr().err
    assert cached_export(origin.find_origin(folder), task=None) == first
    assert "Exporting" not in capsys.readouterr().err
    retrained = save(task, folder)
    try:
        with serve_model(str(folder)) as (server, name):
            assert_serves(server, name, retrained, IDS)
        assert not first.exists()
    finally:
        shutil.rmtree(first.parents[1])


def test_the_cache_notices_a_new_commit_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path / "cache"))
    exports = []
    monkeypatch.setattr(
        "fastnn_client._export.exporter.export_model", lambda *a, **_: exports.append(a)
    )
    for commit in ("aaa", "aaa", "bbb"):
        file = tmp_path / "snapshots" / commit / "config.json"
        hf.BertConfig(architectures=["BertModel"]).save_pretrained(file.parent)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, file=file: file)
        assert cached_export(origin.find_origin("some/model"), task=None).parent.stem == commit
    assert len(exports) == 2


def test_a_head_that_was_never_trained_is_refused(tmp_path):
    hf.BertForMaskedLM(hf.BertConfig(**TEXT)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a BertForMaskedLM, which is not supported"):
        load_model(tmp_path)
    with pytest.raises(InputError, match="not trained for question-answering.*qa_outputs"):
        load_model(tmp_path, "question-answering")
    (tmp_path / "modules.json").write_text("[]")
    assert type(load_model(tmp_path)) is hf.BertModel


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder, mark = tmp_path / "custom", tmp_path / "ran"
    save("embedding", folder)
    (folder / "own.py").write_text(
        f"open({str(mark)!r}, 'w').close()\n"
        "from transformers import MPNetConfig, MPNetModel\n"
        "class Config(MPNetConfig): model_type = 'own'\n"
        "class Model(MPNetModel): config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        export_model(folder, tmp_path / "models")
    assert not mark.exists()
    export_model(folder, tmp_path / "models", format="torchscript", trust_remote_code=True)
    assert mark.exists()


def test_what_is_no_checkpoint_is_named(tmp_path):
    with pytest.raises(InputError, match="has no config.json"):
        find_origin(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="is not JSON"):
        find_origin(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        find_origin(tmp_path / "config.json")
    with (
        pytest.raises(
            InputError, match="no checkpoint folder ./absent. The bundled.*distilbert-squad"
        ),
        serve_model("./absent"),
    ):
        pass


def test_the_bundled_question_answering_model_matches_its_checkpoint():
    checkpoint = "distilbert/distilbert-base-cased-distilled-squad"
    with serve_model("distilbert-squad") as (server, name):
        assert_serves(
            server, name, hf.AutoModelForQuestionAnswering.from_pretrained(checkpoint), IDS
        )


@pytest.mark.full
def test_detr_finds_the_two_cats_without_timm(shared_data):
    checkpoint = "facebook/detr-resnet-50"
    model = load_model(checkpoint)
    picture = Image.open(shared_data / "images/coco/000000555705.jpg")
    with torch.no_grad():
        logits = model(
            **hf.DetrImageProcessorPil.from_pretrained(checkpoint)(picture, return_tensors="pt")
        ).logits
    scores, labels = logits[0].softmax(-1)[:, :-1].max(-1)
    assert [model.config.id2label[int(label)] for label in labels[scores > 0.9]].count("cat") == 2

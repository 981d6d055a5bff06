import json
import zipfile
from unittest.mock import ANY

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from server_watch import watched
from serving.reference_client import infer
from serving.repositories import QUICKLY, config_of, parameters_of, serving
from text.tiny_checkpoints import wordpiece_tokenizer

from fastnn_client import FastNNClient, InputError, LocalTriton, export_model
from fastnn_client.processors import EmbeddingProcessor

TOKENIZER = wordpiece_tokenizer()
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
    if "pooled_mean" in served:
        mask = batch["attention_mask"][..., None]
        expected["pooled_mean"] = (expected.last_hidden_state * mask).sum(1) / mask.sum(1)
    for output, array in served.items():
        scale = float(expected[output].abs().max())
        np.testing.assert_allclose(array, expected[output], atol=1e-4 * scale)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("exports").resolve()
    models = {task: save(task, root / task) for task in MODELS}
    for task in MODELS:
        export_model(root / task, root / "models")
    export_model(root / "question-answering", root / "models", name="traced", format="torchscript")
    with watched(LocalTriton(root / "models", **QUICKLY)) as server:
        yield root, server, models


@pytest.mark.parametrize("task", MODELS)
def test_each_task_is_found_exported_and_served(exported, task):
    root, server, models = exported
    config = config_of(root / "models" / task)
    assert [port.name for port in config.input] == MODELS[task][1]
    assert parameters_of(root / "models" / task) == {
        "fastnn_version_1": ANY,
        "fastnn_task": task,
        "fastnn_format": "3",
    }
    assert_serves(server, task, models[task], MODELS[task][1])


def test_torchscript_has_the_same_names(exported):
    _, server, models = exported
    assert_serves(server, "traced", models["question-answering"], MODELS["question-answering"][1])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_runs_on_whatever_device_it_is_loaded_to(exported):
    file = exported[0] / "models/traced/1/model.pt"
    batch = padded_batch(MODELS["question-answering"][1])
    traced = torch.jit.load(file)
    for part in traced.modules():  # as Triton does, move the weights and nothing else
        for name, tensor in [*part._parameters.items(), *part._buffers.items()]:
            part._c.setattr(name, tensor.to("meta"))
    start, _ = traced(*(x.to("meta") for x in batch.values()))
    assert start.is_meta and start.shape == (5, 37)
    with zipfile.ZipFile(file) as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    assert b"torch.arange" in code and b'"cpu"' not in code


@pytest.mark.parametrize(
    ("make", "inputs", "outputs"),
    [
        (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), [*IDS, "token_type_ids"], ["logits"]),
        (
            lambda: hf.ResNetModel(hf.ResNetConfig(**RESNET)),
            ["pixel_values"],
            ["last_hidden_state", "pooler_output"],
        ),
        (
            lambda: hf.T5Model(
                hf.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
            ),
            [*IDS, "decoder_input_ids"],
            ["last_hidden_state", "encoder_last_hidden_state"],
        ),
        (
            lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(**TEXT, conv_dim=[4] * 7)),
            ["input_values"],
            ["last_hidden_state", "extract_features"],
        ),
        (lambda: torch.nn.DataParallel(MODELS["text-classification"][0]()), IDS, ["logits"]),
    ],
)
def test_a_transformers_model_in_memory_needs_no_example(tmp_path, make, inputs, outputs):
    config = config_of(export_model(make(), tmp_path, format="torchscript"))
    assert [port.name for port in (*config.input, *config.output)] == inputs + outputs


def outputs_of(folder):
    return [port.name for port in config_of(folder).output]


@pytest.mark.parametrize(
    ("options", "outputs"),
    [
        ({}, ["last_hidden_state", "pooled_mean"]),
        ({"example": padded_batch(IDS)}, ["last_hidden_state", "pooled_mean"]),
        ({"example": tuple(padded_batch(IDS).values())}, ["last_hidden_state", "pooled_mean"]),
        ({"example": padded_batch(["input_ids"])}, ["last_hidden_state"]),
        ({"output_names": ["pooled_mean"]}, ["pooled_mean"]),
        ({"output_names": ["pooler_output"]}, ["pooler_output"]),
        ({"output_names": ["states", "first"]}, ["states", "first"]),
    ],
)
def test_a_tasks_added_output_gives_way_to_what_the_user_asks(tmp_path, options, outputs):
    model = MODELS["embedding"][0]()
    assert outputs_of(export_model(model, tmp_path, format="torchscript", **options)) == outputs


def test_a_model_that_returns_a_tuple_gets_its_tasks_names(tmp_path):
    class OwnForSequenceClassification(hf.BertForSequenceClassification):
        def forward(self, input_ids):
            return (super().forward(input_ids).logits,)

    model = OwnForSequenceClassification(hf.BertConfig(**TEXT))
    folder = export_model(model, tmp_path, example=padded_batch(IDS), format="torchscript")
    assert outputs_of(folder) == ["logits"]


def test_one_output_is_never_passed_off_as_another(tmp_path):
    with pytest.raises(InputError, match="and no pooled_cls"):
        export_model(MODELS["embedding"][0](), tmp_path, output_names=["states", "pooled_cls"])


def test_a_repository_without_the_added_output_takes_a_new_version(tmp_path, capsys):
    model, options = MODELS["embedding"][0](), {"format": "torchscript"}
    export_model(model, tmp_path, output_names=["last_hidden_state"], **options)
    folder = export_model(model, tmp_path, **options)
    assert (folder / "2/model.pt").exists() and outputs_of(folder) == ["last_hidden_state"]
    assert "Leaving out pooled_mean" in capsys.readouterr().err


def test_a_causal_model_suits_two_tasks(tmp_path, refusal):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
    model.save_pretrained(folder := tmp_path / "gpt")
    (texts := tmp_path / "texts.txt").write_text("a")
    assert "choose one with --task" in refusal("predict", texts, "--model", folder)
    scorer = export_model(folder, tmp_path / "models", format="torchscript")
    assert parameters_of(scorer)["fastnn_task"] == "language-modeling"
    with pytest.raises(InputError, match="has no export for text-generation"):
        export_model(folder, tmp_path, task="text-generation")
    for example in (None, padded_batch(IDS)):
        own = export_model(model, tmp_path, example=example, format="torchscript")
        assert outputs_of(own) == ["logits"]


def test_an_onnx_file_and_a_model_folder_are_served_together(exported, tmp_path, refusal):
    root, _, models = exported
    task, file = "token-classification", tmp_path / "token classification.onnx"
    graph = onnx.load(root / "models" / task / "1/model.onnx")
    onnx.save(graph, file, save_as_external_data=True, location="weights")
    with serving("-m", file, "-m", root / "models" / task) as server:
        for name in (task, f"{task}-2"):
            assert_serves(server, name, models[task], IDS)
    assert "is a repository: name a model" in refusal("inspect", root / "models")
    absent = refusal("inspect", root / "models" / task, "--model-version", 3)
    assert "has no version 3. It has: 1" in absent


def test_a_head_that_was_never_trained_is_refused(tmp_path):
    hf.BertForMaskedLM(hf.BertConfig(**TEXT)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a BertForMaskedLM, which is not supported"):
        export_model(tmp_path, tmp_path)
    with pytest.raises(InputError, match="not trained for question-answering.*qa_outputs"):
        export_model(tmp_path, tmp_path, task="question-answering")
    folder = export_model(tmp_path, tmp_path, task="embedding", format="torchscript")
    assert outputs_of(folder)[0] == "last_hidden_state"


def test_a_classifier_of_audio_is_not_taken_for_one_of_text(tmp_path):
    hf.Wav2Vec2Config(architectures=["Wav2Vec2ForSequenceClassification"]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"no task is for that class of model\. Load it in Python"):
        export_model(tmp_path, tmp_path / "models", name="audio")


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder, mark = tmp_path / "custom", tmp_path / "ran"
    hf.MPNetModel(hf.MPNetConfig(**TEXT | {"vocab_size": len(TOKENIZER)})).save_pretrained(folder)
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
    TOKENIZER.save_pretrained(folder)
    export_model(folder, tmp_path / "models", trust_remote_code=True)
    assert mark.exists()
    with (
        LocalTriton(tmp_path / "models") as server,
        FastNNClient(server.http_url, "custom") as client,
    ):
        processor = EmbeddingProcessor.from_client(client, trust_remote_code=True)
    assert processor.tokenizer.get_vocab() == TOKENIZER.get_vocab()


def test_what_is_no_checkpoint_is_named(tmp_path, refusal):
    with pytest.raises(InputError, match="has no config.json"):
        export_model(tmp_path, tmp_path)
    (tmp_path / "checkpoint-900").mkdir()
    assert "checkpoint-900?" in refusal("inspect", tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="is not JSON"):
        export_model(tmp_path, tmp_path)
    with pytest.raises(InputError, match="is a file"):
        export_model(tmp_path / "config.json", tmp_path)
    assert "no checkpoint folder ./absent. The bundled models" in refusal("inspect", "./absent")


@pytest.mark.full
def test_the_bundled_question_answering_model_matches_its_checkpoint():
    checkpoint = "distilbert/distilbert-base-cased-distilled-squad"
    model = hf.AutoModelForQuestionAnswering.from_pretrained(checkpoint)
    with LocalTriton(models=["distilbert-squad"]) as server:
        assert_serves(server, "distilbert-squad", model, IDS)

"""Each version answers with its own labels and tokenizer, whatever became of its checkpoint."""

import gzip
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import transformers as hf
from PIL import Image
from server_watch import watched
from text.tiny_checkpoints import byte_level_tokenizer, save_checkpoint, wordpiece_tokenizer

from fastnn_client import FastNNClient, InputError, LocalTriton, ModelSpec, export_model, predict
from fastnn_client._export import exporter, publishing
from fastnn_client._export.config import parameters_of, read_config
from fastnn_client._protocol.served_model import VersionRecord, read_record
from fastnn_client._serving.resolve import find_model, serve_models
from fastnn_client.processors import (
    EmbeddingProcessor,
    ImageClassificationProcessor,
    TextClassificationProcessor,
)
from fastnn_client.processors.served_checkpoint import (
    check_image_processor,
    check_tokenizer,
    load_for_client,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

# What release 0.1 wrote for a small GPT-2 classifier, whose graph leaves its output's size free.
FORMAT_1 = Path(__file__).with_name("format_1")
TEXTS = ["a good film", "bad", "not a very bad film", "good good", "a", "film not good"]
CLASSIFIER = "BertForSequenceClassification"


def local_answers(checkpoint):
    results = hf.pipeline("text-classification", str(checkpoint))(TEXTS)
    return [(result["label"], pytest.approx(result["score"], abs=1e-4)) for result in results]


def served_answers(server, name, version=None):
    with FastNNClient(server.grpc_url, name, version) as client:
        processor = TextClassificationProcessor.from_client(client)
        return [(r.label, r.score) for r in predict(client, TEXTS, processor, progress=False)]


def serve_every_version(folder):
    with (folder / "config.pbtxt").open("a") as config:
        config.write("# ours\nversion_policy { all {} }\n")


def format_1_export(folder):
    shutil.copytree(FORMAT_1 / "sentiment", folder)
    packed, config = folder / "1/model.onnx.gz", folder / "config.pbtxt"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    config.write_text(config.read_text().replace("CHECKPOINT", str(FORMAT_1 / "checkpoint")))


class Elsewhere:
    """A client on a machine that has none of the exporter's folders: it sees only the config."""

    model_version = ""

    def __init__(self, folder, /, **changes):
        record = read_record(parameters_of(read_config(folder)), 1)
        record = replace(record, **{"folder": "/absent/1", "checkpoint": "/absent"} | changes)
        self.spec = ModelSpec("m", ("1",), _parameters=(("fastnn_version_1", record.to_json()),))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    best, models, expected = root / "best", root / "exported", {}
    save_checkpoint(best, CLASSIFIER, ["no", "yes"])
    expected["runs", 1] = local_answers(best)
    export_model(best, models, name="runs")
    serve_every_version(models / "runs")
    # The next run saves to the same folder, with other labels and other token ids.
    save_checkpoint(best, CLASSIFIER, ["yes", "no"], seed=1)
    vocabulary = wordpiece_tokenizer().get_vocab()
    vocabulary["good"], vocabulary["bad"] = vocabulary["bad"], vocabulary["good"]
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(best)
    expected["runs", 2] = local_answers(best)
    export_model(best, models, name="runs")
    best.rename(root / "second")

    for name in ("old", "upgraded"):
        format_1_export(models / name)
        expected[name, 1] = local_answers(FORMAT_1 / "checkpoint")
    model = hf.AutoModelForSequenceClassification.from_pretrained(FORMAT_1 / "checkpoint")
    model.config.id2label = {0: "down", 1: "up"}
    serve_every_version(models / "upgraded")
    export_model(model, models, name="upgraded")
    names = {"negative": "down", "positive": "up"}
    expected["upgraded", 2] = [(names[label], score) for label, score in expected["old", 1]]

    with watched(LocalTriton(models.rename(root / "moved"))) as server:
        yield root, server, expected


@pytest.mark.parametrize(
    ("name", "version"), [("runs", 1), ("runs", 2), ("old", 1), ("upgraded", 1), ("upgraded", 2)]
)
def test_each_version_answers_as_its_checkpoint_did(served, name, version, caplog):
    _, server, expected = served
    assert served_answers(server, name, version) == expected[name, version]
    assert ("export it again" in caplog.text) == (name != "runs" and version == 1)
    assert "not the one" not in caplog.text


def test_a_processor_from_a_checkpoint_with_other_labels_takes_the_servers(served, caplog):
    root, server, expected = served
    processor = TextClassificationProcessor.from_pretrained(FORMAT_1 / "checkpoint")
    with FastNNClient(server.http_url, "upgraded", 2) as client:
        results = predict(client, TEXTS, processor, progress=False)
    assert [(result.label, result.score) for result in results] == expected["upgraded", 2]
    with FastNNClient(server.http_url, "runs", 1) as client:
        TextClassificationProcessor.from_pretrained(root / "second").for_model(client)
    assert "tokenizer is not the one" in caplog.text


def test_without_a_version_the_newest_is_meant(served):
    _, server, expected = served
    assert served_answers(server, "runs") == expected["runs", 2]


def test_a_new_version_keeps_the_comments_in_the_config(served):
    text = (served[0] / "moved/upgraded/config.pbtxt").read_text()
    assert "# ours" in text and text.count('"fastnn_format"') == 1


def test_format_1_loads_with_a_warning_and_its_successor_without(served, caplog):
    root, _, expected = served
    folder = shutil.copytree(root / "moved/runs", root / "rolled back")
    shutil.rmtree(folder / "2")
    wanted = [find_model(str(path)) for path in (folder, root / "moved/old")]
    with serve_models(wanted) as (server, names):
        assert [record.args for record in caplog.records if record.args] == [("old",)]
        assert "output logits has the shape [-1, 2] in the config" in server.log_path.read_text()
        assert served_answers(server, names[0]) == expected["runs", 1]


def test_a_client_without_the_files_gets_the_labels_from_the_server(served, tmp_path, caplog):
    client = Elsewhere(served[0] / "moved/runs")
    with pytest.raises(InputError, match="cannot be read here.*--checkpoint"):
        load_for_client(TextClassificationProcessor, client)
    wordpiece_tokenizer().save_pretrained(tmp_path)
    processor = load_for_client(TextClassificationProcessor, client, tmp_path)
    check_tokenizer(client, processor.tokenizer)
    assert processor.labels.names == ("no", "yes") and not caplog.text

    processor = load_for_client(TextClassificationProcessor, client, served[0] / "second")
    assert processor.labels.names == ("no", "yes") and "other labels" in caplog.text
    for _ in range(2):
        check_tokenizer(client, processor.tokenizer)
    assert caplog.text.count("tokenizer is not the one") == 1


def test_folders_that_hold_something_else_by_now_are_not_used(served):
    runs, second = served[0] / "moved/runs", served[0] / "second"
    client = Elsewhere(runs, folder=str(runs / "2"), checkpoint=str(second))
    with pytest.raises(InputError, match="now holds another tokenizer"):
        load_for_client(TextClassificationProcessor, client)


def test_image_settings_travel_in_the_config(tmp_path, caplog):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    hf.ResNetForImageClassification(
        hf.ResNetConfig(**sizes, id2label={0: "cat", 1: "dog"})
    ).save_pretrained(tmp_path / "c")
    saved = hf.ViTImageProcessorPil(size={"height": 24, "width": 16}, image_mean=[0.1, 0.2, 0.3])
    saved.save_pretrained(tmp_path / "c")
    client = Elsewhere(export_model(tmp_path / "c", tmp_path / "models", format="torchscript"))
    processor = load_for_client(ImageClassificationProcessor, client)
    picture = Image.new("RGB", (30, 30), "red")
    pixels = (p(picture)["pixel_values"][0] for p in (processor.image_processor, saved))
    assert (next(pixels) == next(pixels)).all() and processor.labels.names == ("cat", "dog")
    check_image_processor(client, processor.image_processor)
    assert not caplog.text
    check_image_processor(client, hf.ViTImageProcessorPil())
    assert "differs in image_mean, size" in caplog.text


def test_a_version_keeps_the_settings_of_sentence_transformers_and_no_data(tmp_path):
    save_checkpoint(checkpoint := tmp_path / "c", "BertModel")
    (checkpoint / "1_Pooling").mkdir()
    (checkpoint / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    (checkpoint / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (checkpoint / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    for private in ("train.json", "train.py", "optimizer.pt"):
        (checkpoint / private).write_text("private")
    folder = export_model(checkpoint, tmp_path / "models", format="torchscript")
    shutil.rmtree(checkpoint)
    kept = {file.name for file in (folder / "1/checkpoint").iterdir()}
    assert not kept & {"train.json", "train.py", "optimizer.pt", "model.safetensors"}
    byte_level_tokenizer().save_pretrained(tmp_path / "other")
    for processor in (
        load_for_client(
            EmbeddingProcessor,
            Elsewhere(folder, folder=str(folder / "1"), checkpoint=str(checkpoint)),
        ),
        load_for_client(EmbeddingProcessor, Elsewhere(folder), tmp_path / "other"),
    ):
        assert (processor.pooling, processor.max_length) == ("cls", 20)


def test_a_hub_id_is_pinned_to_its_commit(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (cached := tmp_path / "models--some--model").joinpath("refs").mkdir(parents=True)
    first, second = "a" * 40, "b" * 40
    for commit in (first, second):
        save_checkpoint(cached / "snapshots" / commit, CLASSIFIER, ["no", "yes"])
    byte_level_tokenizer().save_pretrained(cached / "snapshots" / second)
    (cached / "refs/main").write_text(first)
    folder = export_model("some/model", tmp_path / "models", format="torchscript")
    (cached / "refs/main").write_text(second)
    processor = load_for_client(
        TextClassificationProcessor, Elsewhere(folder, checkpoint="some/model")
    )
    assert processor.tokenizer.get_vocab() == wordpiece_tokenizer().get_vocab()


def test_a_checkpoint_that_is_saved_again_during_its_export_is_refused(tmp_path, monkeypatch):
    def load_and_save_again(*arguments, load=exporter.load_weights):
        model = load(*arguments)
        save_checkpoint(tmp_path / "c", CLASSIFIER, ["yes", "no"])
        return model

    save_checkpoint(tmp_path / "c", CLASSIFIER, ["no", "yes"])
    monkeypatch.setattr(exporter, "load_weights", load_and_save_again)
    with pytest.raises(InputError, match="written to while it was read"):
        export_model(tmp_path / "c", tmp_path / "models")


def test_exports_at_once_each_get_a_version_and_a_record(tmp_path):
    config = read_config(FORMAT_1 / "sentiment")
    barrier = threading.Barrier(4)

    def publish(task):
        (files := tmp_path / task).mkdir()
        (files / "model.onnx").write_text(task)
        barrier.wait()
        publishing.publish(files, config, VersionRecord(2, task), tmp_path / "models/m", None)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(publish, "abcd"))
    parameters = parameters_of(read_config(tmp_path / "models/m"))
    for version in range(1, 5):
        written = (tmp_path / f"models/m/{version}/model.onnx").read_text()
        assert read_record(parameters, version).task == written
    assert [entry.name for entry in (tmp_path / "models").iterdir()] == ["m"]


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"task": 3}', '{"settings": {"../x.json": {}}}', '{"settings": {"x.py": 1}}'],
)
def test_a_damaged_record_is_named(text):
    with pytest.raises(InputError, match="fastnn_version_1 of the model's config is damaged"):
        read_record({"fastnn_version_1": text}, 1)

"""Each version answers with its own labels and tokenizer, whatever became of its checkpoint."""

import base64
import json
import lzma
import shutil
from itertools import product

import pytest
import transformers as hf
from PIL import Image
from server_watch import watched
from serving.repositories import QUICKLY, SAMPLES, copy_sample, edit_config
from text.tiny_checkpoints import byte_level_tokenizer, save_checkpoint, wordpiece_tokenizer

from fastnn_client import FastNNClient, InputError, LocalTriton, export_model, predict
from fastnn_client.processors import (
    EmbeddingProcessor,
    ImageClassificationProcessor,
    TextClassificationProcessor,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

TEXTS = ["a good film", "bad", "not a very bad film", "good good", "a", "film not good"]
CLASSIFIER = "BertForSequenceClassification"
IMAGE_SETTINGS = hf.ViTImageProcessorPil(size={"height": 24, "width": 16}, image_mean=[0.1, 0.2, 0])
BERT = {"tokenizer_class": "BertTokenizer"}
TAMPERED = {
    "settings": lambda x: {"tokenizer_config.json": BERT | {"vocab": str(x), "vocab_file": str(x)}},
    "vocabulary": lambda x: {"tokenizer.json": {"model": {"type": "WordPiece", "vocab": str(x)}}},
    "name": lambda x: {str(x): {}},
}
PRIVATE = {"train.json", "train.py", "optimizer.pt"}


def local_answers(checkpoint):
    results = hf.pipeline("text-classification", str(checkpoint))(TEXTS)
    return [(result["label"], pytest.approx(result["score"], abs=1e-4)) for result in results]


def served_answers(server, name, version=None, **options):
    with FastNNClient(server.grpc_url, name, version) as client:
        processor = TextClassificationProcessor.from_client(client, **options)
        return [(r.label, r.score) for r in predict(client, TEXTS, processor, progress=False)]


def tamper(folder, files):
    """Put other files in place of each tokenizer in the config."""
    texts = {name: json.dumps(content) for name, content in files.items()}
    packed = base64.b64encode(lzma.compress(json.dumps(texts).encode())).decode()
    before = r'(key: "fastnn_tokenizer_\w+"\s+value .\s+string_value: ")'
    edit_config(folder, before + '[^"]*', rf"\g<1>{packed}")


def export_pictures(checkpoint, models):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = hf.ResNetConfig(**sizes, id2label={0: "cat", 1: "dog"})
    hf.ResNetForImageClassification(config).save_pretrained(checkpoint)
    IMAGE_SETTINGS.save_pretrained(checkpoint)
    export_model(checkpoint, models, name="pictures")
    shutil.rmtree(checkpoint)


def export_sentences(checkpoint, models):
    save_checkpoint(checkpoint, "BertModel")
    (checkpoint / "1_Pooling").mkdir()
    (checkpoint / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    (checkpoint / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (checkpoint / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    for private in PRIVATE:
        (checkpoint / private).write_text("private")
    export_model(checkpoint, models, name="sentences")
    shutil.rmtree(checkpoint)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    best, models, expected = root / "best", root / "exported", {}
    save_checkpoint(best, CLASSIFIER, ["no", "yes"])
    expected["runs", 1] = local_answers(best)
    export_model(best, models, name="runs")
    # The next run saves to the same folder, with other labels and other token ids.
    save_checkpoint(best, CLASSIFIER, ["yes", "no"], seed=1)
    vocabulary = wordpiece_tokenizer().get_vocab()
    vocabulary["good"], vocabulary["bad"] = vocabulary["bad"], vocabulary["good"]
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(best)
    expected["runs", 2] = local_answers(best)
    export_model(best, models, name="runs")
    best.rename(root / "second")

    for format in (1, 2):
        for name in (f"old{format}", f"upgraded{format}"):
            checkpoint = copy_sample(format, models / name)
            expected[name, 1] = local_answers(checkpoint)
        model = hf.AutoModelForSequenceClassification.from_pretrained(checkpoint)
        model.config.id2label = {0: "down", 1: "up"}
        with (models / name / "config.pbtxt").open("a") as config:
            config.write("# ours\n" + "version_policy { all {} }\n" * (format == 1))
        export_model(model, models, name=name)
        names = {"negative": "down", "positive": "up"}
        expected[name, 2] = [(names[label], score) for label, score in expected[name, 1]]
    copy_sample(2, models / "bare2")
    shutil.rmtree(models / "bare2/1/checkpoint")
    export_pictures(root / "pictures", models)
    export_sentences(root / "sentences", models)

    for name, files in TAMPERED.items():
        tamper(shutil.copytree(models / "runs", models / name), files(root / "notes.txt"))
    # A version that is copied to another model brings its tokenizer along.
    shutil.copytree(models / "runs/2", shutil.copytree(models / "old2", models / "copied") / "2")
    expected["copied", 2] = expected["runs", 2]

    with watched(LocalTriton(models.rename(root / "moved"), **QUICKLY)) as server:
        yield root, server, expected


@pytest.mark.parametrize(
    ("name", "version"),
    [("old1", 1), ("old2", 1), ("copied", 2), *product(["runs", "upgraded1", "upgraded2"], [1, 2])],
)
def test_each_version_answers_as_its_checkpoint_did(served, name, version):
    _, server, expected = served
    assert served_answers(server, name, version) == expected[name, version]


def test_a_processor_from_a_checkpoint_with_other_labels_takes_the_servers(served):
    _, server, expected = served
    processor = TextClassificationProcessor.from_pretrained(SAMPLES / "format_2/checkpoint")
    with FastNNClient(server.http_url, "upgraded2", 2) as client:
        results = predict(client, TEXTS, processor, progress=False)
    assert [(result.label, result.score) for result in results] == expected["upgraded2", 2]


def test_without_a_version_the_newest_is_meant(served):
    _, server, expected = served
    assert served_answers(server, "runs") == expected["runs", 2]


def test_a_new_version_keeps_the_comments_in_the_config(served):
    text = (served[0] / "moved/upgraded1/config.pbtxt").read_text()
    assert "# ours" in text and text.count('"fastnn_format"') == 1


def test_format_1_loads_although_the_native_backend_would_refuse_it(served):
    assert "output logits has the shape [-1, 2] in the config" in served[1].log_path.read_text()


def test_a_client_without_the_files_of_format_2_is_told_to_name_a_checkpoint(served):
    _, server, expected = served
    with pytest.raises(InputError, match="--checkpoint"):
        served_answers(server, "bare2")
    named = served_answers(server, "bare2", checkpoint=SAMPLES / "format_2/checkpoint")
    assert named == expected["old2", 1]


@pytest.mark.parametrize("name", TAMPERED)
def test_a_tokenizer_from_the_server_cannot_name_a_local_file(served, name):
    root, server, _ = served
    # Were it read, it would pass for the right tokenizer.
    vocabulary = hf.AutoTokenizer.from_pretrained(root / "second").get_vocab()
    (root / "notes.txt").write_text(notes := "\n".join(sorted(vocabulary, key=vocabulary.get)))
    with pytest.raises(InputError, match="is damaged|holds no tokenizer"):
        served_answers(server, name)
    assert (root / "notes.txt").read_text() == notes


def test_another_tokenizer_is_refused_and_inspect_leaves_the_packed_one_out(
    served, refusal, capsys
):
    root, server, _ = served
    with pytest.raises(InputError, match="tokenizer is not the one"):
        served_answers(server, "runs", 1, checkpoint=root / "second")
    assert not refusal("inspect", "runs", "--url", server.http_url)
    assert "fastnn_version_2" in (shown := capsys.readouterr().out) and len(shown) < 1500


def test_image_settings_travel_with_the_version(served):
    with FastNNClient(served[1].grpc_url, "pictures") as client:
        processor = ImageClassificationProcessor.from_client(client)
        picture = Image.new("RGB", (30, 30), "red")
        (result,) = predict(client, [picture], processor, progress=False)
    pixels = (p(picture)["pixel_values"][0] for p in (processor.image_processor, IMAGE_SETTINGS))
    assert (next(pixels) == next(pixels)).all() and result.label in ("cat", "dog")


def test_a_version_keeps_the_settings_of_sentence_transformers_and_no_data(served):
    root, server, _ = served
    kept = {file.name for file in (root / "moved/sentences").rglob("*")}
    assert not kept & {*PRIVATE, "model.safetensors"}
    with FastNNClient(server.grpc_url, "sentences") as client:
        processor = EmbeddingProcessor.from_client(client)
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
    folder = export_model("some/model", tmp_path / "models")
    shutil.rmtree(folder / "1/checkpoint")
    (cached / "refs/main").write_text(second)
    with LocalTriton(folder.parent) as server:
        assert served_answers(server, "model") == local_answers(cached / "snapshots" / first)


def test_a_checkpoint_that_is_saved_again_during_its_export_is_refused(tmp_path, monkeypatch):
    def load_and_save_again(*given, load=hf.BertForSequenceClassification.from_pretrained, **more):
        loaded = load(*given, **more)
        save_checkpoint(tmp_path / "c", CLASSIFIER, ["yes", "no"])
        return loaded

    save_checkpoint(tmp_path / "c", CLASSIFIER, ["no", "yes"])
    monkeypatch.setattr(hf.BertForSequenceClassification, "from_pretrained", load_and_save_again)
    with pytest.raises(InputError, match="written to while it was read"):
        export_model(tmp_path / "c", tmp_path / "models")


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"task": 3}', '{"settings": {"../x.json": {}}}', '{"settings": {"x.py": 1}}'],
)
def test_a_damaged_record_is_named(text, tmp_path):
    checkpoint = copy_sample(2, tmp_path / "m")
    (tmp_path / "m/1/fastnn.json").write_text(text)
    with pytest.raises(InputError, match="fastnn.json is damaged"):
        export_model(checkpoint, tmp_path, name="m")

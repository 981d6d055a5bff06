"""Each kind of checkpoint answers as its own library does, from raw input, or is refused."""

import json
import shutil
import urllib.request

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers as hf
from export import kinds
from server_watch import watched
from serving.reference_client import infer
from serving.repositories import QUICKLY, config_of, serving
from text.tiny_checkpoints import sentence, wordpiece_tokenizer

from fastnn_client import FastNNClient, FastNNError, InputError, LocalTriton, export_model, predict
from fastnn_client import processors as p

ANSWERS = {
    "text-classification": (p.TextClassificationProcessor, "scores"),
    "embedding": (p.EmbeddingProcessor, "vector"),
    "language-modeling": (p.LanguageModelingProcessor, "logprob"),
    "token-classification": (p.TokenClassificationProcessor, "tags"),
    "question-answering": (p.QuestionAnsweringProcessor, "text"),
    "image-classification": (p.ImageClassificationProcessor, "scores"),
    "speech-recognition": (p.SpeechRecognitionProcessor, "text"),
}
TASKS = {name: task for task, named in kinds.KINDS.items() for name in named}
TASKS |= {"peft-object": "text-classification", "sentence-object": "embedding"}
RAW_TEXT = ["bert-pairs", "multi-label", "long-rope", "cross-encoder", "two-poolings"]
RAW_TEXT += ["cut-after-scaling"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server, whose models' checkpoints are gone, and each one's examples and answers."""
    saved, models = (tmp_path_factory.mktemp(name) for name in ("saved", "models"))
    known = {}
    for named in kinds.KINDS.values():
        for name, save in named.items():
            known[name] = save(saved / name)
            export_model(saved / name, models, with_tokenizer=name in RAW_TEXT)
    adapted = kinds.lora_model(saved / "peft", "BertForPreTraining")
    known["peft-object"] = kinds.TEXTS, kinds.lora_scores(adapted)
    export_model(adapted, models, name="peft-object")
    assert "lora_A" in str(adapted)  # it was left as it was
    encoder = kinds.sentence_model(saved / "object", "mean", kinds.DENSE, kinds.NORMALIZE)
    known["sentence-object"] = kinds.TEXTS, encoder.encode(kinds.TEXTS)
    export_model(encoder, models, name="sentence-object")
    for folder in (saved, *models.glob("*/1/checkpoint")):
        shutil.rmtree(folder)
    with watched(LocalTriton(models, **QUICKLY)) as server:
        yield server, known, models


def answers(server, name, examples, task=None, **options):
    kind, field = ANSWERS[task or TASKS[name.removesuffix("-text")]]
    with FastNNClient(server.http_url, name) as client:
        results = predict(client, examples, kind.from_client(client, **options))
    return [getattr(result, field) for result in results]


def assert_equal(found, expected):
    for ours, theirs in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        if ours.dtype.kind == "U":
            assert ours.tolist() == theirs.tolist()
        else:
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, strict=False)


@pytest.mark.parametrize("name", [*TASKS, *(f"{name}-text" for name in RAW_TEXT)])
def test_it_answers_as_its_own_library_with_only_the_url(served, name):
    server, known, models = served
    examples, expected = known[name.removesuffix("-text")]
    assert_equal(answers(server, name, examples), expected)
    assert str(models.parent) not in (models / name / "config.pbtxt").read_text()


@pytest.mark.parametrize("name", kinds.REFUSED)
def test_what_cannot_be_followed_is_refused_by_name(name, tmp_path):
    save, message = kinds.REFUSED[name]
    save(tmp_path / name)
    with pytest.raises(InputError, match=message):
        export_model(tmp_path / name, tmp_path / "models")
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize("name", ["lora", "peft-object"])
def test_an_adapter_keeps_its_labels_and_triton_names_them(served, name):
    server, known, _ = served
    ids = kinds.WORDPIECE(kinds.TEXTS[0])
    body = {
        "inputs": [
            {"name": key, "datatype": "INT64", "shape": [1, len(row)], "data": row}
            for key, row in ids.items()
        ],
        "outputs": [{"name": "logits", "parameters": {"classification": 1}}],
    }
    (best,) = post(server, f"{name}/infer", body)["outputs"][0]["data"]
    assert best.rpartition(":")[2] == kinds.LABELS[int(known[name][1][0].argmax())]


def post(server, path, body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.http_url}/v2/models/{path}", json.dumps(body).encode()) as reply:
        return json.load(reply)


def test_plain_json_gets_a_label_and_scores_or_a_vector(served):
    server, known, _ = served
    (text, pair), scores = (column[0] for column in known["bert-pairs"])
    reply = post(server, "bert-pairs-text/generate", {"text": text, "text_pair": pair})
    assert reply["label"] == kinds.LABELS[np.argmax(scores)]
    assert_equal([reply["scores"]], [scores])
    texts, vectors = known["two-poolings"]
    sent = {"name": "text", "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}
    (reply,) = post(server, "two-poolings-text/infer", {"inputs": [sent]})["outputs"]
    assert reply["name"] == "embedding"
    assert_equal(np.reshape(reply["data"], reply["shape"]), vectors)


def test_a_prompt_is_never_added_twice(served):
    with pytest.raises(InputError, match="a prompt by itself"):
        answers(served[0], "two-poolings-text", ["a"], prompt_name="document")


@pytest.mark.parametrize("name", ["unscaled", "dense", "cut-after-scaling"])
def test_a_caller_with_token_ids_finds_one_vector_and_it_is_the_finished_one(served, name):
    server, known, _ = served
    outputs = infer(server, name, kinds.WORDPIECE(kinds.TEXTS[:1], return_tensors="np"))
    (vectors,) = (array for array in outputs.values() if array.ndim == 2)
    assert_equal(vectors, known[name][1][:1])


def test_options_that_the_graph_cannot_follow_are_applied_to_the_states_or_refused(served):
    server, known, _ = served
    (whole,) = answers(server, "cut-after-scaling", kinds.TEXTS[:1], truncate_dim=16)
    assert_equal([whole[:5]], known["cut-after-scaling"][1][:1])
    (unscaled,) = answers(server, "last-token", kinds.TEXTS[:1], normalize=False)
    assert unscaled.norm() > 2
    with pytest.raises(InputError, match="has Dense and LayerNorm"):
        answers(server, "dense", kinds.TEXTS, normalize=False)
    assert len(answers(server, "dense", kinds.TEXTS, pooling="mean")[0]) == 16


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_pair_is_compared_as_sentence_transformers_does(served, name):
    server, known, _ = served
    with FastNNClient(server.grpc_url, "unscaled") as client:
        options = {} if name == "dot" else {"similarity": name}
        processor = p.EmbeddingProcessor.from_client(client, **options)
        (result,) = predict(client, [kinds.TEXTS[:2]], processor)
    expected = st.SimilarityFunction.to_similarity_fn(name)(*known["unscaled"][1][:2])
    assert (processor.similarity, result.similarity) == (name, pytest.approx(expected.item(), 1e-3))


def test_vectors_that_differ_from_the_librarys_are_refused(tmp_path, monkeypatch):
    kinds.sentences(tmp_path / "c", "mean")
    monkeypatch.setattr(st.SentenceTransformer, "encode", lambda _, x, **__: torch.ones(len(x), 16))
    with pytest.raises(FastNNError, match="differ from those of sentence-transformers"):
        export_model(tmp_path / "c", tmp_path / "models")


def save_long(folder, family, **settings):
    """Gives a short and a long text, and the scores of each on a model that ran nothing else."""
    tokenizer = wordpiece_tokenizer(model_input_names=["input_ids", "attention_mask"])
    tokenizer.model_max_length = 512
    settings |= {"max_position_embeddings": 514, "type_vocab_size": 1, "sep_token_id": 3}
    settings["num_hidden_layers"] = 2  # in the first, the token that is classified sees them all
    kinds.save(folder, f"{family}ForSequenceClassification", tokenizer, **settings)
    texts = [sentence(5, 0), sentence(280, 1)]
    return texts, [kinds.pipeline_scores("text-classification", str(folder), [x])[0] for x in texts]


def test_a_path_that_begins_past_300_tokens_is_found_and_transformers_runs_it(tmp_path):
    texts, expected = save_long(tmp_path / "bird", "BigBird", block_size=32)
    with pytest.raises(FastNNError, match=r"shape \[1, 512\].*--format transformers"):
        export_model(tmp_path / "bird", tmp_path / "models", format="torchscript")
    folder = export_model(tmp_path / "bird", tmp_path / "models", format="transformers")
    shutil.rmtree(tmp_path / "bird")
    with LocalTriton(folder.parent, **QUICKLY) as server:
        for text, scores in zip(texts, expected, strict=True):
            assert_equal(answers(server, "bird", [text], "text-classification"), [scores])
    assert config_of(folder).max_batch_size == 1


def test_a_model_in_memory_is_not_changed_by_being_run(tmp_path):
    save_long(tmp_path, "BigBird", block_size=32)
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    with pytest.raises(FastNNError, match="could not be exported"):
        export_model(model, tmp_path / "models", format="torchscript")
    assert model.bert.attention_type == "block_sparse"


@pytest.mark.full
def test_the_commands_serve_a_longformer_and_an_adapter_by_their_folders(tmp_path):
    texts, expected = save_long(tmp_path / "long", "Longformer", attention_window=64)
    examples, scores = kinds.lora(tmp_path / "adapter")
    with serving("-m", tmp_path / "long", "-m", tmp_path / "adapter") as server:
        assert_equal(answers(server, "long", texts, "text-classification"), expected)
        assert_equal(answers(server, "adapter", examples, "text-classification"), scores)

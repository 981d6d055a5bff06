"""Processors in front of a real Triton: raw text, an image's file, pooling and causal labels."""

import io
import math

import pytest
import torch
from PIL import Image
from server_watch import watched
from text import tiny_checkpoints as tiny
from torchmetrics.text import Perplexity

from fastnn_client import FastNNClient, LocalTriton, evaluate, export_model, predict
from fastnn_client.processors import (
    EmbeddingProcessor,
    ImageClassificationProcessor,
    TextClassificationProcessor,
    TokenizedProcessor,
)

TEXTS = [tiny.sentence(words, words) for words in (1, 4, 30, 9)]


@pytest.mark.parametrize("tokenizer", [None, tiny.wordpiece_tokenizer()], ids=["bare", "tokenizer"])
def test_a_model_of_raw_text_needs_only_its_labels(served, tokenizer):
    examples = [{"text": "a" * n, "label": "long" if n > 4 else "short"} for n in range(1, 21)]
    processor = TextClassificationProcessor(tokenizer, labels=["short", "long"])
    with served.client("raw") as client:
        assert evaluate(client, examples, processor).metrics["accuracy"] == 100
        (result,) = predict(client, ["é"], EmbeddingProcessor(prompt="query: ", normalize=False))
    assert result.vector.tolist() == [0, len("query: é".encode()) - 4]


def test_a_model_that_decodes_images_gets_their_files(served, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"12345")
    images = [tmp_path / "a.jpg", b"1\0\0", Image.new("RGB", (2, 2))]
    processor = ImageClassificationProcessor(labels=["short", "long"])
    with served.client("raw", "http") as client:
        results = predict(client, images, processor)
        (batch,) = processor.for_model(client).process_batch(images)
    sure = 1 / (1 + math.exp(-1))
    assert [result.scores[1] for result in results] == pytest.approx([sure, 1 - sure, 1])
    assert Image.open(io.BytesIO(batch["RAW"][2, 0])).size == (2, 2)


def test_a_subclass_of_a_task_has_its_own_hooks_called(served):
    sizes = []

    class Hooked(TextClassificationProcessor):
        batch_rows = 3

        def encode(self, example):
            return {"RAW": example["text"] * 2}

        def collate(self, rows):
            sizes.append(len(rows))
            return super().collate(rows)

        def decode(self, outputs, rows):
            return super().decode(outputs, rows).label.upper()

    processor = Hooked(tiny.wordpiece_tokenizer(), labels=["short", "long"])
    with served.client("raw") as client:
        assert predict(client, ["a", "abc"] * 100, processor) == ["SHORT", "LONG"] * 100
    assert max(sizes) == 3


class NoScore:
    def update(self, predictions, targets):
        pass

    def compute(self):
        return 0


@pytest.mark.parametrize("top", [1, 5, 100])
def test_embedding_errors_rank_alike_in_any_order_and_on_any_scale(served, top):
    """With `aaaaa`, the cosines of these texts are 1, 0 and -1."""
    shares = {"aaaaaa": 0.2, "aaaa": 0.5, "a": 1}
    examples = [{"text": t, "text_pair": "aaaaa", "label": top * shares[t]} for t in shares]
    with served.client("raw") as client:
        for ordered in (examples, examples[::-1]):
            report = evaluate(client, ordered, EmbeddingProcessor(), metrics={"none": NoScore()})
            assert [(m.input.split()[0], m.severity) for m in report.worst_errors] == [
                ("a", pytest.approx(2)),
                ("aaaaaa", pytest.approx(0.8)),
                ("aaaa", pytest.approx(0.5)),
            ]


@pytest.mark.parametrize(
    "labels", [[5, 6, 7, 8, 9, 10], [-100, 6, 7, 8, 9, 10], [6, 7, 8, 9, 10, -100]]
)
def test_a_loaders_labels_are_shifted_unless_they_are_already(served, labels):
    batch = {"input_ids": torch.arange(5, 11)[None], "labels": torch.tensor([labels])}
    with served.client("next_id") as client:
        assert evaluate(client, [batch]).metrics["accuracy"] == 100


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    tokenizer = tiny.wordpiece_tokenizer(padding_side="left", model_input_names=["input_ids"])
    models = {
        "encoder": tiny.save_checkpoint(folder / "encoder", "BertModel"),
        "causal": tiny.save_decoder(folder / "causal", "GPT2LMHeadModel", tokenizer, 0),
    }
    ids = torch.randint(5, 20, (2, 7))
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    export_model(folder / "encoder", folder / "repository")
    export_model(
        models["causal"],
        folder / "repository",
        name="causal",
        example=example,
        output_names=["logits"],
    )
    with watched(LocalTriton(folder / "repository")) as server:
        yield server, models, folder


@pytest.mark.full
@pytest.mark.parametrize(
    ("pooling", "read"), [("mean", "pooled_mean"), ("max", "last_hidden_state")]
)
def test_the_exports_pooled_vector_is_used_only_for_its_pooling(exported, pooling, read):
    server, models, _ = exported
    with FastNNClient(server.grpc_url, "encoder") as client:
        processor = EmbeddingProcessor.from_client(client, pooling=pooling)
        assert processor.outputs_read([output.name for output in client.spec.outputs]) == [read]
        results = predict(client, TEXTS, processor)
    for result, local in zip(
        results, tiny.run_locally(processor, models["encoder"], TEXTS), strict=True
    ):
        torch.testing.assert_close(result.vector, local.vector, atol=1e-4, rtol=0)


@pytest.mark.full
def test_a_causal_model_has_its_local_perplexity(exported):
    server, models, folder = exported
    ids = tiny.wordpiece_tokenizer()(TEXTS)["input_ids"]
    losses = [models["causal"](t, labels=t).loss for t in (torch.tensor([own]) for own in ids)]
    counts = torch.tensor([len(own) - 1 for own in ids])
    expected = (torch.stack(losses) @ counts.float() / counts.sum()).exp().item()
    rows = [{"input_ids": own, "labels": own} for own in ids]
    with FastNNClient(server.grpc_url, "causal") as client:
        for processor in (
            TokenizedProcessor(),
            TokenizedProcessor.from_pretrained(folder / "causal"),
        ):
            report = evaluate(client, rows, processor, metrics={"perplexity": Perplexity()})
            assert report.metrics["perplexity"] == pytest.approx(expected, rel=1e-3)

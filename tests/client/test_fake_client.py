import asyncio
import socket

import pytest
import torch
from text.tiny_checkpoints import SENTIMENTS, save_checkpoint, sentence, wordpiece_tokenizer

from fastnn_client import (
    InputError,
    ModelSpec,
    ServerError,
    TensorSpec,
    Unavailable,
    apredict,
    evaluate,
    predict,
)
from fastnn_client.processors import TextClassificationProcessor
from fastnn_client.testing import fake_client

SUMS = ModelSpec(
    "sums",
    inputs=(TensorSpec("a", "INT32", (-1, 2)), TensorSpec("b", "INT32", (-1, 2))),
    outputs=(TensorSpec("difference", "FP32", (-1, 2)),),
    max_batch_size=2,
)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)


def test_a_module_gets_the_real_binding_casts_and_errors():
    module = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout())
    client, rows = fake_client(module), torch.rand(70, 4)
    assert client.spec.inputs == (TensorSpec("input", "FP32", (-1, 4)),)
    torch.testing.assert_close(client.request(rows.double()).output, module[0](rows))
    assert module.training
    with pytest.raises(InputError, match=r"shape \[-1, 4\], got \[1, 5\]"):
        client.request(torch.ones(1, 5))


@pytest.mark.parametrize(
    ("module", "batch"),
    [
        (torch.nn.Embedding(9, 2), torch.arange(7)[None]),
        (torch.nn.Conv2d(3, 2, 3), torch.rand(1, 3, 5, 9)),
        (torch.nn.CosineSimilarity(), (torch.rand(3, 5), torch.rand(3, 5))),
    ],
)
def test_a_spec_is_found_from_the_first_layer(module, batch):
    expected = module(*batch) if isinstance(batch, tuple) else module(batch)
    torch.testing.assert_close(fake_client(module).request(batch).output, expected)


def test_where_it_cannot_be_an_example_is_asked_for():
    module = torch.nn.Bilinear(4, 5, 1)
    with pytest.raises(InputError, match="example="):
        fake_client(module)
    client = fake_client(module, example=(torch.ones(1, 4), torch.ones(1, 5)))
    assert client.request((torch.ones(3, 4), torch.ones(3, 5))).output.shape == (3, 1)


@pytest.mark.parametrize("function", [lambda b, a: a - b, lambda x, y: {"difference": x - y}])
def test_a_function_with_a_spec(function):
    out = fake_client(function, SUMS).request({"b": torch.ones(5, 2), "a": torch.full((5, 2), 3)})
    assert torch.equal(out.difference, torch.full((5, 2), 2.0))
    with pytest.raises(InputError, match="spec="):
        fake_client(function)


def test_a_functions_failures():
    def busy(a, b):
        raise Unavailable("the queue is full")

    for function, kind, words in [
        (busy, Unavailable, "queue is full"),
        (lambda a, b: 1 / 0, ServerError, "ZeroDivisionError"),
        (lambda a, b: a.sum(), ServerError, r"shape \[\] for difference"),
    ]:
        with pytest.raises(kind, match=words):
            fake_client(function, SUMS).request(([[1, 2]], [[3, 4]]))


def test_a_generator_streams():
    def words(prompt):
        yield from prompt.item().split()

    prompt, text = (TensorSpec(name, "BYTES", (1,)) for name in ("prompt", "text"))
    spec = ModelSpec("llm", inputs=(prompt,), outputs=(text,), decoupled=True)
    assert list(fake_client(words, spec).generate("one two")) == ["one", "two"]


def test_a_transformers_model_predicts_and_is_scored(tmp_path):
    saved = save_checkpoint(tmp_path, "BertForSequenceClassification", SENTIMENTS)
    model, texts = (
        type(saved).from_pretrained(tmp_path),
        [sentence(1 + n % 9, n) for n in range(1, 41)],
    )
    batch = wordpiece_tokenizer()(texts, padding=True, return_tensors="pt")
    labels = [SENTIMENTS[number] for number in saved(**batch).logits.argmax(-1)]
    assert len(set(labels)) > 1

    client = fake_client(model)
    processor = TextClassificationProcessor.from_client(client)
    assert [result.label for result in predict(client, texts, processor)] == labels
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    assert evaluate(client, rows, processor).metrics["accuracy"] == 100
    results = asyncio.run(apredict(fake_client(model, asynchronous=True), texts, processor))
    assert [result.label for result in results] == labels

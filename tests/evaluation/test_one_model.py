"""A processor always has the labels and the tokenizer of the version that answers."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from text import tiny_checkpoints as tiny

from fastnn_client import FastNNError, InputError, evaluate, export_model, predict
from fastnn_client.processors import TextClassificationProcessor

TEXTS = [tiny.sentence(1 + n % 9, n) for n in range(12)]


@pytest.fixture(scope="module")
def twins(served):
    """Two exports of one classifier. The second has its labels in the reverse order."""
    model, tokenizer = served.modules["sentiment"], tiny.wordpiece_tokenizer()
    twin = type(model).from_pretrained(served.folder / "sentiment")
    for weights in twin.classifier.parameters():
        weights.data = weights.data.flip(0)
    twin.config.id2label = dict(enumerate(reversed(tiny.SENTIMENTS)))
    for part in twin, tokenizer:
        part.save_pretrained(served.folder / "reversed")
    folder = served.folder / "twins"
    for name in "sentiment", "reversed":
        export_model(served.folder / name, folder / name, name="swapped", format="torchscript")
    return folder


@pytest.fixture
def client(served, twins):
    with served.client("swapped") as client:
        deploy(served, client, twins / "sentiment")
        yield client


def deploy(served, client, repository):
    target = served.folder / "repository/swapped"
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(repository / "swapped", target, copy_function=shutil.copyfile)
    client.server.load("swapped")


def by_hand(client, processor):
    (batch,) = processor.process_batch(TEXTS, len(TEXTS))
    return processor.process_output_batch(client.request(batch), batch)


def scores(results):
    return torch.tensor([[one.scores_by_name[name] for name in tiny.SENTIMENTS] for one in results])


def test_an_old_processor_follows_other_weights_under_one_version(served, twins, client):
    processor = TextClassificationProcessor.from_client(client)
    before = predict(client, TEXTS, processor)
    deploy(served, client, twins / "reversed")
    for after in predict(client, TEXTS, processor), by_hand(client, processor):
        assert after[0].scores == pytest.approx(before[0].scores[::-1], abs=1e-5)
        torch.testing.assert_close(scores(after), scores(before))

    def swapping():
        yield from ({"text": text, "label": "Neutral"} for text in TEXTS * 10)
        with served.client("swapped") as operator:
            deploy(served, operator, twins / "sentiment")
        yield from ({"text": text, "label": "Neutral"} for text in TEXTS)

    with pytest.raises(FastNNError, match="other weights"):
        evaluate(client, swapping(), processor)


def test_a_services_calls_outlive_a_new_version(served, client):
    processor = TextClassificationProcessor.from_client(client)
    before = scores(predict(client, TEXTS[:1], processor))
    export_model(
        served.folder / "reversed",
        served.folder / "repository",
        name="swapped",
        format="torchscript",
    )
    config = served.folder / "repository/swapped/config.pbtxt"
    config.write_text(re.sub(r"(?s)version_policy.*?}\s*}", "", config.read_text()))
    with served.client("swapped") as operator, ThreadPoolExecutor(1) as other:
        loading, is_old = other.submit(operator.server.load, "swapped"), True
        while is_old:
            is_old = not loading.done()
            torch.testing.assert_close(scores(predict(client, TEXTS[:1], processor)), before)
        loading.result()
    (last,) = predict(client, TEXTS[:1], processor)
    assert client.describe().versions == ("2",)
    torch.testing.assert_close(scores([last]), before)


def test_a_wrong_tokenizer_is_an_error(served):
    processor = TextClassificationProcessor(tiny.byte_level_tokenizer(), labels=tiny.SENTIMENTS)
    with served.client("sentiment") as client:
        for run in lambda: predict(client, TEXTS, processor), lambda: processor.for_model(client):
            with pytest.raises(InputError, match="tokenizer is not the one"):
                run()

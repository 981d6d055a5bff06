"""What a run writes never costs the user a file, and never shows a secret."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest
from evaluation.by_hand import RIGHT, WRONG, classifier, reviews, write_model
from PIL import Image

from fastnn_client import InputError, ServerError, evaluate, predict, read_examples
from fastnn_client.processors import Processor


@pytest.fixture(scope="module")
def client(plain):
    with plain.client("right") as client:
        yield client


@pytest.fixture
def path(tmp_path):
    return tmp_path / "p.jsonl"


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.read_bytes()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("form", [lambda examples: examples, list, iter])
def test_the_input_is_not_replaced(client, path, form, overwrite):
    before = write_lines(path, reviews(20))
    examples = form(read_examples(path, "text-classification"))
    with pytest.raises(InputError, match="is the input"):
        evaluate(client, examples, classifier(), predictions=path, overwrite=overwrite)
    assert path.read_bytes() == before


def test_nor_is_an_input_that_the_caller_read(client, path):
    before = write_lines(path, reviews(20))
    with pytest.raises(InputError, match="seems to be the input"):
        evaluate(client, map(json.loads, path.open()), classifier(), predictions=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["p.jsonl", "p.jsonl.gz"])
def test_only_a_finished_run_is_replaced_unasked(client, tmp_path, name):
    def score(examples, **options):
        return evaluate(client, examples, classifier(), predictions=path, **options)

    path = tmp_path / name
    with pytest.raises(InputError, match="example 30.*--resume"):
        score([*reviews(30), {"text": "good"}])
    unfinished = path.read_bytes()
    with pytest.raises(InputError, match="30 results of an unfinished run.*--overwrite"):
        score(reviews(40))
    assert path.read_bytes() == unfinished
    assert score(reviews(40), resume=True).resumed == 30
    assert score(reviews(5)).examples == 5
    with pytest.raises(InputError, match="example 9"):
        score([*reviews(9), {"text": "good"}], resume=True)
    with pytest.raises(InputError, match="9 results of an unfinished run"):
        score(reviews(7))
    score(reviews(7), overwrite=True)
    content = gzip.decompress(path.read_bytes()) if name.endswith("gz") else path.read_bytes()
    assert len([json.loads(line) for line in content.splitlines()]) == 7
    assert [own.name for own in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("content", ['{"accuracy": 91}', "notes", '{"a": 1}\n', "[1,\n2]"])
def test_resuming_leaves_a_foreign_file_alone(client, path, content):
    path.write_text(content)
    with pytest.raises(InputError, match="cannot resume"):
        evaluate(client, reviews(4), classifier(), predictions=path, resume=True)
    assert path.read_text() == content


def test_a_second_run_cannot_write_the_same_file(client, path):
    def examples():
        yield from reviews(100)
        with ThreadPoolExecutor(1) as thread, pytest.raises(InputError, match="another run"):
            options = {"predictions": path, "overwrite": True}
            thread.submit(evaluate, client, reviews(3), classifier(), **options).result()

    assert evaluate(client, examples(), classifier(), predictions=path).examples == 100
    assert len(path.read_text().splitlines()) == 100


class Anything(Processor):
    """Sends the same row for any example, so that only a fingerprint can tell two apart."""

    def __init__(self, **options):
        pass

    def encode(self, example):
        return {"input_ids": [2, 5], "attention_mask": [1, 1]}

    def decode(self, outputs, rows):
        return int(outputs[0]["logits"].argmax())

    def target(self, example):
        return 1

    def default_metrics(self):
        return {"count": self}

    def update(self, results, targets):
        pass

    def compute(self):
        return 0


def palette(colour):
    image = Image.new("P", (8, 8))
    image.putpalette(colour)
    return image


def pixels(green):
    array = np.zeros((150, 150, 3), "u1")
    array[..., 1] = green
    return array


def named(*names):
    features = datasets.Features(label=datasets.ClassLabel(names=list(names)))
    return datasets.Dataset.from_dict({"label": [0]}, features)


CHANGES = {
    "a palette": ([{"image": palette([0, 0, 0])}], [{"image": palette([9, 9, 9])}]),
    "one channel of a large array": ([{"image": pixels(0)}], [{"image": pixels(9)}]),
    "a key called source": ([{"source": "Hallo"}], [{"source": "Bonjour"}]),
    "the names of classes": (named("a", "b"), named("b", "a")),
    "an array in a list": ([{"x": [{"y": np.zeros(3)}]}], [{"x": [{"y": np.ones(3)}]}]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_neither_resumes_nor_compares(client, path, change):
    before, after = CHANGES[change]
    evaluate(client, before, Anything(), predictions=path)
    assert evaluate(client, before, Anything(), predictions=path, resume=True).resumed == 1
    for options in {"predictions": path, "resume": True}, {"against": path}:
        with pytest.raises(InputError, match="other data"):
            evaluate(client, after, Anything(), **options)


@pytest.mark.parametrize("form", [str, lambda path: path])
def test_a_file_counts_by_its_bytes(client, path, tmp_path, form):
    (picture := tmp_path / "a.png").write_bytes(b"one")
    evaluate(client, [{"picture": form(picture)}], Anything(), predictions=path)
    picture.write_bytes(b"two")
    with pytest.raises(InputError, match="other data"):
        evaluate(client, [{"picture": form(picture)}], Anything(), predictions=path, resume=True)


def test_a_model_without_a_record_must_give_its_saved_answers(plain, path):
    write_model(plain.folder, "mended", WRONG)
    with plain.client("mended") as client:
        client.server.load("mended")
        evaluate(client, reviews(20), classifier(), predictions=path)
        assert evaluate(client, reviews(30), classifier(), predictions=path, resume=True).resumed
        client.server.unload("mended")
        write_model(plain.folder, "mended", RIGHT + "  # of another size, for Python's cache")
        client.server.load("mended")
        with pytest.raises(InputError, match="now gives other answers"):
            evaluate(client, reviews(40), classifier(), predictions=path, resume=True)
    assert len(path.read_text().splitlines()) == 30


@pytest.mark.parametrize(
    "options",
    [{"jwt": "s3cret"}, {"anything": {"apiKey": ["s3cret"]}}, {"x": '{"api_key": "s3cret"}'}],
)
def test_no_text_of_an_option_is_recorded(client, path, options):
    report = evaluate(client, [{}], Anything(size=3, **options), predictions=path)
    forms = report.to_html(), report.to_markdown(), json.dumps(report.to_dict()), path.read_text()
    assert not any("s3cret" in form for form in forms)
    assert report.run.options["size"] == 3
    other = json.loads(json.dumps(options).replace("s3cret", "0ther"))
    with pytest.raises(InputError, match="cannot resume.*option") as caught:
        evaluate(client, [{}], Anything(size=3, **other), predictions=path, resume=True)
    assert "0ther" not in str(caught.value)


def test_without_retries_no_row_is_sent_twice(plain):
    texts = ["good" + " film" * length for length in range(60)]
    texts[30] += " unheard-of"
    (plain.folder / "rows").write_text("")
    with plain.client("logged", retries=0) as client, pytest.raises(ServerError, match="unknown"):
        predict(client, texts[:31] + texts[40:], classifier())
    sent = (plain.folder / "rows").read_text().split()
    assert 0 < len(sent) == len(set(sent))

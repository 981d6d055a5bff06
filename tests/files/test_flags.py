"""The commands read a file as their flags say."""

import json
import signal
import sys
from importlib.metadata import entry_points
from typing import ClassVar

import pytest
import transformers
from server_watch import watched

from fastnn_client import LocalTriton, export_model
from fastnn_client.processors import TextClassificationProcessor

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves a small multi-label classifier."""
    checkpoint, repository = (tmp_path_factory.mktemp(name) for name in ("checkpoint", "models"))
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS),
        id2label=dict(enumerate(["funny", "sad", "long"])),
        problem_type="multi_label_classification",
        **{"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1, "initializer_range": 1.0},
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(checkpoint)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(checkpoint)
    export_model(checkpoint, repository, name="moods")
    with watched(LocalTriton(repository)) as triton:
        yield triton


@pytest.fixture
def fastnn(server, monkeypatch, capfd, tmp_path):
    """Save `content` and run a command on it. Gives what was printed, or raises the error."""
    main = entry_points(group="console_scripts")["fastnn"].load()

    def run(command, content, *flags):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        where = ["--url", server.http_url, "--model", "moods"]
        monkeypatch.setattr(sys, "argv", ["fastnn", command, "a.csv", *where, *flags])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capfd.readouterr()
        if ending.value.code:
            raise RuntimeError(f"{err}{ending.value.code}")
        return [json.loads(line) for line in out.splitlines()] if command == "predict" else out

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def test_flags_reach_the_reader(fastnn):
    content = 'made today\nkey:left:right\n7:"Плохо:film\n'.encode("cp1251")
    flags = ["--encoding", "cp1251", "--separator", ":", "--skip-lines", "1", "--no-quotes"]
    flags += ["--text-column", "2", "--column", "text_pair=right", "--id-column", "key"]
    (line,) = fastnn("predict", content, *flags, "--header-row", "--format", "csv")
    assert (line["id"], line["text"], line["text_pair"]) == ("7", '"Плохо', "film")
    with pytest.raises(RuntimeError, match="two columns were named for the text"):
        fastnn("predict", content, *flags, "--column", "text=right")


class Counting(TextClassificationProcessor):
    parsed: ClassVar[list[str]] = []

    @classmethod
    def read_row(cls, cells, reader):
        cls.parsed.append(cells["text"])
        return super().read_row(cells, reader)


def test_rows_that_were_checked_ahead_are_parsed_once(fastnn):
    texts = ["good"] * 20_000 + ["bad", "film"]
    content = "text\n" + "\n".join(texts) + "\n"
    lines = fastnn("predict", content, "--task", f"{__name__}:Counting", "--limit", "20001")
    assert [line["text"] for line in lines] == Counting.parsed == texts[:-1]


def test_an_empty_cell_gets_its_line(fastnn):
    lines = fastnn("predict", "id,text\n1,good\n2,\n3,bad\n")
    assert [(line["id"], line["text"]) for line in lines] == [
        ("1", "good"),
        ("2", ""),
        ("3", "bad"),
    ]


def test_a_column_for_each_label_scores_as_lists_do(fastnn, tmp_path):
    texts = ["good", "bad film", "film film", "bad good bad"]
    said = [line["labels"] for line in fastnn("predict", "text\n" + "\n".join(texts))]
    names = ["long", "funny", "sad"]
    rows = [
        [text, *(str(int(n in own)) for n in names)] for text, own in zip(texts, said, strict=True)
    ]
    content = "".join(",".join(row) + "\n" for row in [["text", *names], *rows])
    for flags in ([], ["--label-column", "sad,long,funny"]):
        fastnn("eval", content, *flags, "--report", "report.json")
        assert json.loads((tmp_path / "report.json").read_text())["metrics"]["accuracy"] == 100

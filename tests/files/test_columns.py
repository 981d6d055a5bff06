"""Whole rows, kept columns, the roles of any task, and the command line's single pass."""

import operator

import pandas
import pytest

from fastnn_client import InputError, read_examples
from fastnn_client._cli import checked_examples
from fastnn_client._cli.data_flags import DataFlags
from fastnn_client.processors import TextClassificationProcessor

TASK = "text-classification"
FRAME = pandas.DataFrame({"source": [" Hallo ", "Tag"], "Stars": ["five", "one"]})
SAVERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
}


@pytest.fixture(params=SAVERS)
def path(request, tmp_path):
    SAVERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_an_own_task_gets_whole_rows(path, own_task):
    options = {"columns": {"label": "stars"}, "label_map": {"FIVE": "good"}, "labels": True}
    first, second = read_examples(path, own_task, **options)
    assert first.pop("row_source").startswith(str(path))
    assert first == {"source": " Hallo ", "Stars": "five", "label": "good"}
    assert second["label"] == "one"


def test_an_own_task_reads_plain_text_and_refuses_twin_columns(read, own_task):
    assert read("Well, fine\nNo, dull\n", "a.txt", own_task)[1] == {"text": "No, dull"}
    with pytest.raises(InputError, match="several columns are called 'a'"):
        read("a,a\n1,2\n", task=own_task)


def test_columns_are_kept(path):
    first, _ = read_examples(path, TASK, columns={"text": 1}, keep=["stars", "source"])
    assert (first["text"], first["kept"]) == ("Hallo", {"stars": "five", "source": " Hallo "})
    with pytest.raises(InputError, match=r"no column is called 'x' \(--keep\).*'Stars'"):
        list(read_examples(path, TASK, columns={"text": 1}, keep=["x"]))


def test_any_role_is_named_by_one_flag(tmp_path):
    (tmp_path / "a.WAV").touch()
    (path := tmp_path / "a.csv").write_text("recording,said\na.WAV,Hello\n")
    task = "speech-recognition"
    with pytest.raises(InputError, match="--column audio=NAME"):
        DataFlags(path).read(task, labels=True)
    (example,) = DataFlags(path, column=["audio=recording"], text_column="2").read(
        task, labels=True
    )
    assert (example["audio"], example["text"]) == (str(tmp_path / "a.WAV"), "Hello")
    for clips in (tmp_path, tmp_path / "a.WAV"):
        assert [clip["audio"] for clip in read_examples(clips, task)] == [example["audio"]]
    with pytest.raises(InputError, match=r"no 'prompt' column \(--column prompt=NAME\)"):
        DataFlags(path, column=["prompt=said"]).read(task, labels=True)


def test_further_fields_are_found_in_any_case(read):
    (example,) = read('input_ids,Attention Mask\n"[5, 0]","[1, 0]"\n')
    assert list(example["attention_mask"]) == [1, 0]


def test_a_cell_may_hold_a_files_bytes():
    frame = pandas.DataFrame({"image": [{"bytes": b"pixels", "path": "gone.png"}]})
    assert next(iter(read_examples(frame, "image-classification")))["image"] == b"pixels"


def test_the_command_line_parses_each_row_once(tmp_path, monkeypatch):
    parsed = []
    read_row = staticmethod(lambda cells, reader: parsed.append(cells["text"]) or cells)
    monkeypatch.setattr(TextClassificationProcessor, "read_row", read_row)
    monkeypatch.setattr(checked_examples, "_HEAD_EXAMPLES", 100)
    texts = [f"row {number}" for number in range(300)]
    (path := tmp_path / "a.csv").write_text("text\n" + "\n".join(texts) + "\n")
    examples = DataFlags(path).read(TASK, labels=False)
    assert len(examples.head()) == len(parsed) == 100
    assert operator.length_hint(examples) == pytest.approx(300, abs=3)
    assert [example["text"] for example in examples] == parsed == texts
    assert [example["text"] for example in examples] == texts
    assert len(list(DataFlags(path, limit=150).read(TASK, labels=False))) == 150
    assert len(DataFlags(path, limit=100).read(TASK, labels=False)) == 100

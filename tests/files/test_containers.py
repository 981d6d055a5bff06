"""What other libraries write: archives, workbooks, pandas' JSON and saved datasets."""

import bz2
import gc
import gzip
import io
import lzma
import sys
import tempfile

import openpyxl
import pandas
import pytest

from fastnn_client import InputError, read_examples

TASK = "text-classification"
FRAME = pandas.DataFrame({"text": ["Café, at last", 'So "dull"\nto me'], "label": ["pos", "neg"]})
PAIRS = list(zip(FRAME["text"], FRAME["label"], strict=True))


def pairs(examples):
    return [(example["text"], example["label"]) for example in examples]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(read, suffix, library):
    lines = FRAME.to_json(orient="records", lines=True).encode()
    assert pairs(read(library.compress(lines), f"a.jsonl.{suffix}")) == PAIRS
    packed = library.compress(FRAME.to_csv().encode("cp1252"))
    assert pairs(read(packed, "no-suffix")) == PAIRS
    with pytest.raises(InputError, match=f"a.csv.{suffix} cannot be read"):
        read(packed[:-12], f"a.csv.{suffix}")


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
@pytest.mark.parametrize("index", [[0, 1], ["first", "second"]])
def test_pandas_json(read, orient, index):
    assert pairs(read(FRAME.set_axis(index).to_json(orient=orient), "a.json")) == PAIRS


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_pandas_json_with_unknown_columns(read, own_task, orient):
    frame = FRAME.set_axis(["a", "b"], axis="columns")
    assert read(frame.to_json(orient=orient), "a.json", own_task) == frame.to_dict("records")


def test_workbooks(tmp_path, caplog):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [["Reviews"], [], ["Text", "Label", "Note"], *PAIRS, ["Line_x000D_\nend", 1]]:
        book.active.append(row)
    book.create_sheet("Other").append(["text"])
    book["Other"].append(["more"])
    book.save(path)
    found = list(read_examples(path, TASK, labels=True))
    assert pairs(found) == [*PAIRS, ("Line\r\nend", "1")]
    assert found[0]["source"] == f"{path}:4"
    assert "--sheet" in caplog.text
    assert [example["text"] for example in read_examples(path, TASK, sheet="Other")] == ["more"]
    with pytest.raises(InputError, match="no sheet 'x'.*'Other'"):
        list(read_examples(path, TASK, sheet="x"))


def test_excels_error_cells(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [["text", "label", "ratio"], ["#N/A", "pos", "#DIV/0!"], ["ok", "#REF!", 1, "seen"]]:
        book.active.append(row)
    book.save(path)
    with pytest.raises(InputError, match="xlsx:2: a cell holds Excel's error #N/A"):
        list(read_examples(path, TASK))
    book.active["A2"].data_type = "s"  # as if it were typed as text
    book.save(path)
    with pytest.raises(InputError, match="xlsx:3: .*#REF!"):
        list(read_examples(path, TASK))
    assert [row["text"] for row in read_examples(path, TASK, labels=False)] == ["#N/A", "ok"]


def test_an_empty_cell_of_a_lone_column_is_not_skipped_in_silence(tmp_path, caplog):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active["A1"], book.active["A2"], book.active["A4"] = "text", "fine", "dull"
    book.save(path)
    assert len(list(read_examples(path, TASK))) == 2
    assert "xlsx:3: skipped the rows" in caplog.text


def test_dataframes():
    frame = FRAME.assign(label=pandas.array([1, None], "Int64")).rename_axis("id")
    assert list(read_examples(frame, TASK)) == [
        {"source": "DataFrame, row 1", "id": 0, "text": PAIRS[0][0], "label": 1},
        {"source": "DataFrame, row 2", "id": 1, "text": PAIRS[1][0]},
    ]
    with pytest.raises(InputError, match="DataFrame, row 2: the label is empty"):
        list(read_examples(frame, TASK, labels=True))
    tagged = pandas.DataFrame({"tokens": [["in", "Oslo"]], "tags": [[0, 1]]})
    with_arrays = pandas.read_parquet(io.BytesIO(tagged.to_parquet()))
    (example,) = read_examples(with_arrays, "token-classification")
    assert (example["tokens"], example["tags"]) == (["in", "Oslo"], [0, 1])


def test_saved_datasets(tmp_path):
    import datasets

    rows = {"text": ["a", "b", "c"], "input_ids": [[1], [2, 3], [4]], "label": [0, 1, 1]}
    saved = datasets.Dataset.from_dict(rows).cast_column(
        "label", datasets.ClassLabel(names=["pos", "neg"])
    )
    splits = {"plain": saved.select([2, 0]), "tokenized": saved.remove_columns("text")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards=dict.fromkeys(splits, 2))
    assert pairs(read_examples(tmp_path / "plain", TASK)) == [("c", "neg"), ("a", "pos")]
    found = list(read_examples(tmp_path / "tokenized", TASK, labels=True))
    assert [list(example["input_ids"]) for example in found] == rows["input_ids"]
    assert found[2]["source"].endswith("tokenized, row 3") and found[2]["label"] == "neg"
    with pytest.raises(InputError, match="name one of .*plain, .*tokenized"):
        list(read_examples(tmp_path, TASK))


def test_standard_input_is_read_twice_and_leaves_nothing(monkeypatch, tmp_path):
    piped = io.BytesIO(gzip.compress(FRAME.to_csv().encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    examples = read_examples("-", TASK)
    assert pairs(examples) == pairs(examples) == PAIRS
    assert next(iter(examples))["source"] == "stdin:2" and examples.path is None
    del examples
    gc.collect()
    assert not list(tmp_path.iterdir())

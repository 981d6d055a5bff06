"""Whole rows, kept columns, and the roles of any task."""

import pandas
import pytest

from fastnn_client import InputError, read_examples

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


def test_any_role_can_be_named(tmp_path):
    (tmp_path / "a.WAV").touch()
    (path := tmp_path / "a.csv").write_text("recording,said\na.WAV,Hello\n")
    task = "speech-recognition"
    with pytest.raises(InputError, match="--column audio=NAME"):
        list(read_examples(path, task, labels=True))
    (example,) = read_examples(path, task, columns={"audio": "recording", "text": 2})
    assert (example["audio"], example["text"]) == (str(tmp_path / "a.WAV"), "Hello")
    for clips in (tmp_path, tmp_path / "a.WAV"):
        assert [clip["audio"] for clip in read_examples(clips, task)] == [example["audio"]]
    with pytest.raises(InputError, match=r"no 'prompt' column \(--column prompt=NAME\)"):
        read_examples(path, task, columns={"prompt": "said"})


def test_further_fields_are_found_in_any_case(read):
    (example,) = read('input_ids,Attention Mask\n"[5, 0]","[1, 0]"\n')
    assert list(example["attention_mask"]) == [1, 0]


def test_a_cell_may_hold_a_files_bytes():
    frame = pandas.DataFrame({"image": [{"bytes": b"pixels", "path": "gone.png"}]})
    assert next(iter(read_examples(frame, "image-classification")))["image"] == b"pixels"

import bz2
import gzip
import io
import json
import lzma
import random
import tracemalloc
import zipfile

import openpyxl
import pyarrow.parquet
import pytest

from fastnn_client import InputError, read_examples

LINE_BYTES, NESTING_DEPTH = 64 * 2**20, 64  # as the manual states them
TASKS = ["question-answering", "text-classification", "token-classification", "embedding"]
TASKS += ["image-classification", "object-detection", "text-generation", "language-modeling"]
TASKS += ["speech-recognition", "text-to-speech"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.conll", "a.txt"])
def test_a_line_past_the_limit(read, name):
    with pytest.raises(InputError, match=r":2: the line is longer than the limit"):
        read(b"\n" + b"x" * (LINE_BYTES + 1), name, "token-classification")


def test_the_limit_counts_bytes_and_bounds_a_sentence(read):
    with pytest.raises(InputError, match="the line is longer"):
        read("é" * (LINE_BYTES // 2 + 1), "a.txt", format="text")
    with pytest.raises(InputError, match=":1: the sentence is longer"):
        read("a O\n" * 500 + ("a" + " " * 2**20 + "O\n") * 64, "a.conll", "token-classification")


def test_a_document_past_the_limit(tmp_path):
    with (tmp_path / "a.json").open("w") as file:
        file.write("[\n" + '{"text": "a"},\n' * 1000)
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="limit of 1,073,741,824 bytes"):
        list(read_examples(tmp_path / "a.json", "text-classification"))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_nesting(read, name):
    def nested(depth):
        return '{"text": "a", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read(nested(NESTING_DEPTH), name) == [{"text": "a"}]
    for depth in (NESTING_DEPTH + 1, 1_000_000):
        with pytest.raises(InputError, match="nested deeper than the limit of 64"):
            read(nested(depth), name)


def parquet_bytes(table=None, **options):
    out = io.BytesIO()
    table = pyarrow.table(table or {"text": ["a", "é"], "label": [0, 1]})
    pyarrow.parquet.write_table(table, out, **options)
    return out.getvalue()


def packed(library, head, unit, mebibytes):
    """Streams may be joined, so one mebibyte is packed and repeated."""
    return library.compress(head) + library.compress(unit * (2**20 // len(unit))) * mebibytes


def workbook(old, new):
    book, plain, out = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.active.append(["text"])
    book.active.append(["good"])
    book.save(plain)
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return out.getvalue()


def one_long_list(count):
    values = pyarrow.repeat(pyarrow.scalar(0, "int8"), count)
    return {"input_ids": pyarrow.ListArray.from_arrays([0, count], values)}


BOMBS = {
    "lists.json.gz": lambda: packed(gzip, b"[\n", b"[],", 40),
    "lines.json.gz": lambda: packed(gzip, b"[", b"\n", 40),
    "spaces.json.xz": lambda: packed(lzma, b"[\n", b" " * 1023 + b"\n", 900),
    "lists.jsonl.gz": lambda: packed(gzip, b'{"text": "a"}\n{"text": [', b"[],", 20),
    "cells.csv.gz": lambda: packed(gzip, b"", b"a,", 20),
    "line.txt.bz2": lambda: packed(bz2, b"a", "é and more ".encode(), 10_000),
    "cell.xlsx": lambda: workbook(b"good", b"a" * (LINE_BYTES + 1)),
    "cells.xlsx": lambda: workbook(b"</row>", b"<c/>" * 2**22 + b"</row>"),
    "cell.parquet": lambda: parquet_bytes({"text": ["a" * (LINE_BYTES + 1)]}, compression="zstd"),
    "list.parquet": lambda: parquet_bytes(one_long_list(2**23)),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_unpacks_past_the_limits(read, name):
    content = BOMBS[name]()
    assert len(content) < 2**21
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit of"):
            read(content, name)
        assert tracemalloc.get_traced_memory()[1] < 4 * LINE_BYTES
    finally:
        tracemalloc.stop()


def test_a_row_past_the_end_of_a_sheet(read):
    far = b'<row r="2000000000"><c><v>1</v></c></row></sheetData>'
    with pytest.raises(InputError, match="limit of 1,048,576 rows"):
        read(workbook(b"</sheetData>", far), "a.xlsx")


def test_files_that_pack_well_are_still_read(read):
    texts = ["a long review " * 10_000 + "ends"] * 150
    document = gzip.compress(json.dumps([{"text": text} for text in texts]).encode())
    assert len(read(document, "a.json.gz")) == 150
    table = parquet_bytes({"text": texts * 4}, compression="zstd", use_dictionary=False)
    assert len(read(table, "a.parquet")) == 600


QUESTION = {"id": "a", "question": "Q", "answers": [{"text": "C"}]}
DOCUMENTS = [
    ("question-answering", {"data": [{"paragraphs": [{"context": "C", "qas": [QUESTION]}]}]}),
    ("question-answering", {"question": "Q", "context": "C", "answers": {"text": ["C"]}}),
    ("token-classification", {"id": 1, "tokens": ["a", "b"], "tags": ["O", 1]}),
    ("text-classification", [{"text": "a", "text_pair": "b", "label": ["x", 2]}]),
    ("text-classification", {"columns": ["text", "label"], "data": [["a", 1], ["b", 0]]}),
    ("text-classification", {"text": {"0": "a"}, "label": {"0": 1}}),
    ("embedding", {"sentence1": "a", "sentence2": "b", "score": 1.5}),
    (
        "object-detection",
        {"image": "a.png", "boxes": [[0, 0, 1, 1]], "labels": ["cat"], "area": [1]},
    ),
    (
        "object-detection",
        {
            "images": [{"id": 1, "file_name": "a.png", "width": 2, "height": 2}],
            "categories": [{"id": 1, "name": "cat"}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "iscrowd": 0}],
        },
    ),
]
FILES = [
    ("text-classification", "csv", 'id,text,label\n1,"a, ""b""\nc",pos\n2,é,neg\n'.encode()),
    ("embedding", "tsv", "a b\tc d\t1,5\ne f\tg h\t2\n".encode("utf-16")),
    ("question-answering", "csv", b"question;context;answers\nQ;C;{'text': ['C']}\n"),
    ("token-classification", "conll", b"# a\nword tag\n1 A B-X\n2 b O\n\n1 c O\n"),
    ("image-classification", "csv", b"a.png,cat\na.png,dog\n"),
    ("text-classification", "parquet", parquet_bytes()),
    ("text-classification", "csv.gz", gzip.compress(b"text,label\na,1\n", mtime=0)),
    *((task, "json", json.dumps(document).encode()) for task, document in DOCUMENTS),
]
PIECES = [
    *(bytes([c]) for c in b'",;\t\n\r\0 #[]{}\\\xff\xe9'),
    b"\xef\xbb\xbf",
    b"sep=",
    b"9" * 5000,
]
VALUES = [
    None,
    True,
    -1,
    1e999,
    10**400,
    "",
    "\0",
    "\ud800",
    "²",
    "[",
    "x" * 5000,
    [],
    {},
    [[]],
    [None],
]
OPTIONS = [
    {},
    {},
    {"header_row": True},
    {"header_row": False},
    {"separator": " "},
    {"skip_lines": 2},
]
OPTIONS += [{"columns": {"label": 2}}, {"encoding": "utf-16"}, {"quotes": True}, {"keep": ["1"]}]
OPTIONS += [{"format": name} for name in ("json", "csv", "conll", "text", "parquet", "xlsx")]


def mutate_bytes(data, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        piece = rng.choice([b"", rng.choice(PIECES), rng.randbytes(2)])
        data = data[:start] + piece + data[start + rng.choice([0, 0, 1, 2, 8, 999]) :]
    return data


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = mutate_value(value[key], rng)
    return changed


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_only_our_own_errors_come_out(tmp_path, own_task, seed):
    rng, outcomes = random.Random(seed), []
    (tmp_path / "a.png").touch()
    for _ in range(1000):
        if rng.random() < 0.6:
            task, suffix, data = rng.choice(FILES)
            data, options = mutate_bytes(data, rng), rng.choice(OPTIONS)
        else:
            task, document = rng.choice(DOCUMENTS)
            suffix, data, options = "json", json.dumps(mutate_value(document, rng)).encode(), {}
        path = tmp_path / f"data.{rng.choice([suffix, suffix, 'txt'])}"
        path.write_bytes(data)
        task = task if rng.random() < 0.8 else rng.choice([*TASKS, own_task, own_task])
        try:
            list(read_examples(path, task, labels=rng.choice([True, False, None]), **options))
            outcomes.append("read")
        except InputError as error:
            assert str(path) in str(error)
            outcomes.append("refused")
    # Both must be common, or the mutations would not be reaching the readers.
    assert min(outcomes.count("read"), outcomes.count("refused")) > 100

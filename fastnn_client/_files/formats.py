"""Tells a file's format, and reads the two that are left when it has no columns."""

import re
from collections.abc import Iterator
from pathlib import Path

from fastnn_client._files.columns import Roles
from fastnn_client._files.conll import looks_like_conll
from fastnn_client._files.lines import first_characters, read_lines, sample
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, ExampleBuilder
from fastnn_client._files.table_layout import best_split
from fastnn_client.processors.file_columns import CellReader, find_files

_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"PK\x03\x04": "xlsx",
    **dict.fromkeys((b"\x89PNG\r\n", b"\xff\xd8\xff", b"fLaC\0", b"OggS\0"), "media"),
}
_UNREAD = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    b"\xd0\xcf\x11\xe0": "is an old Office document; save it as CSV or .xlsx",
    b"%PDF-": "is a PDF, not a dataset",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with git lfs pull",
}
_SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"[^\n]*"\s*(,\s*\n|\]\s*\Z)|\[\s*\[\s*"')


def detect_format(options: ReadOptions) -> str:
    """By the content, and by the name where that leaves doubt."""
    path, suffix = options.path, options.suffix
    if options.file.is_dir():
        saved = (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()
        return "dataset" if saved else "media"
    with options.open() as file:
        start = file.read(64)
    if problem := next((_UNREAD[key] for key in _UNREAD if start.startswith(key)), None):
        raise options.error(f"it {problem}")
    if name := next((_SIGNATURES[key] for key in _SIGNATURES if start.startswith(key)), None):
        return name
    if suffix in _SUFFIXES or suffix in options.wanted.suffixes:
        return _SUFFIXES.get(suffix, "media")
    text = first_characters(options)
    if len(re.findall("[\0-\x08]", text[:4096])) > max(8, len(text[:4096]) // 50):
        raise options.error("it is in no known format; if it is text, set --encoding")
    if _JSON_START.match(text):
        return "json"
    if options.separator:
        return "csv"
    lines = sample(read_lines(options))
    if "conll" in options.wanted.layouts and looks_like_conll(lines):
        return "conll"
    if suffix in (".csv", ".tsv") or _looks_like_table(text, options):
        return "csv"
    # For another task, this leads to an error that says what the file is for.
    return "conll" if len(lines) > 20 and " " in text and looks_like_conll(lines) else "text"


def _looks_like_table(text: str, options: ReadOptions) -> bool:
    reader, head = best_split(options)
    if head.width <= 1 and head.header == 0:
        options.note("took the first line for a header; --format text reads it as a text")
    if head.width <= 1 or head.known > 1:
        return head.header == 0 or head.known > 1
    # Prose has a space after its commas, or digits around them. A program writes neither.
    in_prose = re.compile(rf"{re.escape(reader.separator)} +\S| \W?\d{{1,3}},\d{{3}}\b")
    prose = in_prose.search(re.sub('"[^"]*"', "", text[:65536]))
    asked = options.needs_label or options.columns or options.header_row is not None
    if asked or reader.separator == "\t" or (head.known and not prose):
        return head.regular >= 0.6
    regular = head.regular >= 0.9 and len(head.rows) > 1 and head.width < 1000
    typed = regular and any(column.typed for column in head.columns(0))
    if typed and prose:
        options.note("read each line as one text; if it is a table, pass --format csv")
    return typed and not prose


def read_plain_text(options: ReadOptions) -> Iterator[Example]:
    options.refuse_columns("plain text")
    wanted, path = options.wanted, str(options.path)
    names, missing = list({wanted.main, "text"}), wanted.missing([wanted.main], options.needs_label)
    roles = Roles(names, options)
    roles.places[wanted.main] = names.index(wanted.main)
    build = ExampleBuilder(roles, options, options.cell_reader(typed=False))
    for number, line in (line for line in read_lines(options) if line[1].strip()):
        if missing:
            problem = f"it was read as plain text, which has no {wanted.role_name(missing[-1])}s"
            raise options.error(f"{problem}; if it has columns, pass --format csv or conll")
        yield build([line.rstrip("\r\n")] * len(names), f"{path}:{number}")


def read_media(options: ReadOptions) -> Iterator[Example]:
    root, wanted = options.path, options.wanted
    if not wanted.suffixes:
        kind = "a folder" if root.is_dir() else "an image or a clip"
        raise options.error(f"it is {kind}, but {options.task} reads a file of text")
    options.refuse_columns("images or clips")
    roles = Roles([wanted.main, "label"], options)
    roles.places = {wanted.main: 0} | ({"label": 1} if "class-folders" in wanted.layouts else {})
    if options.needs_label and "label" not in roles.places:
        give = "a COCO JSON file" if "coco" in wanted.layouts else "a table that names the files"
        raise options.error(f"it has nothing to score against; give {give}")
    build = ExampleBuilder(roles, options, CellReader(options.label_map, [Path()]))
    piped = options.file != root and options.file.read_bytes()
    for path, folder in find_files(root, wanted.suffixes, options.note):
        if options.needs_label and folder is None:
            raise options.error(f"{path.name} has no label; put it in a folder named for its class")
        yield build([piped or str(path), folder], str(path))

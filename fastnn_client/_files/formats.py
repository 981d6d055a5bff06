"""Tells a file's format from its content, and from its name where the content leaves doubt."""

import re

from fastnn_client._files.conll import looks_like_conll
from fastnn_client._files.lines import Line, filled, first_characters, sample_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.table_layout import best_cut
from fastnn_client._values.errors import InputError
from fastnn_client._values.image_suffixes import IMAGE_SUFFIXES

_SIGNATURES = {b"PAR1\x15": "parquet", b"\x89PNG\r\n": "images", b"\xff\xd8\xff": "images"}
_UNREAD = {
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    b"PK\x03\x04": "is a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Office document; save it as CSV",
    b"%PDF-": "is a PDF, not a dataset",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with git lfs pull",
}
_SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
}
_THOUSANDS = re.compile(r"\s\W?\d{1,3},\d{3}\b")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"[^\n]*"\s*(,\s*\n|\]\s*\Z)')


def detect_format(options: ReadOptions) -> str:
    path, suffix = options.path, options.path.suffix.lower()
    if path.is_dir():
        return "images"
    with path.open("rb") as file:
        start = file.read(64)
    for signature, problem in _UNREAD.items():
        if start.startswith(signature):
            raise InputError(f"{path} {problem}")
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    text = first_characters(options)
    if len(re.findall("[\0-\x08]", text[:4096])) > max(8, len(text[:4096]) // 50):
        raise InputError(f"{path} is not text, Parquet or an image; if it is text, set --encoding")
    if _JSON_START.match(text):
        return "json"
    if options.separator:
        return "csv"
    sample = sample_lines(options)
    if "conll" in options.wanted.layouts and looks_like_conll(sample):
        return "conll"
    if suffix in (".csv", ".tsv") or _looks_like_table(sample, options):
        return "csv"
    # For another task, this leads to an error that says what the file is for.
    return "conll" if len(sample) > 20 and " " in text and looks_like_conll(sample) else "text"


def _looks_like_table(sample: list[Line], options: ReadOptions) -> bool:
    cut = best_cut(sample, options)
    if cut.width <= 1:
        return cut.header == 0
    if cut.known > 1 or (cut.regular >= 0.6 and (cut.known or cut.separator == "\t")):
        return True
    if options.labels or options.columns or options.header is not None:
        return cut.regular >= 0.6
    # Prose has commas too, so regular rows are not enough without a column of labels.
    typed = any(column.numeric or column.categorical for column in cut.columns)
    thousands = cut.separator == "," and all(_THOUSANDS.search(text) for _, text in filled(sample))
    return cut.regular >= 0.9 and len(cut.rows) > 1 and typed and not thousands

"""A file's text, whatever its encoding and line ends."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf
from typing import TypeVar

from charset_normalizer import from_bytes

from fastnn_client._files.options import ReadOptions
from fastnn_client._values import limits

Line = tuple[int, str]  # its number from 1, and its text with the line end
Row = tuple[int, list[str]]  # the number of its first line, and its cells
T = TypeVar("T", Line, Row)

# Allowing more makes charset-normalizer misread half of all Windows-1252 tables.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
_BLOCK = 4096
_UNDECODED = re.compile("[\udc80-\udcff]")
_INSIDE_CHARACTER = re.compile(rb"(?s).?[\xd8-\xdb]|..[\x80-\xbf]")  # of UTF-16, or of UTF-8


def _encoding(options: ReadOptions) -> str:
    if options.encoding is None:
        data = _telling_bytes(options)
        allowed = _ENCODINGS if 0 in data else _ENCODINGS[:-2]  # a line end in UTF-16 has a zero
        found = {m.encoding: str(m) for m in from_bytes(data, cp_isolation=allowed, threshold=inf)}
        if not found:
            raise options.error("it is not Unicode or Windows-1252 text; see --encoding")
        # The match that shows lines and cells. `best()` takes some short UTF-8 files for UTF-16.
        signs = {key: sum(map(t.count, "\r\n\t,")) - t.count("\0") ** 2 for key, t in found.items()}
        options.encoding = max((name for name in allowed if name in found), key=signs.__getitem__)
        if options.encoding == "cp1252":
            options.note("not Unicode, so read as Windows-1252 (cp1252); --encoding names another")
    return options.encoding


def _telling_bytes(options: ReadOptions) -> bytes:
    """The bytes around the first that is not ASCII, however late in the file that comes."""
    with options.open() as file:
        first = block = file.read(_BLOCK)
        while block and block.isascii():
            block = file.read(_BLOCK)
        sample, end = (block + file.read(_BLOCK + 1) if block else first), 2 * _BLOCK
    while _BLOCK < end < len(sample) and _INSIDE_CHARACTER.match(sample, end - 2):
        end -= 4
    return sample[:end]


def read_lines(options: ReadOptions, limit: int | None = None) -> Iterator[Line]:
    """Yield the file's lines lazily, refusing one of more than `limit` bytes."""
    encoding, limit = _encoding(options), limit or limits.LINE_BYTES
    number, fenced = 0, False
    with options.open() as raw, io.TextIOWrapper(raw, encoding, "surrogateescape", "") as file:
        try:
            while line := file.readline(limit + 2):
                number += 1
                if len(line) > limit // 4 and len(line.rstrip("\r\n").encode()) > limit:
                    problem = f"the line is longer than the limit of {limit:,} bytes"
                    raise options.error(problem, number)
                if not line.isascii():
                    if _UNDECODED.search(line):
                        raise UnicodeError
                    line = line.lstrip("\ufeff")  # joined files have one at each seam
                if number == 1 and re.fullmatch(r"```\w*\s*", line):
                    fenced = True
                    options.note("skipped the Markdown code fence around the data")
                elif number > options.skip_lines and not (fenced and line.strip() == "```"):
                    yield number, line
        except UnicodeError:
            problem = f"from here the text is not valid {encoding}; mend it, or set --encoding"
            raise options.error(problem, number) from None


def sample(numbered: Iterable[T]) -> list[T]:
    """Enough of the first lines or rows to tell a file's layout."""
    taken, size = [], 0
    for item in islice(numbered, 500):
        taken.append(item)
        if (size := size + len(str(item[1]))) >= 2**20:
            break
    return taken


def first_characters(options: ReadOptions) -> str:
    """The start of a file as loose text, without reading the whole of a long first line."""
    with options.open() as raw, io.TextIOWrapper(raw, _encoding(options), "replace") as file:
        try:
            start = file.read(2**20)
        except UnicodeError as error:
            raise options.error(f"it is not {options.encoding}: {error}") from None
    start = start.lstrip("\ufeff").split("\n", options.skip_lines)[-1]
    return re.sub(r"\A```\w*\s*\n", "", start).lstrip()

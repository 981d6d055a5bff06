"""A file's text, whatever its encoding and line ends."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, islice
from math import inf
from typing import TypeVar

from charset_normalizer import from_bytes

from fastnn_client._files.options import ReadOptions
from fastnn_client._protocol import limits

Line = tuple[int, str]  # its number from 1, and its text with the line end
Row = tuple[int, list[str]]  # the number of its first line, and its cells
T = TypeVar("T", Line, Row)

# Allowing more makes charset-normalizer misread half of all Windows-1252 tables.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
_UNDECODED = re.compile("[\udc80-\udcff]")


def _encoding(options: ReadOptions) -> str:
    if options.encoding is None:
        block = _first_block_beyond_ascii(options)
        wide = 0 in block  # a space or a line end in UTF-16 has a zero byte
        match = from_bytes(
            block,
            cp_isolation=_ENCODINGS if wide else _ENCODINGS[:4],
            steps=1,
            chunk_size=512 if wide else 1,  # a dataset need not look like prose
            threshold=inf,
            preemptive_behaviour=False,  # a "charset=" in a dataset is data
        ).best()
        if match is None:
            raise options.error("it is not UTF-8, UTF-16 or Windows-1252; see --encoding")
        options.encoding = match.encoding
        if match.encoding == "cp1252":
            options.note("not Unicode, so read as Windows-1252 (cp1252); --encoding names another")
    return options.encoding


def _first_block_beyond_ascii(options: ReadOptions) -> bytearray:
    """The bytes that tell encodings apart, however late in the file they come."""
    with options.open() as file:
        blocks = iter(lambda: file.read(4096), b"")
        first = next(blocks, b"")
        block = bytearray(next(filterfalse(bytes.isascii, chain([first], blocks)), first))
        while block[-1:] > b" " and (more := file.read(4)):  # so as not to end inside a character
            block += more
    return block


def read_lines(options: ReadOptions, limit: int | None = None, cut: bool = False) -> Iterator[Line]:
    """Yield the file's lines lazily. One of more than `limit` bytes is refused, or else `cut`."""
    encoding, limit = _encoding(options), limit or limits.LINE_BYTES
    number, fenced = 0, False
    with options.open() as raw, io.TextIOWrapper(raw, encoding, "surrogateescape", "") as file:
        try:
            while line := file.readline(limit + 2):
                number += 1
                if not line.isascii():
                    if _UNDECODED.search(line):
                        raise UnicodeError
                    line = line.lstrip("\ufeff")  # joined files have one at each seam
                if len(line) > limit // 4 and not cut and len(line.rstrip("\r\n").encode()) > limit:
                    problem = f"the line is longer than the limit of {limit:,} bytes"
                    raise options.error(problem, number)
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
    """The start of a file, without reading the whole of a long first line."""
    lines = sample(read_lines(options, 2**20, cut=True))
    return "\n".join(text.rstrip("\r\n") for _, text in lines).lstrip()

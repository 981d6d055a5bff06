"""A file's text, whatever its encoding and line ends."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from charset_normalizer import from_bytes

from fastnn_client._files.options import ReadOptions
from fastnn_client._values import limits
from fastnn_client._values.errors import InputError

Line = tuple[int, str]  # its number from 1, and its text with the line end
T = TypeVar("T", Line, tuple[int, list[str]])

# Allowing more makes charset-normalizer misread half of all Windows-1252 tables.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_BLOCK = 4096
_UNDECODED = re.compile("[\udc80-\udcff]")


def _encoding(options: ReadOptions) -> str:
    if options.encoding is None:
        found = from_bytes(_telling_bytes(options), cp_isolation=_ENCODINGS, threshold=math.inf)
        if not found:
            raise InputError(
                f"{options.path} is not text in Unicode or Windows-1252; if it is text, name its "
                "encoding with --encoding (such as cp1251, shift_jis or mac_roman)"
            )
        # Not `best()`: it takes some short UTF-8 files for one line of Chinese in UTF-16.
        options.encoding = min(
            found,
            key=lambda match: (
                str(match).count("\0") - len(re.findall("[\r\n\t,]", str(match))),
                _ENCODINGS.index(match.encoding),
            ),
        ).encoding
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
    # Cut inside neither a UTF-8 character nor a UTF-16 surrogate pair.
    while _BLOCK < end < len(sample) and re.match(
        rb"(?s).?[\xd8-\xdb]|..[\x80-\xbf]", sample[end - 2 : end + 1]
    ):
        end -= 4
    return sample[:end]


def read_lines(options: ReadOptions, limit: int | None = None) -> Iterator[Line]:
    """Yield the file's lines lazily, refusing one of more than `limit` bytes."""
    path, encoding, limit = options.path, _encoding(options), limit or limits.LINE_BYTES
    number, fenced = 0, False
    with options.open() as raw, io.TextIOWrapper(raw, encoding, "surrogateescape", "") as file:
        try:
            while line := file.readline(limit + 2):
                number += 1
                if len(line) > limit // 4 and (
                    len(line.rstrip("\r\n").encode(errors="replace")) > limit
                ):
                    raise InputError(
                        f"{path}:{number}: the line is longer than the limit of {limit:,} bytes"
                    )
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
            raise InputError(
                f"{path}:{max(number, 1)}: from here the text is not valid {encoding}; "
                "mend it, or name its encoding with --encoding"
            ) from None


def sample(numbered: Iterable[T]) -> list[T]:
    """Enough of the first lines or rows to tell a file's layout."""
    taken, size = [], 0
    for item in islice(numbered, 500):
        taken.append(item)
        size += len("".join(item[1]) if isinstance(item[1], list) else item[1])
        if size >= 2**20:
            break
    return taken


def filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if line[1].strip())


def first_characters(options: ReadOptions) -> str:
    """The start of a file as loose text, without reading the whole of a long first line."""
    with options.open() as raw, io.TextIOWrapper(raw, _encoding(options), "replace") as file:
        try:
            start = file.read(2**20)
        except UnicodeError as error:
            raise InputError(f"{options.path} is not {options.encoding}: {error}") from None
    start = start.lstrip("\ufeff").split("\n", options.skip_lines)[-1]
    return re.sub(r"\A```\w*\s*\n", "", start).lstrip()

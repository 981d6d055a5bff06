"""A file's text, whatever its encoding and line ends."""

import codecs
import re
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path

from fastnn_client._files.options import ReadOptions
from fastnn_client._values import limits
from fastnn_client._values.errors import InputError

Line = tuple[int, str]  # its number from 1, and its text without the line end

_SAMPLE_LINES = 500
_SAMPLE_CHARACTERS = 2**20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
# Signs of another legacy encoding: a run of non-ASCII letters (Cyrillic, Greek, East Asian), a byte
# that Windows-1252 lacks, or one of its symbols or capitals inside a word (Mac Roman, DOS).
_NOT_WESTERN = re.compile(
    rb"[\x80-\x84\x86-\x90\x98-\x9f\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x82-\x84\x87-\x8e]"
)
_BY_CHANCE = re.compile(rb"[\x00-\x7f]|[\xe3-\xef][\x85\x91-\x97]{2}")


def read_lines(options: ReadOptions, limit: int | None = None) -> Generator[Line, None, None]:
    """Yield the file's lines lazily, refusing one of more than `limit` bytes."""
    path, limit = options.path, limit or limits.LINE_BYTES
    encoding = options.encoding or _unicode_encoding(path)
    repair = _LegacyDecoder(path, guess=encoding is None)
    number, fenced = 0, False
    with path.open(encoding=encoding or "utf-8", errors="surrogateescape") as file:
        try:
            while line := file.readline(limit + 1):
                number += 1
                line = line.removesuffix("\n")
                if len(line) > limit // 4 and len(line.encode(errors="replace")) > limit:
                    raise InputError(
                        f"{path}:{number}: the line is longer than the limit of {limit:,} bytes"
                    )
                if not line.isascii():
                    # Files that were joined have a byte-order mark at each seam.
                    line = repair.decode(line, number).lstrip("\ufeff")
                if number <= options.skip_lines:
                    continue
                if number == 1 and re.fullmatch(r"```\w*\s*", line):
                    fenced = True
                elif not (fenced and line.strip() == "```"):
                    yield number, line
        except UnicodeError:
            raise InputError(
                f"{path}: the text after line {number} is not valid {encoding}; "
                "name its encoding with --encoding"
            ) from None


def sample_lines(options: ReadOptions, limit: int | None = None) -> list[Line]:
    """Enough of the first lines to tell a file's layout."""
    sample, size = [], 0
    with closing(read_lines(options, limit)) as lines:
        for line in lines:
            sample.append(line)
            size += len(line[1])
            if len(sample) >= _SAMPLE_LINES or size >= _SAMPLE_CHARACTERS:
                break
    return sample


def filled(lines: Iterable[Line]) -> Iterable[Line]:
    return (line for line in lines if line[1].strip())


def first_characters(options: ReadOptions) -> str:
    """The start of a file as loose text, without reading the whole of a long first line."""
    encoding = options.encoding or _unicode_encoding(options.path) or "utf-8"
    try:
        with options.path.open(encoding=encoding, errors="replace") as file:
            start = file.read(_SAMPLE_CHARACTERS).lstrip("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{options.path} is not {encoding}: {error}") from None
    start = start.split("\n", options.skip_lines)[-1]
    return re.sub(r"\A```\w*\s*\n", "", start).lstrip()


def _unicode_encoding(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero that is half of every ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 4 * min(even, odd), 2):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


class _LegacyDecoder:
    """Reads as Windows-1252 what is not UTF-8, as long as the whole file agrees."""

    def __init__(self, path: Path, *, guess: bool) -> None:
        self._path, self._guess = path, guess
        self._first_lines: dict[str, int] = {}

    def decode(self, line: str, number: int) -> str:
        where = f"{self._path}:{number}"
        legacy = _UNDECODED.search(line) is not None
        if not self._guess:
            if legacy:
                raise InputError(f"{where}: this line is not in the file's encoding")
            return line
        self._first_lines.setdefault("Windows-1252" if legacy else "UTF-8", number)
        if len(self._first_lines) > 1:
            found = " and ".join(f"line {n} as {name}" for name, n in self._first_lines.items())
            raise InputError(
                f"{where}: the encodings are mixed, reading {found}; "
                "mend the line, or name one encoding with --encoding"
            )
        if not legacy:
            return line
        raw = line.encode(errors="surrogateescape")
        # Part of it is valid UTF-8. That happens by chance only to a letter before punctuation.
        mixed = any(not _BY_CHANCE.fullmatch(c.encode()) for c in _UNDECODED.sub("", line))
        if mixed or _NOT_WESTERN.search(raw):
            raise InputError(
                f"{where}: the text is neither UTF-8 nor, by its look, Windows-1252; "
                "name its encoding with --encoding (such as cp1251, shift_jis or mac_roman)"
            )
        return raw.decode("cp1252")

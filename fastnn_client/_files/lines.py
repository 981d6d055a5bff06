"""A file's text, whatever its encoding and line ends."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import chardet

from fastnn_client._errors import InputError
from fastnn_client._files.options import MOST_ITEMS, ReadOptions
from fastnn_client._protocol import limits

Line = tuple[int, str]  # its number from 1, and its text with the line end
Row = tuple[int, list[str]]  # the number of its first line, and its cells
T = TypeVar("T", bound=tuple[Any, Any])

# What Windows, Excel and Unix save text in. The rarer ones would win by chance on a few accents.
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 "
    "cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5 euc-jp koi8-r iso8859-2 cp850 cp866 "
    "mac-roman"
)
# A lone "£" or "ï" fits other encodings a little better, but is far likelier to be Western.
_LEAD: dict[str | None, float] = {"cp1252": 0.035}
_UNDECODED = re.compile("[\udc80-\udcff]")


def _encoding(options: ReadOptions) -> str:
    if options.encoding is None:
        telling, options.encoding = _telling_bytes(options), "utf-8"
        # chardet takes UTF-8 with one damaged byte for another encoding, and garbles all of it.
        text = telling.decode(errors="replace")
        if "\0" in text or 2 * text.count("\ufffd") > len(re.findall("[^\0-\x7f]", text)):
            among = _ENCODINGS.split()
            found = chardet.detect_all(
                telling, ignore_threshold=True, compat_names=False, include_encodings=among
            )
            best = max(found, key=lambda it: it["confidence"] + _LEAD.get(it["encoding"], 0))
            if best["encoding"] not in (None, "ascii"):
                options.encoding = str(best["encoding"])
        if not options.encoding.startswith("utf"):
            name = options.encoding.replace("cp125", "Windows-125")
            options.note(f"not Unicode, so read as {name}; --encoding names another")
    return options.encoding


def _telling_bytes(options: ReadOptions) -> bytes:
    """The first lines that are not ASCII. Among many that are, a few would count for nothing."""
    with options.open() as file:
        block, telling = file.read(4096), b""
        if b"\0" in block:  # UTF-16 or UTF-32, whose lines do not end at the byte \n
            return block
        while block and len(telling) < 2**14 and file.tell() < limits.LINE_BYTES:
            if not (block := block + file.readline(4096)).isascii():
                telling += b"".join(line for line in block.splitlines(True) if not line.isascii())
            block = file.read(4096)
    return telling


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
                if len(line) > MOST_ITEMS:
                    options.check_unpacked(0, max(map(line.count, ",;|\t[{")))
                if number == 1 and re.fullmatch(r"```\w*\s*", line):
                    fenced = True
                    options.note("skipped the Markdown code fence around the data")
                elif number > options.skip_lines and not (fenced and line.strip() == "```"):
                    yield number, line
        except UnicodeError:
            problem = f"from here the text is not valid {encoding}; mend it, or set --encoding"
            raise options.error(problem, number) from None


def sample(numbered: Iterable[T], taken: list[T] | None = None) -> list[T]:
    """Enough of the first lines, rows or records to tell a file's layout."""
    taken, size = [] if taken is None else taken, 0
    for item in islice(numbered, 500):
        taken.append(item)
        if (size := size + len(str(item[1]))) >= 2**20:
            break
    return taken


def look_ahead(numbered: Iterable[T]) -> tuple[list[T], Iterator[T]]:
    """A sample, and all the items. A fault within the sample is raised when its turn comes."""
    rest, head = iter(numbered), list[T]()

    def failing(error: InputError) -> Iterator[T]:
        yield from head
        raise error

    try:
        return head, chain(sample(rest, head), rest)
    except InputError as error:
        return head, failing(error)


def first_characters(options: ReadOptions) -> str:
    """The start of a file, without reading the whole of a long first line."""
    lines = sample(read_lines(options, 2**20, cut=True))
    return "\n".join(text.rstrip("\r\n") for _, text in lines).lstrip()

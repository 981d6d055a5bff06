"""Parses JSON Lines lazily, and other JSON whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fastnn_client._files.lines import first_characters, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._values.limits import NESTING_DEPTH

JSON_FILE_BYTES = 2**30  # for a document, which is parsed whole; COCO's largest has 448 MB
LINES_SUFFIXES = (".jsonl", ".ndjson")

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning


def json_values(options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """Each value in the file, with the line on which it starts."""
    by_line = r"(?!\[|\{[ \t]*\n)" if options.suffix in LINES_SUFFIXES else r"\{.*\}\s*\n\s*\{"
    if re.match(by_line, first_characters(options)):
        for number, line in read_lines(options):
            yield from _parse(line.rstrip(), number, options)
        return
    texts, first_line, size, read = [], 0, options.file.stat().st_size, 0
    for number, line in read_lines(options, JSON_FILE_BYTES) if size <= JSON_FILE_BYTES else ():
        first_line = first_line or number
        texts.append(line.rstrip("\r\n"))
        if (read := read + len(line)) > JSON_FILE_BYTES:  # once unpacked
            break
    if max(size, read) > JSON_FILE_BYTES:
        limit = f"the limit of {JSON_FILE_BYTES:,} bytes for one JSON document"
        raise options.error(f"it is past {limit}; JSON Lines has no such limit")
    yield from _parse("\n".join(texts), first_line, options)


def _parse(text: str, first_line: int, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
            if text.count("{", start, end) + text.count("[", start, end) > NESTING_DEPTH:
                _check_depth([value], NESTING_DEPTH)
        except json.JSONDecodeError as error:
            problem = f"not valid JSON at column {error.colno}: {error.msg}"
            raise options.error(problem, first_line + error.lineno - 1) from None
        except RecursionError:
            problem = f"the JSON is nested deeper than the limit of {NESTING_DEPTH} levels"
            raise options.error(problem, line) from None
        except ValueError:
            raise options.error("a number has too many digits", line) from None
        yield line, value


def _check_depth(items: Any, levels: int) -> None:
    if levels < 0:
        raise RecursionError
    for item in items:
        if isinstance(item, (dict, list)):
            _check_depth(item.values() if isinstance(item, dict) else item, levels - 1)

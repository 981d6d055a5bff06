"""Parses JSON Lines lazily, and other JSON whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fastnn_client._files.lines import filled, first_characters, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._values import limits
from fastnn_client._values.errors import InputError

JSON_FILE_BYTES = 2**30  # for a document, which is parsed whole; COCO's largest has 448 MB

_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning


def json_values(options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """Each value in the file, with the line on which it starts."""
    first, _, rest = first_characters(options).partition("\n")
    first = first.strip()
    if options.suffix in (".jsonl", ".ndjson"):
        by_line = not first.startswith("[") and first != "{"
    else:
        by_line = first.startswith("{") and first.endswith("}") and rest.lstrip().startswith("{")
    if by_line:
        for number, line in filled(read_lines(options)):
            yield from _parse(line.rstrip(), number, options)
        return
    texts, size, first_line = [], 0, 0
    too_large = options.file.stat().st_size > JSON_FILE_BYTES
    for number, line in () if too_large else read_lines(options, JSON_FILE_BYTES):
        texts.append(line.rstrip("\r\n"))
        size, first_line = size + len(line), first_line or number
        if too_large := size > JSON_FILE_BYTES:  # once unpacked
            break
    if too_large:
        raise InputError(
            f"{options.path} is past the limit of {JSON_FILE_BYTES:,} bytes for one JSON document; "
            "JSON Lines has no such limit"
        )
    if texts:
        yield from _parse("\n".join(texts), first_line, options)


def _parse(text: str, first_line: int, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    line, counted, end = first_line, 0, 0
    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
            brackets = text.count("{", start, end) + text.count("[", start, end)
            if (
                brackets > limits.NESTING_DEPTH
                and not isinstance(value, str)
                and _is_too_deep(value)
            ):
                raise RecursionError
        except json.JSONDecodeError as error:
            raise InputError(
                f"{options.path}:{first_line + error.lineno - 1}: not valid JSON at column "
                f"{error.colno}: {error.msg}"
            ) from None
        except RecursionError:
            raise InputError(
                f"{options.path}:{line}: the JSON is nested deeper than the limit of "
                f"{limits.NESTING_DEPTH} levels"
            ) from None
        except ValueError:
            raise InputError(f"{options.path}:{line}: a number has too many digits") from None
        yield line, value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in inside for child in items if isinstance(child, (dict, list))]
        if not level:
            return False
    return True

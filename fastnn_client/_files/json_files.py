"""JSON Lines, read lazily, and whole JSON documents: lists of records, SQuAD and COCO."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fastnn_client._files.coco import read_coco
from fastnn_client._files.lines import filled, first_characters, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, example_from_record
from fastnn_client._files.squad import read_squad
from fastnn_client._values import limits
from fastnn_client._values.errors import InputError

JSON_FILE_BYTES = 2**30  # for a document, which is parsed whole; COCO's largest has 448 MB

_COCO_KEYS = {"annotations", "categories"}
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning


def read_json(options: ReadOptions) -> Iterator[Example]:
    values = _line_values(options) if _is_json_lines(options) else _document_values(options)
    for source, value in values:
        if isinstance(value, dict) and "images" in value and value.keys() & _COCO_KEYS:
            yield from read_coco(value, options)
            continue
        records = value.get("data") if isinstance(value, dict) else value
        if not isinstance(records, list):
            yield example_from_record(value, source, options)
        elif any(isinstance(item, dict) and "paragraphs" in item for item in records):
            yield from read_squad(records, options)
        else:
            for place, record in enumerate(records, 1):
                yield example_from_record(record, f"{source}, item {place}", options)


def _is_json_lines(options: ReadOptions) -> bool:
    first, _, rest = first_characters(options).partition("\n")
    first = first.strip()
    if options.path.suffix.lower() in (".jsonl", ".ndjson"):
        return not first.startswith("[") and first != "{"
    return first.startswith("{") and first.endswith("}") and rest.lstrip().startswith("{")


def _line_values(options: ReadOptions) -> Iterator[tuple[str, Any]]:
    for number, line in filled(read_lines(options)):
        for _, value in _parse(line, number, options):
            if not isinstance(value, dict | str):
                raise InputError(f"{options.path}:{number}: expected an object with named fields")
            yield f"{options.path}:{number}", value


def _document_values(options: ReadOptions) -> Iterator[tuple[str, Any]]:
    if options.path.stat().st_size > JSON_FILE_BYTES:
        raise InputError(
            f"{options.path} is past the limit of {JSON_FILE_BYTES:,} bytes for one JSON document; "
            "JSON Lines has no such limit"
        )
    lines = list(read_lines(options, JSON_FILE_BYTES))
    if lines:
        for number, value in _parse("\n".join(text for _, text in lines), lines[0][0], options):
            whole = isinstance(value, list) or (isinstance(value, dict) and "data" in value)
            yield (str(options.path) if whole else f"{options.path}:{number}"), value


def _parse(text: str, first_line: int, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """Yield each value in `text` with the line on which it starts."""
    line, counted, end = first_line, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
            brackets = text.count("{", start, end) + text.count("[", start, end)
            too_deep = brackets > limits.NESTING_DEPTH and _is_too_deep(value)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{options.path}:{first_line + error.lineno - 1}: not valid JSON at column "
                f"{error.colno}: {_explain(error)}"
            ) from None
        except RecursionError:
            too_deep = True
        except ValueError:
            raise InputError(f"{options.path}:{line}: a number has too many digits") from None
        if too_deep:
            raise InputError(
                f"{options.path}:{line}: the JSON is nested deeper than the limit of "
                f"{limits.NESTING_DEPTH} levels"
            )
        yield line, value


def _explain(error: json.JSONDecodeError) -> str:
    ahead = error.doc[error.pos : error.pos + 2]
    if ahead.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if ahead.startswith("'"):
        return "JSON needs double quotes"
    if ahead.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return "JSON allows no comma after the last item"
    return error.msg if ahead else "it ends too soon"


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.NESTING_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)

"""JSON Lines, read lazily, and whole documents: records, SQuAD, COCO and pandas' tables."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from fastnn_client._files.coco import read_coco
from fastnn_client._files.columns import known_names, name_key
from fastnn_client._files.lines import first_characters, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, Record, read_records
from fastnn_client._files.tables import read_grid
from fastnn_client._protocol.limits import NESTING_DEPTH
from fastnn_client.processors.cells import objects

JSON_FILE_BYTES = 2**30  # for a document, which is parsed whole; COCO's largest has 448 MB

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning
_COCO_KEYS = {"annotations", "categories"}


def read_json(options: ReadOptions) -> Iterator[Example]:
    values, path = _values(options), str(options.path)
    first = list(islice(values, 2))
    record = first[0][1] if first else None
    is_record = isinstance(record, str) or (
        isinstance(record, dict) and (options.wanted.whole_row or _inputs(record, options) > 0)
    )
    # The first value decides for all, so no field of a later record changes how that is read.
    if is_record and (len(first) > 1 or options.suffix in _LINES_SUFFIXES):
        return read_records(((f"{path}:{n}", one) for n, one in chain(first, values)), options)
    documents = (_read_document(value, line, options) for line, value in chain(first, values))
    return chain.from_iterable(documents)


def _values(options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """Each value in the file, with the line on which it starts."""
    by_line = r"(?!\[|\{[ \t]*\n)" if options.suffix in _LINES_SUFFIXES else r"\{.*\}\s*\n\s*\{"
    if re.match(by_line, first_characters(options)):
        for number, line in read_lines(options):
            yield from _parse(line.rstrip(), number, options)
        return
    with options.open() as file:
        if options.measure([file], b",[{\n", JSON_FILE_BYTES) > JSON_FILE_BYTES:
            limit = f"the limit of {JSON_FILE_BYTES:,} bytes for one JSON document"
            raise options.error(f"it is past {limit}; JSON Lines has no such limit")
    texts, first_line = [], 0
    for number, line in read_lines(options, JSON_FILE_BYTES):
        first_line = first_line or number
        texts.append(line.rstrip("\r\n"))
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


def _read_document(value: Any, line: int, options: ReadOptions) -> Iterator[Example]:
    fields = value if isinstance(value, dict) else {}
    items, inner = fields.get("data", value), list(fields.values())
    is_record = _inputs(fields, options) > 0
    wraps_records = _all(dict, items) and _inputs(items[0], options) > 0
    if not is_record and fields.keys() & _COCO_KEYS and _has(fields.get("images"), "file_name"):
        return read_coco(fields, options)
    if _all(dict, items) and any(_has(one.get("paragraphs"), "qas") for one in items):
        return read_records(_squad_records(items, options), options)
    if _all(str, fields.get("columns")) and _all(list, items):  # pandas' orient="split"
        items = [dict(zip(fields["columns"], row, strict=False)) for row in items]
    elif _all(dict, inner) and len(set(map(tuple, inner))) == 1 and "bytes" not in inner[0]:
        items = _pandas_records(fields, options)
    elif not (wraps_records if is_record else _all(object, items) or value == []):
        return read_records([(f"{options.path}:{line}", value)], options)
    elif fields.keys() - {"data", "schema"}:
        options.note("read the items under 'data', and not the fields beside it")
    options.stated_rows = len(items)
    if _all(list, items):  # pandas' orient="values"
        options.header_row = bool(options.header_row) if options.any_columns else options.header_row
        return read_grid(enumerate(([*map(_as_text, row)] for row in items), 1), options)
    where = options.path if line == 1 or isinstance(value, list) else f"{options.path}:{line}"
    return read_records(((f"{where}, item {n}", one) for n, one in enumerate(items, 1)), options)


def _inputs(record: dict[str, Any], options: ReadOptions) -> int:
    """How many of the record's fields are named like an input of the task."""
    others = map(name_key, f"{options.wanted.label} {options.wanted.roles['id']}".split())
    names = known_names(options).difference(others)
    return len(names.intersection(map(name_key, record)))


def _all(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(one, kind) for one in items)


def _has(items: Any, field: str) -> bool:
    return isinstance(items, list) and any(isinstance(one, dict) and field in one for one in items)


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell)


def _pandas_records(table: dict[str, Any], options: ReadOptions) -> list[Any]:
    """The rows of `{column: {index: cell}}`, which is pandas' default, or of its transpose."""
    inner = next(iter(table.values()))
    outer_named, inner_named = (
        (_inputs(keys, options), not all(map(str.isdecimal, keys))) for keys in (table, inner)
    )
    if outer_named == inner_named:
        options.note("read the outer keys as columns; orient='records' would leave no doubt")
    if inner_named > outer_named:
        return list(table.values())
    return [{name: column[index] for name, column in table.items()} for index in inner]


def _squad_records(articles: list[Any], options: ReadOptions) -> Iterator[Record]:
    options.require_layout("squad", "is a SQuAD file, which is")
    options.refuse_columns("SQuAD JSON")
    for a, article in enumerate(objects({"data": articles}, "data", str(options.path))):
        in_article = f"{options.path}, data[{a}]"
        for p, paragraph in enumerate(objects(article, "paragraphs", in_article)):
            shared = {"title": article.get("title"), "context": paragraph.get("context")}
            for q, entry in enumerate(objects(paragraph, "qas", f"{in_article}.paragraphs[{p}]")):
                answers = [] if entry.get("is_impossible") is True else entry.get("answers")
                own = {"id": entry.get("id"), "question": entry.get("question"), "answers": answers}
                yield f"{in_article}.paragraphs[{p}].qas[{q}]", shared | own

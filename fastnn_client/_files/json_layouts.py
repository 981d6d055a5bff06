"""Tells what a JSON file holds: records, SQuAD, COCO, or a table as pandas writes it."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from fastnn_client._files.coco import read_coco
from fastnn_client._files.columns import known_names, name_key
from fastnn_client._files.json_files import LINES_SUFFIXES, json_values
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, Record, read_records
from fastnn_client._files.tables import read_grid
from fastnn_client.processors._shared.cells import objects

_COCO_KEYS = {"annotations", "categories"}


def read_json(options: ReadOptions) -> Iterator[Example]:
    values, path = json_values(options), str(options.path)
    first = list(islice(values, 2))
    record = first[0][1] if first else None
    is_record = isinstance(record, str) or (
        isinstance(record, dict) and (options.wanted.whole_row or _inputs(record, options) > 0)
    )
    # The first value decides for all, so no field of a later record changes how that is read.
    if is_record and (len(first) > 1 or options.suffix in LINES_SUFFIXES):
        return read_records(((f"{path}:{n}", one) for n, one in chain(first, values)), options)
    documents = (_read_document(value, line, options) for line, value in chain(first, values))
    return chain.from_iterable(documents)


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
        options.header = bool(options.header) if options.any_columns else options.header
        return read_grid(enumerate(([*map(_as_text, row)] for row in items), 1), options)
    where = options.path if line == 1 or isinstance(value, list) else f"{options.path}:{line}"
    return read_records(((f"{where}, item {n}", one) for n, one in enumerate(items, 1)), options)


def _inputs(record: dict[str, Any], options: ReadOptions) -> int:
    """How many of the record's fields are named like an input of the task."""
    others = map(name_key, f"{options.wanted.label} {options.wanted.roles['id']}".split())
    names = known_names(options.wanted, options.columns).difference(others)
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

"""Tells what a JSON file holds: records, SQuAD, COCO, or a table as pandas writes it."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from fastnn_client._files.coco import read_coco
from fastnn_client._files.columns import known_names, name_key
from fastnn_client._files.json_files import json_values
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, read_records
from fastnn_client._files.squad import squad_records
from fastnn_client._files.tables import read_grid


def read_json(options: ReadOptions) -> Iterator[Example]:
    values, path = json_values(options), str(options.path)
    first = list(islice(values, 2))
    alone = len(first) == 1 and options.suffix not in (".jsonl", ".ndjson")
    # The first value decides for all, so no field of a later record can change how it is read.
    if first and not alone and _is_record(first[0][1], options):
        yield from read_records(((f"{path}:{n}", one) for n, one in chain(first, values)), options)
        return
    for number, value in chain(first, values):
        yield from _read_document(value, path if alone else f"{path}:{number}", number, options)


def _is_record(value: Any, options: ReadOptions) -> bool:
    if isinstance(value, dict) and not options.wanted.whole_row:
        return _count_known(value, options) > 0
    return isinstance(value, dict | str)


def _count_known(record: dict[str, Any], options: ReadOptions) -> int:
    """How many of the record's fields are named like an input of the task."""
    wanted = options.wanted
    others = {name_key(name) for name in f"{wanted.label} {wanted.roles['id']}".split()}
    return len((known_names(wanted, options.columns) - others).intersection(map(name_key, record)))


def _has(items: Any, field: str) -> bool:
    return isinstance(items, list) and any(isinstance(one, dict) and field in one for one in items)


def _read_document(value: Any, source: str, line: int, options: ReadOptions) -> Iterator[Example]:
    fields = value if isinstance(value, dict) else {}
    items = fields.get("data", value)
    if _has(fields.get("images"), "file_name") and fields.keys() & {"annotations", "categories"}:
        return read_coco(fields, options)
    if _has(items, "paragraphs") and not _count_known(
        items[0] if _has(items[:1], "paragraphs") else {}, options
    ):
        return read_records(squad_records(items, options), options)
    if (
        fields.keys() - {"index"} == {"columns", "data"}
        and _are(list, [fields["columns"]])
        and _are(list, items)
    ):
        items = [dict(zip(map(str, fields["columns"]), row, strict=False)) for row in items]
    elif _are(dict, list(fields.values())) and len({tuple(one) for one in fields.values()}) == 1:
        items = _pandas_records(fields, options) or value
    elif fields and _count_known(fields, options):  # a record, unless `data` holds the same kind
        if not (_are(dict, items) and _count_known(items[0], options)):
            items = None
        else:
            options.note("read the records under 'data', and not the fields beside it")
    if not isinstance(items, list):
        return read_records([(f"{options.path}:{line}", value)], options)
    options.stated_rows = len(items)
    if _are(list, items):
        rows = (
            [cell if isinstance(cell, str) else _written(cell) for cell in row] for row in items
        )
        return read_grid(enumerate(rows, 1), options)
    return read_records(((f"{source}, item {n}", one) for n, one in enumerate(items, 1)), options)


def _written(cell: Any) -> str:
    return "" if cell is None else json.dumps(cell)


def _are(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(one, kind) for one in items)


def _pandas_records(table: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """The rows of `{column: {index: cell}}`, which is pandas' default, or of its transpose."""
    inner = next(iter(table.values()))
    if inner.keys() == {"bytes", "path"}:
        return None
    outer_is_columns, inner_is_columns = (
        (_count_known(keys, options), not all(map(str.isdecimal, keys))) for keys in (table, inner)
    )
    if outer_is_columns == inner_is_columns:
        options.note("read the outer keys as columns; save it with orient='records' to be sure")
    if inner_is_columns > outer_is_columns:
        return list(table.values())
    return [{name: column[index] for name, column in table.items()} for index in inner]

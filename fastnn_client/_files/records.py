"""Turns the cells of one row or record into the example that a processor takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._files.columns import find_columns, position
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client.processors.cells import exact_text, fold, shown
from fastnn_client.processors.file_columns import CellReader

Example = dict[str, Any]
Record = tuple[str, Any]  # its source, and its fields by name
Builder = Callable[[Sequence[Any], str], Example]  # takes a row's cells, and its source


def read_records(records: Iterable[Record], options: ReadOptions) -> Iterator[Example]:
    """Build examples from mappings, each given with its source. Their fields may differ."""
    reader = options.cell_reader()

    @lru_cache(maxsize=64)
    def builder(names: tuple[str, ...]) -> Builder:
        return example_builder(names, find_columns(names, options), options, reader)

    for source, record in records:
        fields = {options.wanted.main: record} if isinstance(record, str) else record
        try:
            if not isinstance(fields, dict):
                raise InputError(f"expected an object with named fields, not {shown(record)}")
            build = builder(tuple(fields))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        yield build(list(fields.values()), source)


def read_rows(rows: Iterable[dict[str, Any]], options: ReadOptions) -> Iterator[Example]:
    """Build examples from the records of a format that has no lines."""
    return read_records(((f"{options.path}, row {n}", r) for n, r in enumerate(rows, 1)), options)


def example_builder(
    names: Sequence[str], roles: Mapping[str, int], options: ReadOptions, reader: CellReader
) -> Builder:
    """Decide once what is the same for every row, as the function returned runs for each."""
    wanted, read_row, needs_label = options.wanted, options.processor.read_row, options.needs_label
    kept = {name: position(names, name, "--keep") for name in options.keep}
    places = dict(roles)
    if options.labels is False and not options.any_columns:
        places.pop("label", None)
    strip = not (reader.typed or wanted.keep_spaces)
    no_label = (None,) if wanted.empty_label_counts else (None, "")
    if wanted.whole_row:
        names = [name or str(at + 1) * (names.count("") > 1) for at, name in enumerate(names)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise options.error(f"several columns are called {twice[0]!r}")

    def from_whole_row(cells: Sequence[Any], source: str) -> Example:
        row = dict(zip(names, cells, strict=False))
        row.update((role, cells[at]) for role, at in roles.items())
        if reader.label_map and "label" in row:
            row["label"] = reader.label_map.get(fold(str(row["label"])), row["label"])
        example = read_row(row, reader)
        return {"row_source" if "source" in example else "source": source, **example}

    def from_roles(cells: Sequence[Any], source: str) -> Example:
        values = {role: cells[at].strip() if strip else cells[at] for role, at in places.items()}
        example: Example = {"source": source}
        if (name := values.pop("id", None)) is not None and str(name).strip():
            example["id"] = read_id(name if isinstance(name, (int, float)) else str(name))
        if unlabelled := values.get("label") in no_label:
            values.pop("label", None)
        if wanted.whole_row:
            values["row"] = dict(zip(names, cells, strict=False))
        example.update(read_row(values, reader))
        if needs_label and unlabelled:
            raise InputError(f"the {wanted.label_role} is empty")
        return example

    def build(cells: Sequence[Any], source: str) -> Example:
        try:
            example = (from_whole_row if options.any_columns else from_roles)(cells, source)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        if kept:
            example["kept"] = {name: cells[at] for name, at in kept.items()}
        return example

    return build


def with_kept(example: Example, options: ReadOptions) -> Example:
    """For a format without columns, `keep` chooses among the example's own fields."""
    if options.keep:
        names, values = list(example), list(example.values())
        with errors_at(example["source"]):
            example["kept"] = {key: values[position(names, key, "--keep")] for key in options.keep}
    return example


def read_id(value: object) -> int | str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        return int(value)
    return value if isinstance(value, int) else exact_text(value, "id")

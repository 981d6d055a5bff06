"""Turns the values of one row or record into the example that a processor takes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastnn_client._files.columns import find_columns
from fastnn_client._files.options import ReadOptions
from fastnn_client._values.errors import InputError
from fastnn_client.processors._shared.cells import exact_text, shown

Example = dict[str, Any]


@contextmanager
def errors_at(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def example_from_record(record: object, source: str, options: ReadOptions) -> Example:
    """Build from a JSON object or a Parquet row."""
    wanted = options.wanted
    if isinstance(record, str):
        record = {wanted.main: record}
    if not isinstance(record, dict):
        raise InputError(f"{source}: expected an object with named fields, not {shown(record)}")
    roles = find_columns(list(record), wanted, options.columns, options.labels, source)
    cells = list(record.values())
    values = {role: cells[place] for role, place in roles.items()}
    values |= {field: record[field] for field in wanted.extras if field in record}
    return build_example(values, source, options)


def build_example(
    values: Mapping[str, Any], source: str, options: ReadOptions, *, typed: bool = True
) -> Example:
    """Build from values by role. `typed` is false where the format has only text."""
    example: Example = {"source": source}
    cells = dict(values)
    with errors_at(source):
        if (name := cells.pop("id", None)) is not None and str(name).strip():
            example["id"] = _id(name)
        label = cells.get("label")
        if label is None or (label == "" and not options.wanted.empty_label_counts):
            cells.pop("label", None)
        example |= options.processor.read_row(cells, options.cell_reader(typed))
        if options.labels and options.wanted.label and "label" not in cells:
            raise InputError("the label is empty")
    return example


def _id(value: object) -> int | str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        return int(value)
    return value if isinstance(value, int) else exact_text(str(value), "id")

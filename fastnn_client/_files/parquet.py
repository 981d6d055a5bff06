"""Parquet, a few rows at a time."""

import json
from collections.abc import Iterator
from typing import Any

from fastnn_client._files.columns import find_columns
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, build_example
from fastnn_client._values.errors import InputError
from fastnn_client._values.extras import require_extra

_BATCH_ROWS = 64  # few, as a row may hold an image


def read_parquet(options: ReadOptions) -> Iterator[Example]:
    require_extra("parquet", "Reading Parquet", "pyarrow")
    for number, values in enumerate(_rows(options), 1):
        yield build_example(values, f"{options.path}, row {number}", options)


def _rows(options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    path = options.path
    with path.open("rb") as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
            roles = find_columns(names, options.wanted, options.columns, options.labels, str(path))
            columns = {role: names[place] for role, place in roles.items()}
            columns |= {field: field for field in options.wanted.extras if field in names}
            classes = _class_names(file.schema_arrow.metadata, columns.get("label"))
            for batch in file.iter_batches(_BATCH_ROWS, columns=list(columns.values())):
                for row in batch.to_pylist():
                    values = {role: row[name] for role, name in columns.items()}
                    if classes:
                        values["label"] = _named(values["label"], classes)
                    yield values
        except InputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise InputError(f"{path} is not a sound Parquet file: {error}") from None


def _class_names(metadata: dict[bytes, bytes] | None, column: str | None) -> dict[int, str]:
    """The names behind a Hugging Face `ClassLabel`, whose ids need not be the model's."""
    try:
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return dict(enumerate(feature["names"]))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return {}


def _named(label: Any, classes: dict[int, str]) -> Any:
    if isinstance(label, list):
        return [_named(item, classes) for item in label]
    return classes.get(label, label) if isinstance(label, int) else label

"""Parquet files and the folders of `Dataset.save_to_disk`, a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from fastnn_client._files.columns import find_columns, find_extras, position
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client._files.records import Example, read_records
from fastnn_client._values.errors import InputError
from fastnn_client._values.extras import require_extra

_BATCH_ROWS = 64  # few, as a row may hold an image


def read_arrow(options: ReadOptions) -> Iterator[Example]:
    kind = "saved dataset" if options.file.is_dir() else "Parquet file"
    require_extra("parquet", f"Reading a {kind}", "pyarrow")
    from pyarrow import ArrowException

    path, rows = str(options.path), (_saved if options.file.is_dir() else _parquet)(options)
    records = ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    try:
        yield from read_records(records, options)
    except InputError:
        raise
    except (ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        raise InputError(f"{path} is not a sound {kind}: {error}") from None


def _parquet(options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with options.open() as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        options.stated_rows, used = file.metadata.num_rows, _used(file.schema_arrow, options)
        batches = file.iter_batches(_BATCH_ROWS, columns=used, use_threads=False)
        yield from _rows(file.schema_arrow, batches, used)


def _saved(options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow.ipc

    if (splits := options.path / "dataset_dict.json").is_file():
        names = [str(options.path / name) for name in json.loads(splits.read_bytes())["splits"]]
        raise options.error(f"it holds a dataset's splits; name one of {', '.join(names)}")
    for shard in json.loads((options.path / "state.json").read_bytes())["_data_files"]:
        with pyarrow.OSFile(str(options.path / shard["filename"])) as file:
            batches = pyarrow.ipc.open_stream(file)
            yield from _rows(batches.schema, batches, _used(batches.schema, options))


def _used(schema: Any, options: ReadOptions) -> list[str]:
    """The columns that are worth decoding."""
    names, wanted = schema.names, options.wanted
    with errors_at(options.path):
        used = [*(find_columns(names, options) | find_extras(names, wanted)).values()]
        used += [position(names, name, "--keep") for name in options.keep]
    return [name for at, name in enumerate(names) if wanted.whole_row or at in used]


def _rows(schema: Any, batches: Iterable[Any], used: list[str]) -> Iterator[dict[str, Any]]:
    blank = dict.fromkeys(schema.names)  # so that columns keep their numbers
    classes = {name: found for name in used if (found := _class_names(schema.metadata, name))}
    for batch in batches:
        for row in batch.select(used).to_pylist():
            yield blank | row | {name: _named(row[name], ids) for name, ids in classes.items()}


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> dict[int, str]:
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

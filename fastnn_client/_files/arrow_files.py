"""Parquet files and the folders of `Dataset.save_to_disk`, a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from fastnn_client._errors import require_extra
from fastnn_client._files.columns import find_columns, position
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client._files.records import Example, read_rows

_BATCH_ROWS = 64  # few, as a row may hold an image


def read_arrow(options: ReadOptions) -> Iterator[Example]:
    require_extra("parquet", "Reading a Parquet file or a saved dataset", "pyarrow")
    return read_rows(_saved(options) if options.file.is_dir() else _parquet(options), options)


def _parquet(options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with options.open("is not a sound Parquet file") as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        options.stated_rows, used = file.metadata.num_rows, _used(file.schema_arrow.names, options)
        batches = file.iter_batches(_BATCH_ROWS, columns=used, use_threads=False)
        yield from _rows(file.schema_arrow, batches, used)


def _saved(options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow.ipc

    if (options.path / "dataset_dict.json").is_file():
        splits = sorted(str(state.parent) for state in options.path.glob("*/state.json"))
        raise options.error(f"it holds a dataset's splits; name one of {', '.join(splits)}")
    with options.open("is not a sound saved dataset", options.path / "state.json") as state:
        for shard in json.load(state)["_data_files"]:
            with pyarrow.OSFile(str(options.path / shard["filename"])) as file:
                batches = pyarrow.ipc.open_stream(file)
                yield from _rows(batches.schema, batches, _used(batches.schema.names, options))


def _used(names: list[str], options: ReadOptions) -> list[str]:
    """The columns that are worth decoding."""
    with errors_at(options.path):
        used = [*find_columns(names, options).values()]
        used += [position(names, name, "--keep") for name in options.keep]
    return [name for at, name in enumerate(names) if options.wanted.whole_row or at in used]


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

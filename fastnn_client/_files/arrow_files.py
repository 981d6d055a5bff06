"""Parquet files and the folders of `Dataset.save_to_disk`, a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fastnn_client._files.columns import find_columns, position
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, errors_at, example_builder
from fastnn_client._values.errors import InputError
from fastnn_client._values.extras import require_extra

_BATCH_ROWS = 64  # few, as a row may hold an image


def read_parquet(options: ReadOptions) -> Iterator[Example]:
    with _reading("Parquet file", options), options.open() as stream:
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        options.stated_rows, schema = file.metadata.num_rows, file.schema_arrow
        used = _used_columns(schema.names, options)
        batches = file.iter_batches(_BATCH_ROWS, columns=used, use_threads=False)
        yield from _examples(schema, batches, options)


def read_saved_dataset(options: ReadOptions) -> Iterator[Example]:
    folder = options.path
    with _reading("saved dataset", options):
        import pyarrow.ipc

        if (splits := folder / "dataset_dict.json").is_file():
            names = ", ".join(
                str(folder / name) for name in json.loads(splits.read_bytes())["splits"]
            )
            raise InputError(f"{folder} holds a dataset's splits; name one of {names}")
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        paths = [str(folder / shard["filename"]) for shard in shards]
        batches = (
            batch.slice(start, _BATCH_ROWS)
            for path in paths
            for batch in pyarrow.ipc.open_stream(pyarrow.OSFile(path))
            for start in range(0, len(batch), _BATCH_ROWS)
        )
        if paths:
            yield from _examples(pyarrow.ipc.open_stream(paths[0]).schema, batches, options)


@contextmanager
def _reading(kind: str, options: ReadOptions) -> Iterator[None]:
    require_extra("parquet", f"Reading a {kind}", "pyarrow")
    from pyarrow import ArrowException

    try:
        yield
    except InputError:
        raise
    except (ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        raise InputError(f"{options.path} is not a sound {kind}: {error}") from None


def _used_columns(names: list[str], options: ReadOptions) -> list[str]:
    with errors_at(options.path):
        places = [*find_columns(names, options).values()]
        places += [position(names, name, "--keep") for name in options.keep]
    wanted = options.wanted
    return [
        name
        for at, name in enumerate(names)
        if wanted.whole_row or at in places or name in wanted.extras
    ]


def _examples(schema: Any, batches: Iterable[Any], options: ReadOptions) -> Iterator[Example]:
    names, used, number = schema.names, _used_columns(schema.names, options), 0
    build = example_builder(names, find_columns(names, options), options, options.cell_reader())
    classes = {name: _class_names(schema.metadata, name) for name in used}
    for batch in batches:
        values = {name: _named(batch.column(name).to_pylist(), classes[name]) for name in used}
        for cells in zip(*(values.get(name, [None] * len(batch)) for name in names), strict=True):
            number += 1
            yield build(cells, f"{options.path}, row {number}")


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> dict[int, str]:
    """The names behind a Hugging Face `ClassLabel`, whose ids need not be the model's."""
    try:
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return dict(enumerate(feature["names"]))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return {}


def _named(label: Any, classes: dict[int, str]) -> Any:
    if classes and isinstance(label, list):
        return [_named(item, classes) for item in label]
    return classes.get(label, label) if isinstance(label, int) else label

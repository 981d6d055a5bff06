"""Tables whose columns have types: Parquet, the folders of `save_to_disk`, and DataFrames."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from fastnn_client._errors import require_extra
from fastnn_client._files.column_kinds import Column
from fastnn_client._files.columns import Roles
from fastnn_client._files.lines import sample
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client._files.records import Example, ExampleBuilder
from fastnn_client._protocol import limits
from fastnn_client.processors.dataset_rows import frame_rows

_BATCH_ROWS = 64  # few, as a row may hold an image
_PLAIN_TYPES = ("string", "large_string", "dictionary", "bool", "int", "uint", "float", "double")

Rows = Iterator[dict[str, Any]]
Choice = Callable[[str, Any], bool]  # by a column's name and type, whether to decode it


def read_arrow(options: ReadOptions) -> Iterator[Example]:
    require_extra("parquet", "Reading a Parquet file or a saved dataset", "pyarrow")
    return _examples(_saved if options.file.is_dir() else _parquet, options)


def read_frame(options: ReadOptions) -> Iterator[Example]:
    return _examples(_frame, options)


def _examples(
    read: Callable[[ReadOptions, Choice], Rows], options: ReadOptions
) -> Iterator[Example]:
    """Choose the columns by the first rows of the plain ones, then decode only those needed."""
    head = sample(enumerate(read(options, lambda _, kind: str(kind).startswith(_PLAIN_TYPES))))
    if not head:
        return
    names = list(head[0][1])
    with errors_at(options.path):
        roles = Roles(names, options).find_by_name(lambda at: Column(r[names[at]] for _, r in head))
    build = ExampleBuilder(roles, options, options.cell_reader())
    used = {names[at] for at in (*build.used, *roles.kept.values(), *roles.left_out)}
    for number, row in enumerate(read(options, lambda name, _: name in used), 1):
        yield build(list(row.values()), f"{options.path}, row {number}")


def _parquet(options: ReadOptions, choose: Choice) -> Rows:
    import pyarrow.parquet

    with options.open("is not a sound Parquet file") as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        used = [field.name for field in file.schema_arrow if choose(field.name, field.type)]
        options.stated_rows, size = (
            file.metadata.num_rows,
            _batch_rows(file.metadata, used, options),
        )
        batches = file.iter_batches(size, columns=used, use_threads=False)
        yield from _rows(file.schema_arrow, _checked(batches, options), used)


def _batch_rows(metadata: Any, used: list[str], options: ReadOptions) -> int:
    """How many rows are safe to unpack at once, if each were as large as its whole row group."""
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        every = map(group.column, range(group.num_columns))
        chunks = [chunk for chunk in every if chunk.path_in_schema.startswith(tuple(used))]
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        listed = sum(chunk.num_values - group.num_rows for chunk in chunks)  # runs take no bytes
        options.check_unpacked(
            max(size, listed), listed // (group.num_rows or 1), limits.IMAGE_BYTES
        )
        largest = max(largest, size, 8 * listed)
    return min(max(options.most_unpacked() // largest, 1), _BATCH_ROWS)


def _checked(batches: Iterable[Any], options: ReadOptions) -> Iterator[Any]:
    for batch in batches:
        options.check_unpacked(batch.nbytes // batch.num_rows)
        yield batch


def _saved(options: ReadOptions, choose: Choice) -> Rows:
    import pyarrow.ipc

    if (options.path / "dataset_dict.json").is_file():
        splits = sorted(str(state.parent) for state in options.path.glob("*/state.json"))
        raise options.error(f"it holds a dataset's splits; name one of {', '.join(splits)}")
    with options.open("is not a sound saved dataset", options.path / "state.json") as state:
        for shard in json.load(state)["_data_files"]:
            with pyarrow.OSFile(str(options.path / shard["filename"])) as file:
                batches = pyarrow.ipc.open_stream(file)
                used = [field.name for field in batches.schema if choose(field.name, field.type)]
                yield from _rows(batches.schema, batches, used)


def _rows(schema: Any, batches: Iterable[Any], used: list[str]) -> Rows:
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


def _frame(options: ReadOptions, _: Choice) -> Rows:
    frame = options.frame
    if named := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(named)
    names, options.stated_rows = [str(name) for name in frame.columns], len(frame)
    if len(set(names)) < len(names):
        raise options.error(f"it has several columns of one name: {names}")
    parts = (frame_rows(frame.iloc[start : start + 4096]) for start in range(0, len(frame), 4096))
    for row in chain.from_iterable(parts):
        yield dict(zip(names, map(_plain, row.values()), strict=True))


def _plain(cell: Any) -> Any:
    """A cell without numpy's types, as `pandas.read_parquet` gives arrays for lists."""
    if isinstance(cell, dict):
        return {key: _plain(value) for key, value in cell.items()}
    if getattr(cell, "dtype", None) == "O":
        return [_plain(item) for item in cell]
    return cell.tolist() if hasattr(cell, "tolist") else cell

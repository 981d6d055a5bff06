"""Examples from a file or a folder."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fastnn_client._files.conll import read_conll
from fastnn_client._files.formats import detect_format
from fastnn_client._files.image_folders import read_images
from fastnn_client._files.json_files import read_json
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.parquet import read_parquet
from fastnn_client._files.plain_text import read_plain_text
from fastnn_client._files.records import Example
from fastnn_client._files.tables import read_table
from fastnn_client._values.errors import InputError

_READERS: dict[str, Callable[[ReadOptions], Iterator[Example]]] = {
    "json": read_json,
    "csv": read_table,
    "conll": read_conll,
    "text": read_plain_text,
    "parquet": read_parquet,
    "images": read_images,
}


def read_examples(
    path: str | os.PathLike[str],
    task: str,
    *,
    labels: bool | None = None,
    format: str | None = None,
    columns: Mapping[str, str | int] | None = None,
    label_map: Mapping[str, str] | None = None,
    separator: str | None = None,
    header_row: bool | None = None,
    skip_lines: int = 0,
    encoding: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
) -> Iterable[dict[str, Any]]:
    """Read a dataset as the examples that `predict` and `evaluate` take.

    It reads SQuAD and COCO JSON, JSON Lines, CSV and TSV, CoNLL columns, plain text, Parquet,
    image folders and single images. Each option left out is told from the content.

    Args:
        path: A file, or a folder of images.
        task: What the examples are for, such as `text-classification`.
        labels: `True` makes an example without a label an error, and `False` ignores labels.
        format: `json`, `csv`, `conll`, `text`, `parquet` or `images`.
        columns: A column's name, or its number from 1, for any of the roles `text`, `text_pair`,
            `question`, `context`, `image`, `label` and `id`.
        label_map: The model's name for each label that the file calls something else.
        separator: The character between a table's cells.
        header_row: Whether a table's first row holds the names of its columns.
        skip_lines: How many lines to pass over at the top.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        image_folder: Where the paths of images start. Left out, the file's own folder.

    Returns:
        An iterable of dicts that reads the file anew, and lazily, on each pass. Each dict has a
        `source`, such as `reviews.csv:12`.

    Raises:
        InputError: At once for a missing file or a wrong option. During a pass for a bad row,
            which it names, and for a file without examples.
    """
    options = ReadOptions(
        path=existing_path(path),
        task=task,
        labels=labels,
        format=format,
        columns={role: str(name) for role, name in (columns or {}).items()},
        label_map=label_map or {},
        separator=separator,
        header=header_row,
        skip_lines=skip_lines,
        encoding=encoding,
        image_folder=None if image_folder is None else existing_path(image_folder),
    )
    if options.path.is_dir() and options.format not in (None, "images"):
        raise InputError(f"{path} is a folder, so it cannot be read as {options.format}")
    return _Examples(options, options.format or detect_format(options))


def existing_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}{_near_miss(path)}")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device, but it is read twice; save it to a file")
    return path


def _near_miss(path: Path) -> str:
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = get_close_matches(path.name, names, n=1, cutoff=0.75)
    return f"; did you mean {path.with_name(close[0])}?" if close else ""


@dataclass(frozen=True)
class _Examples:
    options: ReadOptions
    format: str

    def __iter__(self) -> Iterator[Example]:
        empty = True
        for example in _READERS[self.format](self.options):
            empty = False
            yield example
        if empty:
            raise InputError(f"{self.options.path} holds no examples")

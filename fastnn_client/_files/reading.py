"""Examples from a file, a folder or a DataFrame."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fastnn_client._errors import InputError
from fastnn_client._files.conll import read_conll
from fastnn_client._files.formats import detect_format, read_media, read_plain_text
from fastnn_client._files.frames import read_arrow, read_frame
from fastnn_client._files.json_files import read_json
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example
from fastnn_client._files.tables import read_table, read_workbook

if TYPE_CHECKING:
    from pandas import DataFrame

_READERS = {
    "json": read_json,
    "csv": read_table,
    "conll": read_conll,
    "text": read_plain_text,
    "parquet": read_arrow,
    "xlsx": read_workbook,
    "dataset": read_arrow,
    "media": read_media,
}


def read_examples(
    path: "str | os.PathLike[str] | DataFrame",
    task: str,
    *,
    labels: bool | None = None,
    format: str | None = None,
    columns: Mapping[str, str | int | Sequence[str | int]] | None = None,
    label_map: Mapping[str, str] | None = None,
    separator: str | None = None,
    header_row: bool | None = None,
    skip_lines: int = 0,
    encoding: str | None = None,
    media_folder: str | os.PathLike[str] | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    keep: Sequence[str] = (),
    quotes: bool | None = None,
    sheet: str | None = None,
) -> "FileExamples":
    """Read a dataset as the examples that `predict` and `evaluate` take.

    It reads CSV, TSV, JSON, SQuAD, COCO, CoNLL columns and plain text, also compressed; Parquet,
    xlsx and `save_to_disk` folders; and images or clips. Options left out are detected.

    Args:
        path: A file, a folder, `-` for standard input, or a pandas DataFrame.
        task: What the examples are for, such as `text-classification`, or `module:Class`.
        labels: `True` makes an example without a label an error, and `False` ignores labels.
        format: `json`, `csv`, `conll`, `text`, `parquet`, `xlsx`, `dataset` or `media`.
        columns: A column's name, or its number from 1, for a role such as `text` or `label`.
            A classifier's `label` may be a list of columns that each hold 0 or 1.
        label_map: The model's name for each label that the file calls something else.
        separator: The character between a table's cells.
        header_row: Whether a table's first row holds the names of its columns.
        skip_lines: How many lines to pass over at the top.
        encoding: The text's encoding, such as `cp1250`.
        media_folder: Where the paths of images or clips start. Left out, the file's own folder.
        image_folder: Another name for `media_folder`.
        keep: Columns to carry along, which each example then has as a dict under `kept`.
        quotes: Whether a table's double quotes enclose cells, as in CSV, or are plain text.
        sheet: The name of a workbook's sheet. Left out, the first.

    Returns:
        An iterable of dicts that reads the file anew, and lazily, on each pass. Each dict has a
        `source`, such as `reviews.csv:12`. The iterable's `path` is the file or folder, or `None`.

    Raises:
        InputError: At once for a missing file or a wrong option. During a pass for a bad row,
            which it names, and for a file without examples.

    Examples:
        >>> from pathlib import Path
        >>> from fastnn_client import read_examples
        >>> _ = Path("reviews.csv").write_text("review;stars\\nA fine film;5\\n")
        >>> list(read_examples("reviews.csv", "text-classification", columns={"label": "stars"}))
        [{'source': 'reviews.csv:2', 'text': 'A fine film', 'label': '5'}]
    """
    options = ReadOptions(**locals())  # the arguments above
    if options.frame is not None:
        return FileExamples(options, read_frame)
    name = format.lower() if format else detect_format(options)
    if name not in _READERS:
        raise InputError(f"unknown format {format!r}; the formats are {', '.join(_READERS)}")
    if options.file.is_dir() and name not in ("media", "dataset"):
        raise InputError(f"{path} is a folder, so it cannot be read as {name}")
    return FileExamples(options, _READERS[name])


@dataclass(frozen=True)
class FileExamples:
    options: ReadOptions
    read: Callable[[ReadOptions], Iterator[Example]]

    @property
    def path(self) -> Path | None:
        """The file or folder that is read. Standard input and a DataFrame have none."""
        return self.options.input_path

    def __iter__(self) -> Iterator[Example]:
        examples = self.read(self.options)
        if (first := next(examples, None)) is None:
            raise InputError(f"{self.options.path} holds no examples")
        yield first
        yield from examples

"""The dataset argument of `eval` and `predict`, and the flags that say how to read it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastnn_client._values.errors import InputError
from fastnn_client._values.image_suffixes import IMAGE_SUFFIXES

_READ_AHEAD = 200_000  # examples that are checked and counted before the server starts
_ROLES = ("text", "text_pair", "question", "context", "image", "label", "id")


def _column(what: str) -> Any:
    return Option(metavar="NAME", help=f"The column of {what}, by name or by number from 1.")


@dataclass(frozen=True)
class DataFlags:
    """An option group: see `with_option_groups`."""

    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="SQuAD or COCO JSON, JSON Lines, CSV, TSV, CoNLL columns, plain text, Parquet, "
            "an image or a folder of images.",
        ),
    ]
    limit: Annotated[int | None, Option(metavar="N", help="Take only the first N examples.")] = None
    text_column: Annotated[str | None, _column("the text")] = None
    text_pair_column: Annotated[str | None, _column("a pair's second text")] = None
    question_column: Annotated[str | None, _column("the question")] = None
    context_column: Annotated[str | None, _column("the question's context")] = None
    image_column: Annotated[str | None, _column("the image")] = None
    label_column: Annotated[str | None, _column("the label, score, tags or answers")] = None
    id_column: Annotated[str | None, _column("the example's id")] = None
    format: Annotated[
        str | None,
        Option(
            metavar="NAME", help="json, csv, conll, text, parquet or images. Default: detected."
        ),
    ] = None
    separator: Annotated[
        str | None, Option(metavar="CHAR", help="A table's separator, or 'tab'. Default: detected.")
    ] = None
    header_row: Annotated[
        bool | None,
        Option(
            "--header-row/--no-header-row",
            help="Whether a table's first row names its columns. Default: detected.",
        ),
    ] = None
    skip_lines: Annotated[
        int, Option(metavar="N", show_default=False, help="Pass over the first N lines.")
    ] = 0
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The file's encoding. Default: detected.")
    ] = None
    image_folder: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Where image paths start. Default: the file's folder."),
    ] = None

    def __post_init__(self) -> None:
        from fastnn_client._files.reading import existing_path

        existing_path(self.data)
        if self.limit is not None and self.limit < 1:
            raise InputError("--limit must be at least 1")

    def read(
        self, task: str, *, labels: bool, label_map: dict[str, str] | None = None
    ) -> "CheckedExamples":
        from fastnn_client._files.reading import read_examples

        columns = {role: getattr(self, f"{role}_column") for role in _ROLES}
        examples = read_examples(
            self.data,
            task,
            labels=labels,
            format=self.format,
            columns={role: name for role, name in columns.items() if name is not None},
            label_map=label_map,
            separator=self.separator,
            header_row=self.header_row,
            skip_lines=self.skip_lines,
            encoding=self.encoding,
            image_folder=self.image_folder,
        )
        return CheckedExamples(examples, self.limit)

    def check_destination(self, path: Path, flag: str) -> None:
        """Find out now, not after the run, that `path` cannot or must not be written."""
        if path.exists() and (path.samefile(self.data) or path.suffix.lower() in IMAGE_SUFFIXES):
            raise InputError(f"{flag} {path} would overwrite input; choose another file")
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder; name a file")
        if not path.parent.is_dir():
            raise InputError(f"{flag} {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{flag} {path}: no permission to write there")


class CheckedExamples:
    """Examples that were read through once, so that a bad row fails before anything starts."""

    def __init__(self, examples: Iterable[dict[str, Any]], limit: int | None) -> None:
        self._examples, self._limit = examples, limit
        self._count = sum(1 for _ in self.head())

    def head(self) -> Iterator[dict[str, Any]]:
        return islice(self, _READ_AHEAD)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return islice(self._examples, self._limit)

    def __len__(self) -> int:
        if self._count == _READ_AHEAD:
            raise TypeError("there are too many examples to count ahead")
        return self._count


def name_value_pairs(given: list[str] | None, flag: str, example: str) -> dict[str, str]:
    """Read a repeatable `NAME=VALUE` flag."""
    pairs: dict[str, str] = {}
    for item in given or ():
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise InputError(f"{flag} takes NAME=VALUE, such as {example}, not {item!r}")
        if pairs.setdefault(name, value) != value:
            raise InputError(f"{flag} has two values for {name}")
    return pairs

"""The dataset argument of `eval` and `predict`, and the flags that say how to read it."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastnn_client._errors import InputError
from fastnn_client.processors.file_columns import IMAGE_SUFFIXES

if TYPE_CHECKING:
    from fastnn_client._cli.checked_examples import CheckedExamples


def _column(what: str) -> Any:
    return Option(metavar="NAME", help=f"The column of {what}, by name or by number from 1.")


@dataclass(frozen=True)
class DataFlags:
    """An option group: see `with_option_groups`."""

    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="CSV, TSV, JSON, JSON Lines, SQuAD, COCO, CoNLL columns or plain text, also "
            "compressed; Parquet, xlsx or a saved dataset; an image, a clip or a folder of them; "
            "or - for standard input.",
        ),
    ]
    limit: Annotated[int | None, Option(metavar="N", help="Take only the first N examples.")] = None
    text_column: Annotated[str | None, _column("the text")] = None
    text_pair_column: Annotated[str | None, _column("a pair's second text")] = None
    question_column: Annotated[str | None, _column("the question")] = None
    context_column: Annotated[str | None, _column("the question's context")] = None
    image_column: Annotated[str | None, _column("the image")] = None
    label_column: Annotated[
        str | None, _column("the label (or a,b,c for 0/1 columns), score, tags or answers")
    ] = None
    id_column: Annotated[str | None, _column("the example's id")] = None
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The column for any role of the task; repeatable."),
    ] = None
    format: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="json, csv, conll, text, parquet, xlsx, dataset or media. Default: detected.",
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
    quotes: Annotated[
        bool | None,
        Option(
            "--quotes/--no-quotes",
            help="Whether a table's double quotes enclose cells, or are text. Default: detected.",
        ),
    ] = None
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="A workbook's sheet. Default: the first.")
    ] = None
    skip_lines: Annotated[
        int, Option(metavar="N", show_default=False, help="Pass over the first N lines.")
    ] = 0
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The file's encoding. Default: detected.")
    ] = None
    media_folder: Annotated[
        Path | None,
        Option(
            "--image-folder",
            "--media-folder",
            metavar="FOLDER",
            help="Where the paths of images or clips start. Default: the file's folder.",
        ),
    ] = None

    def __post_init__(self) -> None:
        from fastnn_client._files.options import existing_path

        existing_path(self.data)
        if self.limit is not None and self.limit < 1:
            raise InputError("--limit must be at least 1")

    def read(
        self,
        task: str,
        *,
        labels: bool | None,
        label_map: dict[str, str] | None = None,
        keep: Sequence[str] = (),
    ) -> "CheckedExamples":
        from fastnn_client._cli.checked_examples import CheckedExamples
        from fastnn_client._files.options import ROLES_WITH_FLAGS
        from fastnn_client._files.reading import read_examples

        flags = {role: getattr(self, f"{role}_column") for role in ROLES_WITH_FLAGS}
        columns = name_value_pairs(self.column, "--column", "label=stars")
        for role, name in flags.items():
            if name is not None and columns.setdefault(role, name) != name:
                raise InputError(f"two columns were named for the {role}")
        examples = read_examples(
            self.data,
            task,
            labels=labels,
            format=self.format,
            columns=columns,
            label_map=label_map,
            separator=self.separator,
            header_row=self.header_row,
            skip_lines=self.skip_lines,
            encoding=self.encoding,
            media_folder=self.media_folder,
            keep=keep,
            quotes=self.quotes,
            sheet=self.sheet,
        )
        return CheckedExamples(examples, self.limit)

    def check_destination(self, path: Path, flag: str) -> None:
        """Find out now, not after the run, that `path` cannot or must not be written."""
        if path.exists() and (self._holds_input(path) or path.suffix.lower() in IMAGE_SUFFIXES):
            raise InputError(f"{flag} {path} would overwrite input; choose another file")
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder; name a file")
        if not path.parent.is_dir():
            raise InputError(f"{flag} {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{flag} {path}: no permission to write there")

    def _holds_input(self, path: Path) -> bool:
        if self.data == Path("-"):
            with suppress(OSError):  # a replaced stdin may have no descriptor
                return os.path.samestat(os.fstat(sys.stdin.fileno()), path.stat())
            return False
        saved = (self.data / "state.json").is_file() and path.parent.samefile(self.data)
        return path.samefile(self.data) or (saved and path.suffix in (".json", ".arrow"))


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

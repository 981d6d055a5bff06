"""How a task tells the file readers which columns it takes."""

import unicodedata
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastnn_client import InputError
from fastnn_client.processors import cells
from fastnn_client.processors.cells import fold
from fastnn_client.processors.examples import Place

ID_NAMES = "id idx uid guid qid example_id question_id pair_id image_id"
TEXT_NAMES = "text sentence review tweet comment content document utterance message body input"
CLASS_NAMES = "label labels gold_label class category sentiment target intent topic score"
IMAGE_NAMES = "image img image_path file_name filename file_path path file"
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".avif", ".jp2"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".pnm", ".ppm"}
)


@dataclass(frozen=True, eq=False, kw_only=True)
class FileColumns:
    """The columns that a task reads. Usual names are separated by spaces, the likeliest first.

    Attributes:
        inputs: The usual names of each input's column, by role. The first is the main input.
            The role `text_pair` is also found by the usual pairs of names.
        label: The usual names of the label's column. Empty where the task has no label.
        label_role: The task's own word for its label, by which a flag may also name the column.
        optional: The inputs that an example may lack, and `label` if `target` can do without.
        needed_to_score: The optional inputs that a labelled example must have.
        instead: Roles, with their usual names, of which one replaces all the inputs where a file
            lacks those, as `input_ids` replaces a text.
        extras: Further fields, which are passed on under their own names.
        whole_row: Whether `read_row` also gets `row`, every cell by its column's name.
        keep_spaces: Whether an input keeps its outer spaces and CRLFs. With `whole_row`, all do.
        empty_label_counts: Whether an empty cell is a label, and not a missing one.
        empty_text_counts: Whether an unlabelled row's `text` may be empty.
        suffixes: Where the main input is a file, the endings of such files.
        layouts: The special layouts that hold its examples: `squad`, `conll`, `coco` or
            `class-folders`.
    """

    inputs: Mapping[str, str]
    label: str = ""
    label_role: str = "label"
    optional: tuple[str, ...] = ()
    needed_to_score: tuple[str, ...] = ()
    instead: Mapping[str, str] = field(default_factory=dict)
    extras: tuple[str, ...] = ()
    whole_row: bool = False
    keep_spaces: bool = False
    empty_label_counts: bool = False
    empty_text_counts: bool = True
    suffixes: frozenset[str] = frozenset()
    layouts: tuple[str, ...] = ()

    @property
    def main(self) -> str:
        """The role that a bare line of text, or a file in a folder, fills."""
        return next(iter(self.inputs))

    @property
    def roles(self) -> dict[str, str]:
        """The usual names of every role: the inputs, `label` and `id`."""
        label = {"label": self.label} if self.label else {}
        return {**self.inputs, **self.instead, **label, "id": ID_NAMES}

    @property
    def has_classes(self) -> bool:
        """Whether the label names classes, so that a file may have a 0/1 column for each."""
        return "class" in self.label.split()

    def role_name(self, role: str) -> str:
        return self.label_role if role == "label" else role

    def missing(self, found: Collection[str], labelled: bool) -> list[str]:
        """The roles that a file must have, and that are not among those `found`."""
        optional = set(self.optional) - set(self.needed_to_score if labelled else ())
        replaced = any(role in found for role in self.instead)
        roles = [] if replaced else [role for role in self.inputs if role not in optional]
        return [role for role in roles + ["label"] * labelled if role not in found]


class DoubtedPlace(Place):
    """The source of a row that suits only some settings of its processor. See `doubt_about`."""

    doubts: Mapping[str, str]

    def __new__(cls, place: str, doubts: Mapping[str, str] | None = None) -> "DoubtedPlace":
        made = super().__new__(cls, place)
        made.doubts = doubts or {}
        return made


def doubt_about(example: Mapping[str, Any], role: str) -> str | None:
    """Why a file's row may hold more for this role than was read, with the flag that settles it.

    A prompt may have other text beside it, which only a template would use. A label may be one of
    several 0/1 columns, which suits a binary classifier but not a multi-label one.
    """
    source = example.get("source")
    return source.doubts.get(role) if isinstance(source, DoubtedPlace) else None


@dataclass(frozen=True)
class CellReader:
    """What `Processor.read_row` needs to know about the file.

    Attributes:
        label_map: The model's name for each folded label of the file.
        folders: Where the paths in the file start.
        typed: False where the format has only text, so a list is written out in a cell.
    """

    label_map: Mapping[str, str]
    folders: Sequence[Path]
    typed: bool = True

    def label(self, label: object) -> Any:
        """One label, checked, and renamed if the caller asked for that."""
        if isinstance(label, str):
            label = unicodedata.normalize("NFKC", cells.clean_text(label, "label"))
        elif isinstance(label, float):
            cells.number(label, "label")
        elif not isinstance(label, int):
            raise InputError(f"a label should be a name or a number, not {cells.shown(label)}")
        return self.label_map.get(fold(str(label)), label) if self.label_map else label

    def labels(self, cell: object) -> Any:
        """One label, or a list of them."""
        several = cells.written_list(cell) if isinstance(cell, str) else cell
        if isinstance(several, list):
            return [self.label(item) for item in several]
        return self.label(cell)

    def file(self, cell: object, what: str) -> str | bytes:
        """The path of the file that a cell names, or the bytes that it holds."""
        if isinstance(cell, dict):  # how Hugging Face stores an image or a clip
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        name = cells.exact_text(cell, f"{what}'s path").strip()
        spellings = name, name.replace("\\", "/")
        for path in (folder / spelling for folder in self.folders for spelling in spellings):
            try:
                if path.is_file():
                    return str(path)
            except OSError:  # a name too long for the file system, say
                continue
        raise InputError(
            f"there is no {what} {cells.shown(name)} in {self.folders[0]}; "
            f"name their folder with --{'image' if what == 'image' else 'media'}-folder"
        )


# What lies beside the data in many datasets, and so is skipped without a word.
_NOTE_SUFFIXES = frozenset({"", ".txt", ".md", ".json", ".jsonl", ".csv", ".xml", ".db", ".ini"})


def find_files(
    root: Path, suffixes: Container[str], note: Callable[[str], None]
) -> Iterator[tuple[Path, str | None]]:
    """The files under `root` by name, each with the folder in `root` that holds it, if any."""
    others = []
    for path in _walk(root, ()) if root.is_dir() else [root]:
        if path == root or path.suffix.lower() in suffixes:
            yield path, next(iter(path.relative_to(root).parts[:-1]), None)
        elif path.suffix.lower() not in _NOTE_SUFFIXES:
            others.append(path)
    if others:
        note(f"skipped {len(others)} file(s) of a type that the task does not read: {others[0]}")


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return  # a link back to a folder that is being read
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name != "__MACOSX":
            yield from _walk(path, (*above, real)) if path.is_dir() else [path]

"""Finding the images or clips in a folder."""

from collections.abc import Callable, Container, Iterator
from pathlib import Path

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

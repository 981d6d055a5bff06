"""A folder of images or clips, labelled by the folders inside it, or a single such file."""

from collections.abc import Iterator
from pathlib import Path

from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, example_builder
from fastnn_client._values.errors import InputError
from fastnn_client.processors._shared.file_columns import CellReader
from fastnn_client.processors._shared.folders import find_files


def read_media(options: ReadOptions) -> Iterator[Example]:
    root, wanted = options.path, options.wanted
    if not wanted.suffixes:
        kind = "a folder" if root.is_dir() else "an image or a clip"
        raise InputError(f"{root} is {kind}, but {options.task} reads a file of text")
    options.refuse_columns("a folder or a single example")
    classifying = "class-folders" in wanted.layouts
    if options.needs_label and not classifying:
        give = "a COCO JSON file" if "coco" in wanted.layouts else "a table or JSON Lines file"
        raise InputError(f"{root} has nothing to score against; give {give} that names its files")
    roles = {wanted.main: 0, "label": 1} if classifying else {wanted.main: 0}
    reader = CellReader(options.label_map, [Path()])
    build = example_builder([wanted.main, "label"], roles, options, reader)
    for path, folder in find_files(root, wanted.suffixes, options.note):
        if options.needs_label and folder is None:
            raise InputError(f"{path} has no label; put each file in a folder named for its class")
        yield build(
            [str(path) if options.file == root else options.file.read_bytes(), folder], str(path)
        )

"""The formats without columns: a text on each line, or an image or a clip in each file."""

from collections.abc import Iterator
from pathlib import Path

from fastnn_client._files.lines import read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, example_builder
from fastnn_client.processors.file_columns import CellReader, find_files


def read_plain_text(options: ReadOptions) -> Iterator[Example]:
    options.refuse_columns("plain text")
    wanted, path = options.wanted, str(options.path)
    names, missing = list({wanted.main, "text"}), wanted.missing([wanted.main], options.needs_label)
    build = example_builder(names, {wanted.main: 0}, options, options.cell_reader(typed=False))
    for number, line in (line for line in read_lines(options) if line[1].strip()):
        if missing:
            problem = f"it was read as plain text, which has no {wanted.role_name(missing[-1])}s"
            raise options.error(f"{problem}; if it has columns, pass --format csv or conll")
        yield build([line.rstrip("\r\n")] * len(names), f"{path}:{number}")


def read_media(options: ReadOptions) -> Iterator[Example]:
    root, wanted = options.path, options.wanted
    if not wanted.suffixes:
        kind = "a folder" if root.is_dir() else "an image or a clip"
        raise options.error(f"it is {kind}, but {options.task} reads a file of text")
    options.refuse_columns("images or clips")
    roles = {wanted.main: 0} | ({"label": 1} if "class-folders" in wanted.layouts else {})
    if options.needs_label and "label" not in roles:
        give = "a COCO JSON file" if "coco" in wanted.layouts else "a table that names the files"
        raise options.error(f"it has nothing to score against; give {give}")
    reader = CellReader(options.label_map, [Path()])
    build = example_builder([wanted.main, "label"], roles, options, reader)
    piped = options.file != root and options.file.read_bytes()
    for path, folder in find_files(root, wanted.suffixes, options.note):
        if options.needs_label and folder is None:
            raise options.error(f"{path.name} has no label; put it in a folder named for its class")
        yield build([piped or str(path), folder], str(path))

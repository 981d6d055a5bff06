"""One text a line, or one image's path."""

from collections.abc import Iterator

from fastnn_client._files.lines import filled, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, build_example
from fastnn_client._values.errors import InputError


def read_plain_text(options: ReadOptions) -> Iterator[Example]:
    options.refuse_columns("plain text")
    role = options.wanted.main
    missing = options.wanted.required(bool(options.labels))[1:]
    for number, line in filled(read_lines(options)):
        if missing:
            lacking = "labels" if "label" in missing else f"{missing[0]}s"
            raise InputError(
                f"{options.path} was read as plain text, which has no {lacking}; "
                "if it has columns, pass --format csv or --format conll"
            )
        yield build_example({role: line.strip()}, f"{options.path}:{number}", options)

"""One text a line, or one file's path."""

from collections.abc import Iterator

from fastnn_client._files.lines import filled, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, example_builder
from fastnn_client._values.errors import InputError


def read_plain_text(options: ReadOptions) -> Iterator[Example]:
    options.refuse_columns("plain text")
    wanted, path = options.wanted, str(options.path)
    names, missing = list({wanted.main, "text"}), wanted.missing([wanted.main], options.needs_label)
    build = example_builder(names, {wanted.main: 0}, options, options.cell_reader(typed=False))
    for number, line in filled(read_lines(options)):
        if missing:
            raise InputError(
                f"{path} was read as plain text, which has no {wanted.role_name(missing[-1])}s; "
                "if it has columns, pass --format csv or --format conll"
            )
        yield build([line.rstrip("\r\n")] * len(names), f"{path}:{number}")

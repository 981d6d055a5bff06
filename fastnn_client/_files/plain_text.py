"""One text a line, or one image's path."""

from collections.abc import Iterator

from fastnn_client._files.columns import IMAGE_TASKS
from fastnn_client._files.examples import Example, build_example
from fastnn_client._files.lines import filled, read_lines
from fastnn_client._files.options import ReadOptions
from fastnn_client._values.errors import InputError
from fastnn_client._values.tasks import QUESTION_ANSWERING


def read_plain_text(options: ReadOptions) -> Iterator[Example]:
    options.refuse_columns("plain text")
    role = "image" if options.task in IMAGE_TASKS else "text"
    for number, line in filled(read_lines(options)):
        if options.labels or options.task == QUESTION_ANSWERING:
            lacking = "labels" if options.labels else "contexts for its questions"
            raise InputError(
                f"{options.path} was read as plain text, which has no {lacking}; "
                "if it has columns, pass --format csv or --format conll"
            )
        yield build_example({role: line.strip()}, f"{options.path}:{number}", options)

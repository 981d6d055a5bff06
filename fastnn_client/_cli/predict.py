"""fastnn predict"""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags
from fastnn_client._cli.model_flags import ModelFlags, open_job
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._cli.prediction_lines import LineWriter, prediction_line
from fastnn_client._values.errors import InputError


@with_option_groups
def command(
    *,
    model_flags: ModelFlags,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Where the lines go. Default: stdout."),
    ] = None,
    data_flags: DataFlags,
    connection: Connection,
) -> None:
    """Write a model's prediction for each example, as JSON Lines."""
    output = None if output == Path("-") else output
    if output:
        data_flags.check_destination(output, "--output")
    elif _stdout_is(data_flags.data):
        raise InputError(f"stdout goes to the input, {data_flags.data}; send it to another file")

    with open_job(model_flags, connection) as job:
        examples = data_flags.read(job.task, labels=False)
        processor = job.processor()

        from fastnn_client._evaluation.prediction import iter_predictions

        # On one terminal, the bar would be drawn over the lines.
        progress = output is not None or not sys.stdout.isatty()
        pairs = iter_predictions(
            job.client(), examples, processor, progress=progress, **model_flags.pacing()
        )
        with closing(pairs), closing(LineWriter(output)) as writer:
            for example, result in pairs:
                writer.write(prediction_line(example, result, processor))


def _stdout_is(path: Path) -> bool:
    with suppress(OSError):  # a replaced stdout may have no descriptor
        return os.path.samestat(os.fstat(sys.stdout.fileno()), path.stat())
    return False

"""fastnn predict"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags
from fastnn_client._cli.job import open_job
from fastnn_client._cli.model_flags import ModelFlags, PacingFlags
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._cli.search_flags import SearchFlags
from fastnn_client._errors import InputError
from fastnn_client.processors._table import processor_class

if TYPE_CHECKING:
    from fastnn_client._predictions.output_files import LinesWriter


Overwrite = Annotated[bool, Option("--overwrite", help="Replace the file of an unfinished run.")]


@with_option_groups
def command(
    *,
    model_flags: ModelFlags,
    pacing: PacingFlags,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .jsonl, .jsonl.gz, .parquet, .npy or .trec file. Default: stdout.",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Carry this column of the data through; repeatable."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from what --output holds.")] = False,
    overwrite: Overwrite = False,
    search_flags: SearchFlags,
    data_flags: DataFlags,
    connection: Connection,
) -> None:
    """Write a model's prediction for each example."""
    output = None if output == Path("-") else output
    if resume and not output:
        raise InputError("--resume needs --output FILE, which is what a run goes on from")
    if not output and _stdout_is(data_flags.data):
        raise InputError(f"stdout goes to the input, {data_flags.data}; send it to another file")

    with open_job(model_flags, connection) as job, ExitStack() as stack:
        from fastnn_client._predictions.output_files import open_writer
        from fastnn_client._runs.loop import Pace, start_run
        from fastnn_client._runs.prediction import write_predictions

        writer = open_writer(output, resume, overwrite)
        if output and processor_class(job.task).sent_as == "speak":
            output.parent.mkdir(parents=True, exist_ok=True)  # it will hold a file for each line
        for path in filter(None, {output, writer.lines_path}):
            data_flags.check_destination(path, "--output")
        queries = search_flags.read(job.task, data_flags, keep=keep)
        examples = queries or data_flags.read(job.task, labels=False, keep=keep or ())
        writer.check(examples, None)  # before a server starts
        processor = job.processor()
        if queries:
            search_flags.add_reranker(queries, model_flags, connection, stack)
        run = start_run(job.client(), processor, Pace(**vars(pacing)), None, examples)
        # On one terminal, the bar would be drawn over the lines.
        progress = output is not None or not sys.stdout.isatty()
        with saying_how_to_resume(writer):
            write_predictions(
                run, run.processor.as_examples(examples), writer, keep=keep or (), progress=progress
            )


@contextmanager
def saying_how_to_resume(writer: "LinesWriter | None") -> Iterator[None]:
    """After Ctrl-C or SIGTERM. An error says it in its own message."""
    try:
        yield
    except KeyboardInterrupt:
        if writer and writer.lines_path and writer.lines_path.is_file():
            echo(f"Stopped. {writer.advice}", err=True)
        raise


def _stdout_is(path: Path) -> bool:
    with suppress(OSError):  # a replaced stdout may have no descriptor
        return os.path.samestat(os.fstat(sys.stdout.fileno()), path.stat())
    return False

"""fastnn bench"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags
from fastnn_client._cli.job import open_job
from fastnn_client._cli.model_flags import ModelFlags
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._cli.report_flags import ReportFlags
from fastnn_client._errors import InputError
from fastnn_client._load.plan import Plan


@dataclass(frozen=True)
class _OptionalData(DataFlags):
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="As for fastnn eval. Left out with --prompt-tokens."),
    ] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.data:
            super().__post_init__()

    def _holds_input(self, path: Path) -> bool:
        return bool(self.data) and super()._holds_input(path)


@with_option_groups
def command(
    *,
    model_flags: ModelFlags,
    concurrency: Annotated[
        str | None,
        Option(metavar="N,N", help="Requests in flight, one number a level. Default: 1,4,16."),
    ] = None,
    rate: Annotated[
        str | None,
        Option(metavar="N,N", help="Requests a second, at random times, one number a level."),
    ] = None,
    p99: Annotated[
        float | None,
        Option("--p99", metavar="MS", help="Search for the highest rate that meets this p99."),
    ] = None,
    seconds: Annotated[
        float | None,
        Option(metavar="N", help="How long to measure each level. Default: until it is stable."),
    ] = None,
    batch_size: Annotated[int, Option(metavar="N", help="Examples in a request.")] = 1,
    against: Annotated[
        str | None, Option(metavar="NAME", help="Also test another model, or NAME:VERSION.")
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        Option(metavar="N", help="Send a language model made-up prompts of this length."),
    ] = None,
    answer_tokens: Annotated[
        int | None, Option(metavar="N", help="Ask a language model for answers of this length.")
    ] = None,
    report_flags: ReportFlags,
    data_flags: _OptionalData,
    connection: Connection,
) -> None:
    """Measure a model's throughput and latency under load, on your own examples."""
    load: dict[str, Any] = {
        "concurrency": _numbers("--concurrency", concurrency, int),
        "rate": _numbers("--rate", rate, float),
        "p99": p99,
        "seconds": seconds,
        "batch_size": batch_size,
        "prompt_tokens": prompt_tokens,
        "answer_tokens": answer_tokens,
    }
    Plan.of(**load)  # so that a bad flag fails before a server starts
    if bool(data_flags.data) == bool(prompt_tokens):
        raise InputError("give a file of examples, or else --prompt-tokens for a language model")
    if prompt_tokens and not model_flags.task:
        model_flags = replace(model_flags, task="text-generation")
    report_flags.check(data_flags)
    with open_job(model_flags, connection) as job:
        examples = data_flags.read(job.task, labels=False) if data_flags.data else None
        processor, client = job.processor(), job.client()
        other = job.other_client(against) if against else None

        from fastnn_client._load.load_test import _without_long_collections, bench

        with _without_long_collections():
            report = bench(client, examples, processor, against=other, **load)
        report_flags.deliver(report)


def _numbers(flag: str, given: str | None, read: Callable[[str], Any]) -> list[Any] | None:
    try:
        return None if given is None else [read(part) for part in given.split(",")]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas, such as 1,4, not {given!r}") from None

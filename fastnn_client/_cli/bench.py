"""fastnn bench"""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags
from fastnn_client._cli.job import open_job
from fastnn_client._cli.model_flags import ModelFlags
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._cli.report_flags import ReportFlags
from fastnn_client._errors import InputError
from fastnn_client._load.plan import Plan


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
    report_flags: ReportFlags,
    data_flags: DataFlags,
    connection: Connection,
) -> None:
    """Measure a model's throughput and latency under load, on your own examples."""
    load: dict[str, Any] = {
        "concurrency": _numbers("--concurrency", concurrency, int),
        "rate": _numbers("--rate", rate, float),
        "p99": p99,
        "seconds": seconds,
        "batch_size": batch_size,
    }
    Plan.of(**load)  # so that a bad flag fails before a server starts
    report_flags.check(data_flags)
    with open_job(model_flags, connection) as job:
        examples = data_flags.read(job.task, labels=False)
        processor = job.processor()

        from fastnn_client._load.load_test import bench

        report_flags.deliver(bench(job.client(), examples, processor, **load))


def _numbers(flag: str, given: str | None, read: Callable[[str], Any]) -> list[Any] | None:
    try:
        return None if given is None else [read(part) for part in given.split(",")]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas, such as 1,4, not {given!r}") from None

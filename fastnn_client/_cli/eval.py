"""fastnn eval"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags, name_value_pairs
from fastnn_client._cli.gates import Gates
from fastnn_client._cli.job import open_job
from fastnn_client._cli.model_flags import ModelFlags, PacingFlags
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._cli.predict import Overwrite, saying_how_to_resume
from fastnn_client._cli.report_flags import ReportFlags
from fastnn_client._cli.search_flags import SearchFlags
from fastnn_client._errors import InputError, TransportError
from fastnn_client.processors._table import processor_class

if TYPE_CHECKING:
    from fastnn_client._reports.report import Report
    from fastnn_client.processors import Processor


@with_option_groups
def command(
    *,
    model_flags: ModelFlags,
    pacing: PacingFlags,
    report_flags: ReportFlags,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Save each example's result and label here.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from what --predictions holds.")
    ] = False,
    overwrite: Overwrite = False,
    against: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Compare with another model, NAME:VERSION, or an earlier run's --predictions.",
        ),
    ] = None,
    gates: Gates,
    compare: Annotated[
        str | None,
        Option(metavar="CHECKPOINT", help="Run this checkpoint here too, and compare the outputs."),
    ] = None,
    label_map: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="The model's name for a label of the file; repeatable."),
    ] = None,
    search_flags: SearchFlags,
    data_flags: DataFlags,
    connection: Connection,
) -> None:
    """Score a model on a labelled dataset."""
    renamed = name_value_pairs(label_map, "--label-map", "neg=NEGATIVE")
    earlier = Path(against) if against and _is_predictions_file(Path(against)) else None
    report_flags.check(data_flags)
    _check_files(data_flags, report_flags.report_files or [], predictions, earlier)
    if resume and not predictions:
        raise InputError("--resume needs --predictions FILE, which is what a run goes on from")
    gates.require_against(bool(against))

    with open_job(model_flags, connection) as job, ExitStack() as stack:
        from fastnn_client._export.pretrained import load_model
        from fastnn_client._predictions.output_files import open_writer
        from fastnn_client._runs.comparison import compare as compare_outputs
        from fastnn_client._runs.evaluation import evaluate

        queries = search_flags.read(job.task, data_flags, label_map=renamed, compare=compare)
        # Two models can be compared without labels.
        examples = queries or data_flags.read(
            job.task, labels=None if against else True, label_map=renamed
        )
        writer = (
            open_writer(predictions, resume, overwrite, lines_only=True) if predictions else None
        )
        if writer:
            writer.check(examples, None)  # before a server starts
        processor = job.processor(**processor_class(job.task).options_for(examples))
        _check_scores(
            processor.as_examples(examples.head()), processor, gates, bool(against), bool(compare)
        )
        local = load_model(compare, job.task, model_flags.trust_remote_code) if compare else None
        if queries:
            search_flags.add_reranker(queries, model_flags, connection, stack)
        other = earlier or (job.other_client(against) if against else None)
        files: dict[str, Any] = {
            "predictions": predictions,
            "resume": resume,
            "overwrite": overwrite,
        }
        try:
            with saying_how_to_resume(writer):
                report = evaluate(
                    job.client(), examples, processor, against=other, **files, **vars(pacing)
                )
        except TransportError as error:
            advice = "" if writer else ". With --predictions FILE, a run can be resumed"
            raise type(error)(f"{error}{advice}") from None
        report = _as_asked(
            report, against, not connection.url, limit=data_flags.limit, label_map=renamed
        )
        if local is not None:
            compared = compare_outputs(
                job.client(),
                local,
                examples,
                processor,
                concurrency=pacing.concurrency,
                batch_tokens=pacing.batch_tokens,
            )
            report = replace(report, comparison=compared)
        report_flags.deliver(report)
    gates.check(report)


def _is_predictions_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".jsonl", ".gz") or (path.is_file() and suffix != ".onnx")


def _check_files(
    data_flags: DataFlags, reports: list[Path], predictions: Path | None, earlier: Path | None
) -> None:
    if earlier and not earlier.is_file():
        raise InputError(f"--against: there is no file {earlier}")
    if predictions:
        data_flags.check_destination(predictions, "--predictions")
    paths = [path.resolve() for path in (*set(reports), predictions, earlier) if path]
    for path in paths:
        if paths.count(path) > 1:
            raise InputError(f"{path} is named for two purposes, so it would be overwritten")


def _check_scores(
    examples: list[dict[str, Any]],
    processor: "Processor[Any]",
    gates: Gates,
    against: bool,
    compare: bool,
) -> None:
    """Find a mistyped gate or an unknown label before a server starts."""
    from fastnn_client._runs.metric_set import MetricSet
    from fastnn_client.processors.examples import MissingKey, UnknownLabel, blame

    more = ["equal_predictions"] * compare
    if metrics := processor.default_metrics():
        scores = MetricSet(None, metrics)
        gates.require_among(scores.names and [*scores.names, *more], scores.lower_is_better)
    elif not against:
        raise InputError(
            f"{processor.task or type(processor).__name__} has no scores, so use fastnn predict"
        )
    for index, example in enumerate(examples):
        try:
            with blame(example, index):
                processor.target(processor.as_example(example))
        except UnknownLabel as error:
            advice = "rename it with --label-map OLD=NEW"
            if getattr(getattr(processor, "labels", None), "are_placeholders", False):
                advice = """name the model's in that order: --option 'labels=["first","second"]'"""
            raise InputError(f"{error}; {advice}") from None
        except MissingKey:
            if index or not against:
                raise
            return


def _as_asked(report: "Report", against: str | None, is_local: bool, **flags: Any) -> "Report":
    """The report with what only the command knows."""
    assert report.run
    options = {**report.run.options, **{name: value for name, value in flags.items() if value}}
    named = report.against and replace(report.against, name=against or "")
    return replace(
        report,
        run=replace(report.run, options=options, device=report.run.device or "cpu" * is_local),
        against=named,
    )

"""fastnn eval"""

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
from fastnn_client._cli.predict import saying_how_to_resume
from fastnn_client._cli.report_flags import ReportFlags
from fastnn_client._errors import InputError, TransportError
from fastnn_client.processors._table import processor_class

if TYPE_CHECKING:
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
    if gates.fail_if_worse and not against:
        raise InputError("--fail-if-worse needs --against, the model to be no worse than")

    with open_job(model_flags, connection) as job:
        from fastnn_client._export.pretrained import load_model
        from fastnn_client._predictions.output_files import open_writer
        from fastnn_client._runs.against import SavedOther, ServedOther
        from fastnn_client._runs.comparison import compare as compare_outputs
        from fastnn_client._runs.evaluation_run import Evaluation
        from fastnn_client._runs.metric_set import MetricSet
        from fastnn_client._runs.ranks import join_ranks
        from fastnn_client._runs.scoring import make_scorer

        writer = open_writer(predictions, resume, lines_only=True) if predictions else None
        examples = data_flags.read(job.task, labels=True, label_map=renamed)
        defaults = processor_class(job.task).options_for(examples)
        processor = job.processor(**defaults)
        if not (metrics := processor.default_metrics()):
            raise InputError(f"{job.task} has no scores, so use fastnn predict")
        scores = MetricSet(None, metrics)
        names = scores.names and [*scores.names, *["equal_predictions"] * bool(compare)]
        gates.require_among(names, scores.lower_is_better)
        _check_labels(examples.head(), processor)
        other_job = job.other(against) if against and not earlier else None
        other_processor = other_job.processor(**defaults) if other_job else None
        local = load_model(compare, job.task, model_flags.trust_remote_code) if compare else None

        options = {"output": None, **vars(pacing)}
        scorer, data = make_scorer(job.client(), examples, processor, options)
        other: ServedOther | SavedOther | None = SavedOther(earlier, scorer) if earlier else None
        if other_job:
            other_scorer, _ = make_scorer(other_job.client(), examples, other_processor, options)
            other = ServedOther(other_scorer, against or "")
        chosen = {"limit": data_flags.limit, "label_map": renamed or None}
        try:
            with join_ranks(False) as ranks, saying_how_to_resume(writer):
                report = Evaluation(scorer, None, options | chosen, ranks, writer, other).run(
                    data, True
                )
        except TransportError as error:
            advice = "" if writer else ". With --predictions FILE, a run can be resumed"
            raise type(error)(f"{error}{advice}") from None
        if local is not None:
            compared = compare_outputs(job.client(), local, examples, processor, **vars(pacing))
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


def _check_labels(examples: list[dict[str, Any]], processor: "Processor[Any]") -> None:
    from fastnn_client._runs.pipeline import read_target
    from fastnn_client.processors.examples import UnknownLabel

    try:
        for index, example in enumerate(examples):
            read_target(processor, example, index)
    except UnknownLabel as error:
        raise InputError(f"{error}; rename it with --label-map OLD=NEW") from None

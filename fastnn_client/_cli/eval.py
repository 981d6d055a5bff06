"""fastnn eval"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import DataFlags, name_value_pairs
from fastnn_client._cli.gates import Gates
from fastnn_client._cli.model_flags import ModelFlags, open_job
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._values.errors import InputError
from fastnn_client.processors._table import processor_class

if TYPE_CHECKING:
    from fastnn_client.processors import Processor


@with_option_groups
def command(
    *,
    model_flags: ModelFlags,
    as_json: Annotated[
        bool, Option("--json", help="Print the report as one JSON object, not as a table.")
    ] = False,
    report_files: Annotated[
        list[Path] | None,
        Option("--report", metavar="FILE", help="Save the report as .json or .html; repeatable."),
    ] = None,
    fail_under: Annotated[
        list[str] | None,
        Option(metavar="SCORE=N", help="Exit with 1 below this score, as in f1=80; repeatable."),
    ] = None,
    compare: Annotated[
        str | None,
        Option(metavar="CHECKPOINT", help="Run this checkpoint here too, and compare the two."),
    ] = None,
    label_map: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="The model's name for a label of the file; repeatable."),
    ] = None,
    data_flags: DataFlags,
    connection: Connection,
) -> None:
    """Score a model on a labelled dataset."""
    gates = Gates(fail_under)
    renamed = name_value_pairs(label_map, "--label-map", "neg=NEGATIVE")
    for path in report_files or ():
        if path.suffix.lower() not in (".json", ".html", ".htm"):
            raise InputError(f"--report {path}: the name must end in .json or .html")
        data_flags.check_destination(path, "--report")

    with open_job(model_flags, connection) as job:
        examples = data_flags.read(job.task, labels=True, label_map=renamed)
        processor = job.processor(**processor_class(job.task).options_for(examples.head()))
        gates.require_among([*processor.default_metrics(), *(["comparison"] if compare else [])])
        for example in examples.head():
            _check_label(example, processor)

        from fastnn_client._evaluation import comparison, scoring
        from fastnn_client._export.pretrained import load_model

        local = load_model(compare, job.task, model_flags.trust_remote_code) if compare else None
        pacing = model_flags.pacing()
        report = scoring.evaluate(job.client(), examples, processor, **pacing)
        scores = dict(report.metrics)
        if local is not None:
            compared = comparison.compare(job.client(), local, examples, processor, **pacing)
            report = replace(report, comparison=compared)
            scores["equal_predictions"] = compared.equal_predictions

        try:
            echo(json.dumps(report.to_dict()) if as_json else str(report))
        finally:  # a closed pipe must not cost the saved reports
            for path in report_files or ():
                report.save(path)
    gates.check(scores)


def _check_label(example: dict[str, Any], processor: "Processor[Any]") -> None:
    try:
        processor.target(example)
    except InputError as error:
        advice = "; rename it with --label-map OLD=NEW" if "unknown label" in str(error) else ""
        raise InputError(f"{_source_of_fault(example, processor)}: {error}{advice}") from None


def _source_of_fault(example: dict[str, Any], processor: "Processor[Any]") -> str:
    """In CoNLL columns each tag has a line of its own."""
    for place, source in enumerate(example.get("tag_sources", ())):
        try:
            processor.target({key: [example[key][place]] for key in ("tokens", "tags")})
        except InputError:
            return str(source)
    return str(example["source"])

"""The flags that say where a report goes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from fastnn_client._cli.data_flags import DataFlags
from fastnn_client._errors import InputError

if TYPE_CHECKING:
    from fastnn_client._reports.load_report import LoadReport
    from fastnn_client._reports.report import Report


@dataclass(frozen=True)
class ReportFlags:
    """An option group: see `with_option_groups`."""

    as_json: Annotated[
        bool, Option("--json", help="Print the report as one JSON object, not as a table.")
    ] = False
    report_files: Annotated[
        list[Path] | None,
        Option("--report", metavar="FILE", help="Save it as .json, .html or .md; repeatable."),
    ] = None

    def check(self, data_flags: DataFlags) -> None:
        """Refuse before the run a file that could not be saved after it."""
        for path in self.report_files or ():
            if path.suffix.lower() not in (".json", ".html", ".htm", ".md"):
                raise InputError(f"--report {path}: the name must end in .json or .html, or .md")
            data_flags.check_destination(path, "--report")

    def deliver(self, report: "Report | LoadReport") -> None:
        try:
            echo(json.dumps(report.to_dict()) if self.as_json else str(report))
        finally:  # a closed pipe must not cost the saved reports
            for path in self.report_files or ():
                report.save(path)

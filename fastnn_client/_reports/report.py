"""The result of an evaluation."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastnn_client._reports import storage, wording
from fastnn_client._reports.page import render_page, render_template
from fastnn_client._reports.table import render_markdown, render_text
from fastnn_client.metrics.base import ClassScores
from fastnn_client.metrics.intervals import Spread


@dataclass(frozen=True, kw_only=True)
class Latency:
    """How long requests took, as the client measured them.

    Attributes:
        requests: How many were measured.
        p50_ms: The median, in milliseconds.
        p90_ms: The 90th percentile.
        p99_ms: The 99th percentile.
        max_ms: The slowest request.
        edges_ms: The rising edges of the histogram's bins, one more than there are bins.
        counts: The requests in each bin.
        rows: How many rows those requests held in all.
    """

    requests: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    max_ms: float
    edges_ms: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()
    rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class ConfusionMatrix:
    """How often each label was taken for each other one.

    Attributes:
        labels: The names of the rows and of the columns.
        counts: `counts[expected][predicted]`.
    """

    labels: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """An example that the model got wrong, as text for a person to read.

    Attributes:
        source: Where to find the example: its file and line, its id or its position.
        input: What the model was given.
        expected: The label.
        predicted: What the model said.
        severity: Ranks the mistakes of one report, higher being worse.
    """

    source: str
    input: str
    expected: str
    predicted: str
    severity: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How closely a served model matches a local one.

    Attributes:
        examples: How many examples both were given.
        max_difference: The largest absolute difference between their outputs.
        equal_predictions: The share of examples with the same prediction, from 0 to 100.
    """

    examples: int
    max_difference: float
    equal_predictions: float


@dataclass(frozen=True, kw_only=True)
class Change:
    """An example that two models answered differently, as text.

    Attributes:
        source: Where to find the example.
        input: What the models were given.
        expected: The label. Empty if the data has none.
        predicted: What this model said.
        other: What the other model said.
    """

    source: str
    input: str
    expected: str = ""
    predicted: str
    other: str


@dataclass(frozen=True, kw_only=True)
class Against:
    """How this model compares with another, on the same examples.

    Attributes:
        name: The other model, or its file of predictions.
        metrics: The other model's scores.
        differences: This model's scores minus the other's.
        intervals: The paired 95% interval of each difference that has one.
        spreads: What each interval was made from, to tell how many examples would narrow it.
        lower_is_better: The scores, such as error rates, for which a rise is a loss.
        better: The scores in which this model is better by more than chance.
        worse: Those in which it is worse. `--fail-if-worse` fails if there is one.
        fixed: How many examples only this model got right.
        broken: How many only the other got right.
        fixed_examples: Some of the former.
        broken_examples: Some of the latter.
        agreement: The share of examples with the same prediction, from 0 to 100.
        max_difference: The largest difference in a score or a vector.
        differing_examples: Some of the examples whose predictions differ. They need no labels.
    """

    name: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    differences: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    spreads: dict[str, Spread] = field(default_factory=dict)
    lower_is_better: tuple[str, ...] = ()
    better: tuple[str, ...] = ()
    worse: tuple[str, ...] = ()
    fixed: int | None = None
    broken: int | None = None
    fixed_examples: tuple[Change, ...] = ()
    broken_examples: tuple[Change, ...] = ()
    agreement: float | None = None
    max_difference: float | None = None
    differing_examples: tuple[Change, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Run:
    """What was run. It holds no secret.

    Attributes:
        data: The data's file or name.
        fingerprint: A digest of the examples.
        options: The processor's and the run's options.
        checkpoint: The checkpoint that the model was exported from.
        server: The server's address.
        server_version: Its name and version.
        device: Where the model ran, such as `cpu` or `cuda:0`, if that is known.
        started: When the run began, in ISO 8601.
        client_version: The version of fastnn-client.
    """

    data: str = ""
    fingerprint: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    checkpoint: str = ""
    server: str = ""
    server_version: str = ""
    device: str = ""
    started: str = ""
    client_version: str = ""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Where the time went, and the pacing that the run settled on.

    Attributes:
        client: The client's share, from 0 to 100.
        queue: The share of the server's queue, where its statistics are open.
        model: The model's share, likewise.
        batch_rows: The most rows in a request.
        batch_tokens: The most tokens in a request, for tasks that have tokens.
        concurrency: How many requests were in flight.
    """

    client: float | None = None
    queue: float | None = None
    model: float | None = None
    batch_rows: int | None = None
    batch_tokens: int | None = None
    concurrency: int | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The scores of an evaluation, and how it ran.

    Attributes:
        metrics: Scores by name. Most built-in ones run from 0 to 100; a metric of your own keeps
            its scale, and gives a list where it has a value per class.
        examples: How many examples were scored.
        seconds: How long the evaluation took.
        latency: How long its requests took.
        truncated: How many examples were longer than the model takes, and were cut.
        model_name: The model's name on the server.
        model_version: The version that answered.
        protocol: `grpc` or `http`.
        task: The processor's task, if there was one.
        confusion: The confusion matrix, for tasks with one label an example.
        worst_errors: The worst mistakes, worst first.
        comparison: The comparison with a local model, if one was asked for.
        intervals: The 95% interval of each score that has one.
        against: The comparison with another served model or an earlier run, if one was asked for.
        per_class: Each class's `label`, `support` and `scores`.
        figures: Other figures, such as token counts.
        timing: Where the time went.
        run: What was run.
        resumed: How many of the examples an earlier, interrupted run had done.
        notes: Sentences on how the run was done or scored.
    """

    metrics: dict[str, Any]
    examples: int
    seconds: float
    latency: Latency | None = None
    truncated: int = 0
    model_name: str = ""
    model_version: str = ""
    protocol: str = ""
    task: str | None = None
    confusion: ConfusionMatrix | None = None
    worst_errors: tuple[Mistake, ...] = ()
    comparison: Comparison | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    against: Against | None = None
    per_class: tuple[ClassScores, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    timing: Timing | None = None
    run: Run | None = None
    resumed: int = 0
    notes: tuple[str, ...] = ()

    @property
    def throughput(self) -> float:
        """Examples a second, of those that this run sent."""
        return (self.examples - self.resumed) / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        return render_text(wording.heading(self), wording.summary(self))

    def _repr_html_(self) -> str:
        tables = wording.everything(self)
        return render_template("notebook.html", heading=wording.heading(self), tables=tables)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data, with its `format_version`. NaN becomes `None`."""
        return storage.to_document({**asdict(self), "throughput": self.throughput})

    def to_html(self) -> str:
        """The report as one page that loads nothing else and runs no script."""
        return render_page(self)

    def to_markdown(self) -> str:
        """The report as Markdown tables, as for a pull request."""
        return render_markdown(wording.heading(self) or "Evaluation", wording.everything(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to `.html`, Markdown to `.md`, and otherwise JSON, whole or not at all."""
        storage.save(self, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that `save` wrote as JSON.

        Raises:
            InputError: The file is no report, or its format is newer than this version reads.
        """
        return storage.load(cls, Path(path))

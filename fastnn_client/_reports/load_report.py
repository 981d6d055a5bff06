"""The result of a load test."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fastnn_client._reports import load_wording, storage
from fastnn_client._reports.load_plot import plot
from fastnn_client._reports.page import render_template
from fastnn_client._reports.report import Run
from fastnn_client._reports.table import render_markdown, render_text

_ALWAYS_WRITTEN = {"p50_ms", "p90_ms", "p99_ms", "queue_ms", "compute_ms", "batch_size"}


@dataclass(frozen=True, kw_only=True)
class Level:
    """What one concurrency or rate came to. Times are in milliseconds.

    Attributes:
        concurrency: The requests kept in flight, or else `None`.
        rate: The requests a second that were offered, or else `None`.
        throughput: The examples a second that the model answered, without cache hits and empty
            answers.
        p50_ms: The median latency of the answered requests, from when each was due. There is none
            where cache hits are among them.
        p90_ms: The 90th percentile.
        p99_ms: The 99th percentile.
        requests: How many requests were measured.
        errors: How many of them failed.
        first_error: The message of the first that did.
        empty_answers: How many of them were streams with no text or audio.
        cache_hits: How many of them the server's response cache answered.
        seconds: How long the level was measured.
        queue_ms: The mean wait in the server's queues, where its statistics are open.
        compute_ms: The mean time in the model, likewise.
        batch_size: The mean rows in a batch that the model ran, likewise.
        first_piece_p50_ms: For streams, the median time to the first piece.
        first_piece_p99_ms: Its 99th percentile.
        gap_p50_ms: The median time between two pieces.
        gap_p99_ms: Its 99th percentile.
        tokens_per_second: The tokens of all streams together, if the model counts them.
        prompt_tokens: The mean length of a prompt, likewise.
        answer_tokens: The mean length of an answer, likewise.
        real_time_factor: The seconds that a stream took for each second of its speech.
        stable: Whether the figures settled. `None` where the length was given.
        overloaded: Whether the answers fell behind the offered rate.
        client_limited: Whether this process, and not the server, limited the figures.
    """

    concurrency: int | None = None
    rate: float | None = None
    throughput: float
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    requests: int
    errors: int = 0
    first_error: str | None = None
    empty_answers: int = 0
    cache_hits: int = 0
    seconds: float
    queue_ms: float | None = None
    compute_ms: float | None = None
    batch_size: float | None = None
    first_piece_p50_ms: float | None = None
    first_piece_p99_ms: float | None = None
    gap_p50_ms: float | None = None
    gap_p99_ms: float | None = None
    tokens_per_second: float | None = None
    prompt_tokens: float | None = None
    answer_tokens: float | None = None
    real_time_factor: float | None = None
    stable: bool | None = None
    overloaded: bool = False
    client_limited: bool = False


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What `bench` measured. It prints as a table, and saves as a `Report` does.

    Attributes:
        levels: The figures of each concurrency or rate.
        p99_target_ms: The latency target, if one was given.
        highest_rate: The highest rate that met it with no error, if any did.
        examples: How many different examples were sent.
        examples_per_request: How many went in a request.
        model_name: The model's name on the server.
        model_version: The version that answered.
        protocol: `grpc` or `http`.
        task: The processor's task, if it has one.
        run: What was run.
        notes: Sentences on how the test was done.
        against: The same test of another model, if one was asked for.
    """

    levels: tuple[Level, ...]
    p99_target_ms: float | None = None
    highest_rate: float | None = None
    examples: int = 0
    examples_per_request: int = 1
    model_name: str = ""
    model_version: str = ""
    protocol: str = ""
    task: str | None = None
    run: Run | None = None
    notes: tuple[str, ...] = ()
    against: "LoadReport | None" = None

    def __str__(self) -> str:
        return render_text(load_wording.heading(self), load_wording.summary(self))

    def _repr_html_(self) -> str:
        tables = load_wording.everything(self)
        return render_template("notebook.html", heading=load_wording.heading(self), tables=tables)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data. A level has only the keys that apply to it."""
        levels = [
            {k: v for k, v in asdict(level).items() if v is not None or k in _ALWAYS_WRITTEN}
            for level in self.levels
        ]
        against = self.against and self.against.to_dict()
        return storage.to_document({**asdict(self), "levels": levels, "against": against})

    def to_html(self) -> str:
        """The report as one page, which plots latency against throughput and runs no script."""
        return render_template("load.html", report=self, plot=plot(self), load=load_wording)

    def to_markdown(self) -> str:
        """The report as Markdown tables."""
        return render_markdown(load_wording.heading(self), load_wording.everything(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to `.html`, Markdown to `.md`, and otherwise JSON, whole or not at all."""
        storage.save(self, Path(path))

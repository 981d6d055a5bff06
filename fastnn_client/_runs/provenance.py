"""What a report records of the run that made it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from fastnn_client import __version__
from fastnn_client._errors import FastNNError
from fastnn_client._predictions.run_record import shown_options
from fastnn_client._protocol.messages import Query
from fastnn_client._reports.report import Run, Timing
from fastnn_client._reports.server_times import ServerTimes
from fastnn_client._runs import loop
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import run_blocking
from fastnn_client.processors.building import checkpoint_used

_ASKING_SECONDS = 2


def describe_run(
    run: loop.Run,
    data: Any,
    fingerprint: str,
    began: datetime,
    options: Mapping[str, Any],
) -> Run:
    """A report's record. `options` are the user's choices beside the processor's."""
    name, url = getattr(data, "name", None), run.client.url
    chosen = {key: value for key, value in options.items() if value is not None}
    # An address may hold credentials, or a token in its query.
    addresses = [
        re.sub(r"[^/]*@|[?#].*", "", one) for one in ([url] if isinstance(url, str) else url)
    ]
    return Run(
        data=name if isinstance(name, str) else type(data).__name__,
        fingerprint=fingerprint,
        options=shown_options(run.processor) | chosen,
        checkpoint=checkpoint_used(run.processor, run.model),
        device=run.model.spec.parameters.get("fastnn_device", ""),
        server=", ".join(addresses),
        server_version=_server_version(run),
        started=began.isoformat(timespec="seconds"),
        client_version=__version__,
    )


def _server_version(run: loop.Run) -> str:
    replica = run.sender.session.replicas.members[0]
    with suppress(FastNNError):
        found = run_blocking(replica.ask(Query("ServerMetadata"), Deadline(_ASKING_SECONDS))).plain
        return f"{found.get('name', '')} {found.get('version', '')}".strip()
    return ""


def time_shares(run: loop.Run, seconds: float, server: ServerTimes | None) -> Timing:
    """The time that the client worked, and the rest divided as a request's latency is."""
    figures = run.sender.figures
    waiting = 100 * min(figures.waited / seconds, 1)
    queue = model = None
    if run.model.spec.decoupled:
        server = None  # Triton does not time a model that answers from threads of its own
    if server and (latency := max(figures.latencies.mean_ms, server.queue_ms + server.compute_ms)):
        queue, model = (waiting * ms / latency for ms in (server.queue_ms, server.compute_ms))
    return Timing(
        client=100 - waiting,
        queue=queue,
        model=model,
        concurrency=figures.concurrency,
        **figures.size,
    )

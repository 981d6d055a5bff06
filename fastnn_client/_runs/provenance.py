"""What a report and a file of predictions record of the run that made them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from fastnn_client import __version__
from fastnn_client._errors import FastNNError
from fastnn_client._predictions.fingerprints import processor_options
from fastnn_client._protocol.messages import Query
from fastnn_client._protocol.served_model import served_record
from fastnn_client._reports.report import Run, Timing
from fastnn_client._reports.server_times import ServerTimes
from fastnn_client._runs.sender import Sender
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import run_blocking
from fastnn_client.processors.base import Processor

_ASKING_SECONDS = 2


def run_identity(
    sender: Sender, processor: Processor[Any] | None, **options: Any
) -> dict[str, Any]:
    """All that decides a run's results, apart from its data."""
    client, record = sender.client, served_record(sender.client)
    own = processor_options(processor, whole=True) if processor else {}
    renamed = {"input_names": dict(client.input_names), "output_names": dict(client.output_names)}
    return {
        "model": client.model_name,
        "version": sender.version,
        "checkpoint": record.checkpoint,
        "revision": record.revision,
        "weights": record.weights,
        "task": processor and (processor.task or type(processor).__name__),
        "options": own | {name: value for name, value in (options | renamed).items() if value},
    }


def describe_run(
    sender: Sender,
    processor: Processor[Any] | None,
    data: Any,
    fingerprint: str,
    began: datetime,
    options: Mapping[str, Any],
) -> Run:
    """A report's record. `options` are the user's choices beside the processor's."""
    name, url = getattr(data, "name", None), sender.client.url
    chosen = {key: value for key, value in options.items() if value is not None}
    # An address may hold credentials, or a token in its query.
    addresses = [
        re.sub(r"[^/]*@|[?#].*", "", one) for one in ([url] if isinstance(url, str) else url)
    ]
    return Run(
        data=name if isinstance(name, str) else type(data).__name__,
        fingerprint=fingerprint,
        options=(processor_options(processor) if processor else {}) | chosen,
        checkpoint=served_record(sender.client).checkpoint or "",
        server=", ".join(addresses),
        server_version=_server_version(sender),
        started=began.isoformat(timespec="seconds"),
        client_version=__version__,
    )


def _server_version(sender: Sender) -> str:
    replica = sender.session.replicas.members[0]
    with suppress(FastNNError):
        found = run_blocking(replica.ask(Query("ServerMetadata"), Deadline(_ASKING_SECONDS))).plain
        return f"{found.get('name', '')} {found.get('version', '')}".strip()
    return ""


def time_shares(sender: Sender, seconds: float, server: ServerTimes | None) -> Timing:
    """The time that the client worked, and the rest divided as a request's latency is."""
    waiting = 100 * min(sender.waited / seconds, 1)
    queue = model = None
    if sender.client.spec.decoupled:
        server = None  # Triton does not time a model that answers from threads of its own
    if server and (latency := max(sender.latencies.mean_ms, server.queue_ms + server.compute_ms)):
        queue, model = (waiting * ms / latency for ms in (server.queue_ms, server.compute_ms))
    return Timing(
        client=100 - waiting, queue=queue, model=model, concurrency=sender.pacer.settled[1]
    )

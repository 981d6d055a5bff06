"""The private names that the client's tests need: to shrink a limit, skip a wait, or act as a run.

Every other test file keeps to public names, so a change of layout is mended here alone.
"""

import time

from fastnn_client._clients.send import request
from fastnn_client._clients.sequences import run_sequence
from fastnn_client._generation.prompts import template_digest  # noqa: F401
from fastnn_client._transports.waiting import run_blocking

_SETTINGS = {
    "message_bytes": ["_protocol.limits.MESSAGE_BYTES"],
    "event_bytes": ["_protocol.limits.EVENT_BYTES"],
    "idle_seconds": [
        "_transports.http_pool._IDLE_SECONDS",
        "_transports.grpc_channels._IDLE_SECONDS",
    ],
    "http_connections": [
        "_transports.http_pool._ASSURED_CONNECTIONS",
        "_transports.http_pool._MOST_CONNECTIONS",
    ],
    "fork_seconds": ["_transports.grpc_monitor._FORK_SECONDS"],
    "shared_memory_folder": ["_transports.regions._FOLDER"],
    "shared_gpu": ["_clients.session.Settings.shared_gpu"],
    "clean_up_seconds": ["_transports.shared_memory._SECONDS_TO_CLEAN_UP"],
}


def override(monkeypatch, **settings):
    for name, value in settings.items():
        for target in _SETTINGS[name]:
            monkeypatch.setattr(f"fastnn_client.{target}", value)


def lengthen_grace(monkeypatch, seconds):
    """Give an abandoned gRPC call this long to end by itself."""
    from fastnn_client._transports.grpc_calls import Call

    abandon = Call.abandon
    monkeypatch.setattr(Call, "abandon", lambda call, reason, _: abandon(call, reason, seconds))


def has_open_grpc_calls():
    from fastnn_client._transports.grpc_monitor import monitor

    return any(connection.calls for connection in monitor.connections.copy())


def skipping_clock(monkeypatch):
    """Returns a function that moves the clock of deadlines on by some seconds."""
    skipped = []
    target = "fastnn_client._transports.deadline.monotonic"
    monkeypatch.setattr(target, lambda: time.monotonic() + sum(skipped))
    return skipped.append


def model_now(client):
    """The model that a run would begin with."""
    return client._pin_model()


def model_of(outputs):
    """The model that a processor takes these outputs to be from."""
    return outputs._model


def pinned(client):
    """Returns a function that sends a batch as a run does."""
    session, call = client._blocking_session(), client._call({}).pinned_to(model_now(client))
    return lambda batch: run_blocking(request(session, batch, call, session.deadline(20)))


def whole_sequence(client, batches):
    """Send the steps of one example as a run does."""
    session = client._blocking_session()
    return run_blocking(run_sequence(session, batches, client._call({}), session.deadline(20)))

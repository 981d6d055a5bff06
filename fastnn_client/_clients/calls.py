"""Former names, kept until their importers have switched."""

from fastnn_client._clients.prepared import PreparedBatch as Prepared
from fastnn_client._clients.settings import Settings
from fastnn_client._values.call_options import Call, CallOptions

__all__ = ["Call", "CallOptions", "Prepared", "make_call"]


def make_call(settings: Settings, options: CallOptions) -> Call:
    return settings.call.with_options(options)

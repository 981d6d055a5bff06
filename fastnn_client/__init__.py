"""A PyTorch client for NVIDIA Triton Inference Server."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "AsyncFastNNClient": "_clients.asynchronous",
    "FastNNClient": "_clients.blocking",
    "LocalTriton": "_serving.local",
    "ModelSpec": "_values.spec",
    "Outputs": "_values.outputs",
    "Report": "_reports.report",
    "TLS": "_values.endpoint",
    "TensorSpec": "_values.spec",
    "evaluate": "_evaluation.scoring",
    "export_model": "_export.exporter",
    "predict": "_evaluation.prediction",
    "read_examples": "_files.reading",
    **dict.fromkeys(
        "AccessDenied ConnectError FastNNError InputError InvalidRequest ModelNotFound ProtocolError RequestTimeout ServerError TransportError Unavailable".split(),
        "_values.errors",
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

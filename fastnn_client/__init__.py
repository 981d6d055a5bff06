"""A PyTorch client for NVIDIA Triton Inference Server."""

from importlib import import_module
from typing import TYPE_CHECKING

from fastnn_client._errors import (
    AccessDenied,
    ConnectError,
    FastNNError,
    InputError,
    InvalidRequest,
    ModelChanged,
    ModelNotFound,
    ProtocolError,
    RequestTimeout,
    ServerError,
    TransportError,
    Unavailable,
)

__version__ = "0.3.0"

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "AsyncFastNNClient": "_clients.asynchronous",
    "AudioChunk": "_generation.speech",
    "Completion": "_generation.text",
    "FastNNClient": "_clients.blocking",
    "LocalTriton": "_serving.local",
    "ModelSpec": "_protocol.spec",
    "Outputs": "_protocol.outputs",
    "Report": "_reports.report",
    "RequestEvent": "_transports.attempts",
    "ResponseEvent": "_transports.attempts",
    "ServedModel": "_protocol.served_model",
    "TLS": "_protocol.endpoint",
    "TensorSpec": "_protocol.spec",
    "TritonEncoder": "_search.encoder",
    "apredict": "_runs.prediction",
    "bench": "_load.load_test",
    "evaluate": "_runs.evaluation",
    "evaluate_retrieval": "_search.retrieval",
    "export_model": "_export.exporter",
    "iter_predictions": "_runs.prediction",
    "predict": "_runs.prediction",
    "read_examples": "_files.reading",
    "write_wav": "_generation.speech",
}

if TYPE_CHECKING:
    from fastnn_client._clients.asynchronous import AsyncFastNNClient
    from fastnn_client._clients.blocking import FastNNClient
    from fastnn_client._export.exporter import export_model
    from fastnn_client._files.reading import read_examples
    from fastnn_client._generation.speech import AudioChunk, write_wav
    from fastnn_client._generation.text import Completion
    from fastnn_client._load.load_test import bench
    from fastnn_client._protocol.endpoint import TLS
    from fastnn_client._protocol.outputs import Outputs
    from fastnn_client._protocol.served_model import ServedModel
    from fastnn_client._protocol.spec import ModelSpec, TensorSpec
    from fastnn_client._reports.report import Report
    from fastnn_client._runs.evaluation import evaluate
    from fastnn_client._runs.prediction import apredict, iter_predictions, predict
    from fastnn_client._search.encoder import TritonEncoder
    from fastnn_client._search.retrieval import evaluate_retrieval
    from fastnn_client._serving.local import LocalTriton
    from fastnn_client._transports.attempts import RequestEvent, ResponseEvent
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = [
    "TLS",
    "AccessDenied",
    "AsyncFastNNClient",
    "AudioChunk",
    "Completion",
    "ConnectError",
    "FastNNClient",
    "FastNNError",
    "InputError",
    "InvalidRequest",
    "LocalTriton",
    "ModelChanged",
    "ModelNotFound",
    "ModelSpec",
    "Outputs",
    "ProtocolError",
    "Report",
    "RequestEvent",
    "RequestTimeout",
    "ResponseEvent",
    "ServedModel",
    "ServerError",
    "TensorSpec",
    "TransportError",
    "TritonEncoder",
    "Unavailable",
    "apredict",
    "bench",
    "evaluate",
    "evaluate_retrieval",
    "export_model",
    "iter_predictions",
    "predict",
    "read_examples",
    "write_wav",
]

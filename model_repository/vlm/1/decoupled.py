"""The life of a request to a decoupled model: its own thread, cancellation, and the final flag.

vlm and tts link to this file.
"""

import json
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

_REQUESTS_AT_ONCE = 16
_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class BadRequest(Exception):
    """The caller's mistake."""


class Cancelled(Exception):
    """Nobody is listening any more."""


class Exchange:
    """One request and its responses."""

    def __init__(self, request: Any, unloading: threading.Event) -> None:
        self.parameters: dict[str, Any] = json.loads(request.parameters())
        self._inputs = {t.name(): t.as_numpy().ravel().tolist() for t in request.inputs()}
        self._sender = request.get_response_sender()
        self._unloading = unloading

    def value(self, name: str, default: Any = None) -> Any:
        values = self._inputs.get(name)
        return values[0] if values else default

    def text(self, name: str) -> str:
        try:
            return bytes(self.value(name, b"")).decode()
        except UnicodeDecodeError:
            raise BadRequest(f"{name} is not UTF-8 text") from None

    def stop_if_cancelled(self) -> None:
        if self._unloading.is_set() or self._sender.is_cancelled():
            raise Cancelled("the request was cancelled, or its model unloaded")

    def send(self, **outputs: Any) -> None:
        arrays = {
            name: np.array([value.encode()], dtype=object) if isinstance(value, str) else value
            for name, value in outputs.items()
        }
        tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items()]
        self._sender.send(pb_utils.InferenceResponse(tensors))

    def finish(self, failure: Exception | None) -> None:
        if failure is None:
            self._sender.send(flags=_FINAL)
            return
        codes = pb_utils.TritonError
        known = {BadRequest: codes.INVALID_ARG, Cancelled: codes.CANCELLED}
        message = str(failure) if type(failure) in known else f"{type(failure).__name__}: {failure}"
        error = pb_utils.TritonError(message, known.get(type(failure), codes.INTERNAL))
        self._sender.send(pb_utils.InferenceResponse(error=error), flags=_FINAL)


class DecoupledModel(ABC):
    @abstractmethod
    def load(self, parameters: dict[str, str]) -> None: ...

    @abstractmethod
    def respond(self, exchange: Exchange) -> None: ...

    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.load({key: value["string_value"] for key, value in parameters.items()})
        self._unloading = threading.Event()
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)

    def execute(self, requests: list[Any]) -> None:
        # Answering here would make the next client wait for this one's last token.
        for request in requests:
            self._threads.submit(self._serve, Exchange(request, self._unloading))

    def finalize(self) -> None:
        self._unloading.set()
        self._threads.shutdown()

    def _serve(self, exchange: Exchange) -> None:
        try:
            exchange.stop_if_cancelled()
            self.respond(exchange)
        except Exception as error:
            exchange.finish(error)
        else:
            exchange.finish(None)

"""The same three jobs, written for each client: one request, many requests and a stream.

A single request takes torch tensors and gives them back. The peers convert without a copy, so their
outputs may be read-only. Each library is imported where it is used, so that a contender's process
holds its own alone.
"""

import queue
import sys
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np
import torch

from benchmarks.measuring import Operation

Batch = dict[str, Any]
IN_FLIGHT = 4


def _as_torch(batch: Batch) -> Batch:
    return {k: v if v.dtype == object else torch.from_numpy(v) for k, v in batch.items()}


def _through_numpy(request: Callable[[Batch], list[Any]], batch: Batch) -> Operation:
    if any(array.dtype == object for array in batch.values()):
        return lambda: request(batch)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    tensors = _as_torch(batch)
    return lambda: list(map(torch.from_numpy, request({k: v.numpy() for k, v in tensors.items()})))


def _rows(batch: Batch) -> list[Batch]:
    return [{"x": row[None]} for row in batch["x"]]


def _ours(url: str, model: str, shared_memory: bool = False) -> Any:
    from fastnn_client import FastNNClient

    client = FastNNClient(url, model, shared_memory=shared_memory)
    client.describe()  # the peers connect in their constructors
    return client


def ours_request(url: str, model: str, batch: Batch, shared_memory: bool = False) -> Operation:
    client, tensors = _ours(url, model, shared_memory), _as_torch(batch)
    return lambda: list(client.request(tensors).values())


def ours_many(url: str, model: str, batch: Batch, in_flight: bool = True) -> Operation:
    client, rows = _ours(url, model), _rows(_as_torch(batch))
    if in_flight:
        return lambda: [outputs["y"] for outputs in client.map(rows, concurrency=IN_FLIGHT)]
    return lambda: [client.request(row)["y"] for row in rows]


def ours_stream(url: str, model: str, batch: Batch) -> Operation:
    client = _ours(url, model)
    return lambda: [chunk["y"] for chunk in client.stream(batch)]


class ByHand:
    """tritonclient, as its examples use it."""

    def __init__(self, url: str, model: str, binary: bool = True) -> None:
        from tritonclient.utils import np_to_triton_dtype

        self.protocol, _, address = url.partition("://")
        self.package = import_module(f"tritonclient.{self.protocol}")
        self.client, self.model = self.package.InferenceServerClient(address), model
        self._datatype = np_to_triton_dtype
        self._format = {} if binary else {"binary_data": False}
        metadata = self.client.get_model_metadata(model)
        if self.protocol == "grpc":
            self.names = [output.name for output in metadata.outputs]
        else:
            self.names = [output["name"] for output in metadata["outputs"]]
        asked = [self.package.InferRequestedOutput(name, **self._format) for name in self.names]
        self._asked = None if binary else asked

    def inputs(self, batch: Batch) -> list[Any]:
        inputs = []
        for name, array in batch.items():
            inputs.append(self.package.InferInput(name, array.shape, self._datatype(array.dtype)))
            inputs[-1].set_data_from_numpy(array, **self._format)
        return inputs

    def request(self, batch: Batch) -> list[Any]:
        result = self.client.infer(self.model, self.inputs(batch), outputs=self._asked)
        return [result.as_numpy(name) for name in self.names]


def tritonclient_request(url: str, model: str, batch: Batch, binary: bool = True) -> Operation:
    return _through_numpy(ByHand(url, model, binary).request, batch)


def tritonclient_many(url: str, model: str, batch: Batch) -> Operation:
    client, rows, threads = ByHand(url, model), _rows(batch), ThreadPoolExecutor(IN_FLIGHT)
    return lambda: [outputs[0] for outputs in threads.map(client.request, rows)]


def tritonclient_stream(url: str, model: str, batch: Batch) -> Operation:
    hand = ByHand(url, model)

    def read() -> list[Any]:
        arrived: queue.Queue[Any] = queue.Queue()
        hand.client.start_stream(lambda result, error: arrived.put(result or error))
        hand.client.async_stream_infer(model, hand.inputs(batch), enable_empty_final_response=True)
        chunks: list[Any] = []
        while True:
            result = arrived.get()
            if result.get_response().parameters["triton_final_response"].bool_param:
                hand.client.stop_stream()
                return chunks
            chunks.append(result.as_numpy("y"))

    return read


def _pytriton() -> Any:
    """PyTriton pins numpy 1, so it is not installed: the local Triton's copy of it is used."""
    from fastnn_client._serving.distribution import fetch_distribution

    warnings.filterwarnings("ignore", module="pytriton")
    sys.path.append(str(fetch_distribution().root))
    return import_module("pytriton.client")


def _closing(client: Any, operation: Callable[[], Any]) -> Operation:
    """PyTriton's threads keep a process alive until their client is closed."""
    weakref.finalize(operation, client.close)
    return operation


def pytriton_request(url: str, model: str, batch: Batch) -> Operation:
    client = _pytriton().ModelClient(url, model, lazy_init=False)
    return _through_numpy(
        lambda arrays: [array for _, array in sorted(client.infer_batch(**arrays).items())], batch
    )


def pytriton_many(url: str, model: str, batch: Batch) -> Operation:
    client, rows = _pytriton().FuturesModelClient(url, model, max_workers=IN_FLIGHT), _rows(batch)
    return _closing(
        client, lambda: [f.result()["y"] for f in [client.infer_batch(**row) for row in rows]]
    )


def pytriton_stream(url: str, model: str, batch: Batch) -> Operation:
    client = _pytriton().DecoupledModelClient(url, model, lazy_init=False)
    return _closing(client, lambda: [chunk["y"] for chunk in client.infer_batch(**batch)])


def tritony_request(url: str, model: str, batch: Batch, in_flight: bool = False) -> Operation:
    from tritony import InferenceClient

    client = InferenceClient.create_with(
        model, url.partition("://")[2], run_async=in_flight, concurrency=IN_FLIGHT
    )

    def request(arrays: Batch) -> list[Any]:
        result = client(arrays)
        return [result] if isinstance(result, np.ndarray) else list(result)

    return _through_numpy(request, batch)

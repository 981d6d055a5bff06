"""Work on models that compute next to nothing, so that the client's cost shows."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import clients
from benchmarks.measuring import Contender, Operation, Results, race
from fastnn_client import LocalTriton

MODELS = Path(__file__).with_name("models")


def _over_both(
    server: LocalTriton, name: str, job: Callable[..., Operation], *arguments: object
) -> dict[str, Contender]:
    urls = {"HTTP": server.http_url, "gRPC": server.grpc_url}
    return {f"{name}, {kind}": partial(job, url, *arguments) for kind, url in urls.items()}


def _requesters(server: LocalTriton, model: str, batch: clients.Batch) -> dict[str, Contender]:
    return {
        **_over_both(server, "ours", clients.ours_request, model, batch),
        **_over_both(server, "tritonclient", clients.tritonclient_request, model, batch),
        **_over_both(server, "PyTriton", clients.pytriton_request, model, batch),
        "tritony, gRPC": partial(clients.tritony_request, server.grpc_url, model, batch),
    }


def small(rounds: int) -> Results:
    first, second = np.arange(32, dtype=np.int32).reshape(2, 1, 16)
    batch = {"INPUT0": first, "INPUT1": second}
    with LocalTriton(models=["simple"]) as server:
        recipe = partial(clients.tritonclient_request, server.http_url, "simple", batch, False)
        contenders: dict[str, Contender] = {
            **_requesters(server, "simple", batch),
            "FastNN's recipe": recipe,
        }
        return race(contenders, rounds=rounds, repeats=300, answer=[first + second, first - second])


def large(rounds: int) -> Results:
    batch = {"x": np.random.default_rng(0).random((32, 3, 224, 224), np.float32)}
    with LocalTriton(MODELS, models=["pictures"]) as server:
        contenders = _requesters(server, "pictures", batch) | _over_both(
            server, "ours with shared memory", clients.ours_request, "pictures", batch, True
        )
        return race(contenders, rounds=rounds, repeats=10, answer=[batch["x"]])


def strings(rounds: int) -> Results:
    batch = {"x": np.array([[f"short string {n}".encode()] for n in range(4096)], object)}
    with LocalTriton(MODELS, models=["strings"]) as server:
        contenders = _requesters(server, "strings", batch)
        return race(contenders, rounds=rounds, repeats=30, answer=[batch["x"]])


def in_flight(rounds: int) -> Results:
    batch = {"x": np.arange(64 * 16, dtype=np.int32).reshape(64, 16)}
    with LocalTriton(MODELS, models=["slow"]) as server:
        grpc = server.grpc_url, "slow", batch
        contenders: dict[str, Contender] = {
            **_over_both(server, "ours", clients.ours_many, "slow", batch),
            **_over_both(server, "a plain loop", clients.ours_many, "slow", batch, False),
            "tritonclient, gRPC": partial(clients.tritonclient_many, *grpc),
            # Its workers speak HTTP, whatever the URL's scheme.
            "PyTriton, HTTP": partial(clients.pytriton_many, server.http_url, "slow", batch),
            "tritony, gRPC": partial(clients.tritony_request, *grpc, True),
        }
        return race(contenders, rounds=rounds, repeats=1, answer=[batch["x"]])


def stream(rounds: int) -> Results:
    batch = {"count": np.array([[3000]], np.int32)}
    with LocalTriton(MODELS, models=["chunks"]) as server:
        grpc = server.grpc_url, "chunks", batch
        contenders: dict[str, Contender] = {
            **_over_both(server, "ours", clients.ours_stream, "chunks", batch),
            "tritonclient, gRPC": partial(clients.tritonclient_stream, *grpc),
            "PyTriton, gRPC": partial(clients.pytriton_stream, *grpc),
        }
        return race(contenders, rounds=rounds, repeats=1, answer=[np.arange(3000, dtype=np.int32)])

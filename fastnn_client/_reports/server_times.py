"""What a stretch of work cost the server, from Triton's statistics."""

from collections import Counter
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import FastNNError
from fastnn_client._protocol.messages import Query
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.waiting import run_blocking

_PATIENCE = 2.0  # seconds: a run must not wait long for figures that it can do without
_COMPUTE = ("compute_input", "compute_infer", "compute_output")
_CLOSED = (FastNNError, AttributeError, LookupError, TypeError, ValueError, RecursionError)

_Model = tuple[str, str]  # a name, and a version or "" for all


@dataclass(frozen=True)
class ServerTimes:
    """Means over the requests that the model finished, other clients' included.

    Attributes:
        requests: How many there were.
        queue_ms: A request's wait for the model, or for all the steps of an ensemble.
        compute_ms: The time that the model, or all the steps, took over the batch that held it.
        batch_size: The rows in a batch of the model, or of the slowest step.
        cache_hits: How many of the requests a response cache answered, wholly or for a step.
    """

    requests: int
    queue_ms: float
    compute_ms: float
    batch_size: float
    cache_hits: int = 0


class ServerStatistics:
    """The counters of a client's model on every replica, as they stand when this is made.

    An ensemble's own counters show neither a queue nor batches, so its steps' are read too.
    """

    def __init__(self, client: FastNNClient) -> None:
        self._client = client
        self._steps: list[_Model] = []
        self._entries: dict[str, list[tuple[str, Counter[str]]]] = {}
        with suppress(*_CLOSED):  # or they are not Triton's
            if client.spec.platform == "ensemble":
                self._steps = _steps(client, client.model_name)
            self._read({client.model_name, *(name for name, _ in self._steps)})

    def again(self) -> "ServerStatistics":
        """The same counters as they stand now. Closed ones are not asked for again."""
        later = copy(self)
        later._entries = {}
        with suppress(*_CLOSED):
            later._read(set(self._entries))
        return later

    def since(self, version: str = "") -> ServerTimes | None:
        """Read the counters again, and give what has happened in between.

        Args:
            version: The version to count. Left out, the client's, or else all.

        Returns:
            `None` if the statistics are closed, or a replica has gone or restarted.
        """
        later, client = self.again(), self._client
        models = [(client.model_name, version or client.model_version), *self._steps]
        added = [own for model in models if (own := self._added(later, model)) is not None]
        if len(added) < len(models) or not (requests := added[0]["requests"]):
            return None

        def mean(counters: Counter[str], name: str) -> float:
            # A step may serve other callers too, or be skipped after a hit in the cache.
            return counters[name] / max(counters["requests"], requests)

        steps = added[1:] or added
        slowest = max(steps, key=lambda step: mean(step, "compute"))
        hit_share = sum(mean(counters, "hits") for counters in added)
        return ServerTimes(
            requests=requests,
            queue_ms=sum(mean(step, "queue") for step in steps) / 1e6,
            compute_ms=sum(mean(step, "compute") for step in steps) / 1e6,
            batch_size=slowest["rows"] / max(slowest["batches"], 1),
            cache_hits=round(requests * min(hit_share, 1)),
        )

    def _read(self, names: set[str]) -> None:
        found = {name: self._client.server.statistics(name, _PATIENCE) for name in names}
        self._entries = {
            name: [(str(entry.get("version", "")), _counters(entry)) for entry in entries]
            for name, entries in found.items()
        }

    def _added(self, later: "ServerStatistics", model: _Model) -> Counter[str] | None:
        name, version = model
        before, after = (
            [counters for own, counters in one._entries.get(name, ()) if version in ("", own)]
            for one in (self, later)
        )
        pairs = list(zip(before, after, strict=False))
        if not 0 < len(before) == len(after) or any(old - new for old, new in pairs):
            return None
        return sum((new - old for old, new in pairs), Counter())


def _steps(client: FastNNClient, name: str, version: str = "") -> list[_Model]:
    """The models that do the work of this one, through any depth of ensembles."""
    query = Query("ModelConfig", {"name": name, "version": version})
    replicas = client._blocking_session().replicas
    replica = (replicas.ready() or replicas.members)[0]
    config = run_blocking(replica.ask(query, Deadline(_PATIENCE))).plain
    if "ensemble_scheduling" not in config:
        return [(name, version)]
    return [
        model
        for step in config["ensemble_scheduling"]["step"]
        for model in _steps(client, step["model_name"], _pinned(step))
    ]


def _pinned(step: dict[str, Any]) -> str:
    version = int(step.get("model_version", -1))
    return str(version) if version > 0 else ""


def _counters(entry: dict[str, Any]) -> Counter[str]:
    def stage(name: str, key: str) -> int:  # gRPC leaves out what is 0
        return int(entry.get("inference_stats", {}).get(name, {}).get(key, 0))

    return Counter(
        requests=stage("success", "count"),
        hits=stage("cache_hit", "count"),
        queue=stage("queue", "ns"),
        compute=sum(stage(name, "ns") for name in _COMPUTE),
        rows=int(entry.get("inference_count", 0)),
        batches=int(entry.get("execution_count", 0)),
    )

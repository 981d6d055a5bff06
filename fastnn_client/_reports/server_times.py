"""What a stretch of work cost the server, from Triton's statistics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import FastNNError

_PATIENCE = 2.0  # seconds: a run must not wait long for figures that it can do without
_COMPUTE = ("compute_input", "compute_infer", "compute_output")


@dataclass(frozen=True)
class ServerTimes:
    """Means over the requests that the model finished, other clients' included.

    Attributes:
        requests: How many there were.
        queue_ms: A request's wait for the model.
        compute_ms: The time that the model took over the batch that held it.
        batch_size: The rows in a batch.
    """

    requests: int
    queue_ms: float
    compute_ms: float
    batch_size: float


class ServerStatistics:
    """The counters of a client's model on every replica, as they stand when this is made."""

    def __init__(self, client: FastNNClient) -> None:
        self._client = client
        try:
            entries = client.server.statistics(timeout=_PATIENCE)
            self._entries = [(str(entry.get("version", "")), _counters(entry)) for entry in entries]
        except (FastNNError, AttributeError, TypeError, ValueError):  # closed, or not Triton's
            self._entries = []

    @property
    def are_open(self) -> bool:
        return bool(self._entries)

    def since(self, version: str = "") -> ServerTimes | None:
        """Read the counters again, and give what has happened in between.

        Args:
            version: The version to count. Left out, the client's, or else all.

        Returns:
            `None` if the statistics are closed, or a replica has gone or restarted.
        """
        if not self.are_open:
            return None
        later = ServerStatistics(self._client)
        version = version or self._client.model_version
        before, after = (
            [counters for own, counters in one._entries if version in ("", own)]
            for one in (self, later)
        )
        if len(before) != len(after):
            return None
        added: Counter[str] = Counter()
        for old, new in zip(before, after, strict=True):
            if any(new[name] < old[name] for name in old):
                return None
            added += new - old
        if not (requests := added["requests"]):
            return None
        return ServerTimes(
            requests=requests,
            queue_ms=added["queue"] / requests / 1e6,
            compute_ms=added["compute"] / requests / 1e6,
            batch_size=added["rows"] / max(added["batches"], 1),
        )


def _counters(entry: dict[str, Any]) -> Counter[str]:
    def stage(name: str, key: str) -> int:  # gRPC leaves out what is 0
        return int(entry.get("inference_stats", {}).get(name, {}).get(key, 0))

    return Counter(
        requests=stage("success", "count"),
        queue=stage("queue", "ns"),
        compute=sum(stage(name, "ns") for name in _COMPUTE),
        rows=int(entry.get("inference_count", 0)),
        batches=int(entry.get("execution_count", 0)),
    )

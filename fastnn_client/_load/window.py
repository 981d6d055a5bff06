"""What the requests of a stretch of time came to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise

from fastnn_client._load.workload import Produced
from fastnn_client._runs.latency import Latencies

_LATE_SECONDS = 0.01
_LATE_SHARE = 0.25  # of the request's latency


@dataclass
class Window:
    """Sums over the requests that ended in it.

    Attributes:
        seconds: Its length.
        cpu_seconds: What this process used of a core meanwhile.
        busy_seconds: The time from due to end, of all its requests.
        answer_seconds: The same, of those that were answered.
        empty: The streams that ended with no piece. They do not count as answered.
        late: The requests that were sent noticeably after they were due.
    """

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    busy_seconds: float = 0.0
    answer_seconds: float = 0.0
    answered: int = 0
    errors: int = 0
    empty: int = 0
    late: int = 0
    tokens: int = 0
    prompt_tokens: int = 0
    audio_seconds: float = 0.0
    first_error: str = ""
    latencies: Latencies = field(default_factory=Latencies)
    first_pieces: Latencies = field(default_factory=Latencies)
    gaps: Latencies = field(default_factory=Latencies)

    @property
    def ended(self) -> int:
        return self.answered + self.errors + self.empty

    def add(
        self,
        due: float,
        sent: float,
        pieces: list[float] | None,
        ended: float,
        outcome: Produced | str,
    ) -> None:
        """Count one request. Only a stream has `pieces`. An error's `outcome` is its message."""
        self.busy_seconds += ended - due
        self.late += sent - due > max(_LATE_SECONDS, _LATE_SHARE * (ended - due))
        if isinstance(outcome, str):
            self.errors += 1
            self.first_error = self.first_error or outcome
            return
        if pieces == []:
            self.empty += 1
            return
        self.answered += 1
        self.answer_seconds += ended - due
        self.tokens += outcome.tokens
        self.prompt_tokens += outcome.prompt_tokens
        self.audio_seconds += outcome.audio_seconds
        self.latencies.add(ended - due)
        if pieces:
            self.first_pieces.add(pieces[0] - due)
        for earlier, later in pairwise(pieces or ()):
            self.gaps.add(later - earlier)

    @classmethod
    def joined(cls, windows: Sequence["Window"]) -> "Window":
        whole = cls()
        for window in windows:
            for name in (one.name for one in fields(cls)):
                total, own = getattr(whole, name), getattr(window, name)
                if isinstance(own, Latencies):
                    total.merge(own)
                else:
                    setattr(whole, name, (total or own) if isinstance(own, str) else total + own)
        return whole

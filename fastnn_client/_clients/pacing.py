"""Finds how large requests should be, and how many to keep in flight, from their throughput."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_SLOW_SECONDS = 0.25  # for an answer
_LARGEST_SCALE = 64
_LARGEST_REQUEST_BYTES = 16 * 2**20  # with its reply
_MOST_BYTES_IN_FLIGHT = 128 * 2**20
_TRIAL_REQUESTS = 6
_TRIAL_SECONDS = 0.1
_WORTHWHILE_GAIN = 1.1
_LATENCY_GAIN = 1.2  # the same, where only the latencies show it
_PLAIN_GAIN = 1.4  # which one round of requests is enough to show
_HARMLESS_LOSS = 0.97
_SERVER_BOUND = 0.03  # the share of its time that the caller must wait for a change to matter
_SLOWDOWN, _RECOVERY = 1.2, 0.997  # of the interval, for a refusal and for an answer
_FIRST_REST, _BUSY_REST, _LONGEST_REST = 8, 32, 64  # between searches, counted in trials


class Load(NamedTuple):
    """What one answered request amounted to.

    Attributes:
        work: How much it got done, in any unit that holds for the whole run, such as tokens.
        seconds: How long the server took to answer it.
        nbytes: The memory that it and its reply hold.
        could_grow: Whether a higher `scale` would have made it larger.
        refused: Whether the server first turned it away, as under a rate limit.
    """

    work: float
    seconds: float
    nbytes: int = 0
    could_grow: bool = False
    refused: bool = False


@dataclass
class _Setting:
    value: float
    most: float

    def __post_init__(self) -> None:
        self.start = self.value

    def limit(self, most: float) -> None:
        self.most = min(self.most, most)
        self.value = min(self.value, most)


@dataclass
class _Trial:
    """The requests that were answered under one setting."""

    began: float
    elapsed: float = 0.0
    work: float = 0.0
    waited: float = 0.0
    shortest_gap: float = math.inf  # between two replies
    loads: list[Load] = field(default_factory=list)

    @property
    def slowest(self) -> float:
        return max(load.seconds for load in self.loads)

    @property
    def speed(self) -> float:
        """A request's work over its latency, which the caller's own pauses hardly blur.

        Only the larger half count, as a model's limit on rows may hold the others back.
        """
        larger = sorted(self.loads)[len(self.loads) // 2 :]
        speeds = [load.work / max(load.seconds, 1e-6) for load in larger]
        return float(np.median(speeds)) or math.ulp(1)

    @property
    def throughput(self) -> float:
        return self.work / self.elapsed or math.ulp(0)

    @property
    def took_turns(self) -> bool:
        """Whether a slow server worked through a queue. Replies from afar come in bursts."""
        is_even = self.shortest_gap > 0.4 * self.elapsed / len(self.loads)
        return is_even and self.slowest > _SLOW_SECONDS


class Pacer:
    """Doubles the request size, then the concurrency, for as long as that raises the throughput.

    It then rests, gives back any step that it can do without, and tries one up again.

    Args:
        concurrency: Where to start.
        most_concurrency: How far to go. The same number fixes it.
        timeout: Of a request. Nothing is raised that would bring requests near it.
        sized: Whether the caller can change the size of its requests.

    Attributes:
        generation: Counts the changes, so that a request tells which setting it was made under.
        interval: The least seconds between two requests, after the server has refused some.
    """

    def __init__(
        self, concurrency: int, most_concurrency: int, timeout: float, sized: bool = False
    ) -> None:
        self._concurrency = _Setting(concurrency, max(concurrency, most_concurrency))
        self._scale = _Setting(1, _LARGEST_SCALE if sized else 1)
        self._timeout = timeout
        self.generation = 0
        self._trial: _Trial | None = None
        self.interval = 0.0
        self._to_beat = math.inf  # the throughput that ends a trial early
        self._last_reply = self._gap = 0.0
        self._kept: tuple[float, float] | None = None  # while another setting is on trial
        self._search = self._searches()
        next(self._search)

    @property
    def concurrency(self) -> int:
        return int(self._concurrency.value)

    @property
    def most_concurrency(self) -> int:
        return int(self._concurrency.most)

    @property
    def scale(self) -> float:
        """How many times as large as at the start a request may be."""
        return self._scale.value

    @property
    def settled(self) -> tuple[float, int]:
        """The scale and the concurrency, leaving aside a trial that is under way."""
        scale, concurrency = self._kept or (self.scale, self.concurrency)
        return min(scale, self._scale.most), int(min(concurrency, self._concurrency.most))

    def record(self, load: Load, generation: int, now: float, waited: float) -> None:
        """Take in a reply, in the order of the requests. The caller `waited` so long for it."""
        before = self.scale, self.concurrency
        self._gap += (min(now - self._last_reply, load.seconds) - self._gap) / 32
        self._last_reply = now
        self.interval *= _RECOVERY
        if generation == self.generation:
            self._measure(load, now, waited)
            if load.refused:
                self._slow_down()
        if before != (self.scale, self.concurrency):
            self._restart()

    def _slow_down(self) -> None:
        """Space the requests a little further apart than the server has been answering them."""
        self.interval = min(max(self.interval * _SLOWDOWN, self._gap), self._timeout / 8)
        self._restart()

    def too_large(self, size: float) -> None:
        """Stay below the size of a request that failed."""
        self._scale.limit(2 ** (math.ceil(math.log2(size)) - 1))
        self._restart()

    def too_many(self, concurrency: int) -> bool:
        """Stay below a concurrency that filled the server's queue, if it was we who raised it."""
        if concurrency <= self._concurrency.start:
            return False
        self._concurrency.limit(max(concurrency // 2, self._concurrency.start))
        self._restart()
        return True

    def limit_concurrency(self, most: int) -> None:
        self._concurrency.limit(most)

    def _restart(self) -> None:
        self.generation += 1
        self._trial = None

    def _measure(self, load: Load, now: float, waited: float) -> None:
        trial = self._trial
        if trial is None:
            self._trial = _Trial(began=now)
            return
        trial.shortest_gap = min(trial.shortest_gap, now - trial.began - trial.elapsed)
        trial.elapsed = now - trial.began
        trial.loads.append(load)
        trial.work += load.work
        trial.waited += waited
        # Replies may come in bursts, so only whole rounds are counted.
        whole_rounds = len(trial.loads) % self.concurrency == 0
        is_long = len(trial.loads) >= _TRIAL_REQUESTS and trial.elapsed >= _TRIAL_SECONDS
        is_plain = trial.elapsed >= _TRIAL_SECONDS / 4 and trial.throughput > self._to_beat
        if whole_rounds and (is_long or is_plain):
            self._trial = _Trial(began=now)
            self._search.send(trial)

    def _searches(self) -> Generator[None, _Trial, None]:
        rest = _FIRST_REST
        usual = yield
        if usual.took_turns and self._scale.most > 1:
            # Only larger requests can help it. On a CPU, a longer queue even slows the model.
            usual = yield from self._raise(self._scale, usual)
            rest = _BUSY_REST if self.scale == 1 else 0
            for _ in range(rest):
                usual = yield
            rest = max(rest, _FIRST_REST)
        while True:
            before = self.scale, self.concurrency
            for setting in self._scale, self._concurrency:
                usual = yield from self._raise(setting, usual)
            if before != (self.scale, self.concurrency):
                rest = _FIRST_REST
                usual = yield
                continue
            for _ in range(rest):
                usual = yield
            rest = min(2 * rest, _LONGEST_REST)
            usual = yield from self._lower(self._concurrency, usual)
            usual = yield from self._lower(self._scale, usual)

    def _raise(self, setting: _Setting, usual: _Trial) -> Generator[None, _Trial, _Trial]:
        while (step := min(2, self._room(setting, usual))) >= 1.25:
            trial = yield from self._try(setting, step, usual, _WORTHWHILE_GAIN)
            if trial is usual:
                break
            usual = trial
        return usual

    def _lower(self, setting: _Setting, usual: _Trial) -> Generator[None, _Trial, _Trial]:
        while setting.value > setting.start:
            step = max(0.5, setting.start / setting.value)
            trial = yield from self._try(setting, step, usual, _HARMLESS_LOSS)
            if trial is usual:
                break
            usual = trial
        return usual

    def _try(
        self, setting: _Setting, step: float, usual: _Trial, needed: float
    ) -> Generator[None, _Trial, _Trial]:
        """The trial of a new value if that is kept, and else `usual`."""
        self._kept, old = (self.scale, self.concurrency), setting.value
        setting.value = round(old * step)
        self._to_beat = _PLAIN_GAIN * usual.throughput
        trial = yield
        self._kept, self._to_beat = None, math.inf
        by_clock = trial.throughput >= needed * usual.throughput
        # By Little's law, this is the gain in the throughput of a caller that never pauses.
        gain = (step if setting is self._concurrency else 1) * trial.speed / usual.speed
        if step > 1:
            is_kept = by_clock or gain >= _LATENCY_GAIN
        else:
            is_kept = by_clock and 1 / gain < _LATENCY_GAIN
        if is_kept:
            return trial
        setting.value = min(old, setting.most)
        return usual

    def _room(self, setting: _Setting, usual: _Trial) -> float:
        """How many times as high a setting could safely be."""
        # A busy caller gains nothing from a longer queue, but does from fewer requests.
        if setting is self._concurrency and usual.waited < _SERVER_BOUND * usual.elapsed:
            return 1
        nbytes = max(1, *(load.nbytes for load in usual.loads))
        limits = [
            self._timeout / 2 / max(usual.slowest, 1e-6),
            _MOST_BYTES_IN_FLIGHT / (nbytes * self.concurrency),
        ]
        if setting is self._scale:
            could_grow = any(load.could_grow for load in usual.loads)
            limits.append(_LARGEST_REQUEST_BYTES / nbytes if could_grow else 1)
        return min(setting.most / setting.value, math.floor(min(limits)))

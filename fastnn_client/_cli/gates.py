"""`--fail-under`: the least scores that let a run pass."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fastnn_client._cli.data_flags import name_value_pairs
from fastnn_client._values.errors import FastNNError, InputError

# The scores of each of the processors' default metrics, so that a mistyped one fails at once.
SCORE_NAMES = {
    "squad": ("exact_match", "f1"),
    "classification": ("accuracy", "f1"),
    "entities": ("f1", "precision", "recall"),
    "spearman": ("spearman",),
    "detection": ("map", "map_50", "map_75"),
    "comparison": ("equal_predictions",),
}


class Gates:
    def __init__(self, given: list[str] | None) -> None:
        self._least: dict[str, float] = {}
        for name, text in name_value_pairs(given, "--fail-under", "f1=80").items():
            try:
                least = float(text.removesuffix("%"))
            except ValueError:
                least = math.nan
            if not -100 <= least <= 100:
                raise InputError(f"--fail-under {name} takes a score from 0 to 100, not {text!r}")
            self._least[name.lower()] = least
        self.require_among(SCORE_NAMES, "the scores are")

    def require_among(self, metrics: Iterable[str], lead: str = "this run gives") -> None:
        names = dict.fromkeys(name for metric in metrics for name in SCORE_NAMES[metric])
        for name in self._least:
            if name not in names:
                raise InputError(f"--fail-under {name}: no such score; {lead} {', '.join(names)}")

    def check(self, scores: Mapping[str, Any]) -> None:
        # Written so that NaN fails.
        failed = [name for name, least in self._least.items() if not scores[name] >= least]
        if failed:
            parts = (
                f"{name} is {scores[name]:.6g}, under {self._least[name]:g}" for name in failed
            )
            raise FastNNError("; ".join(parts))

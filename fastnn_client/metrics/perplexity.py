"""Perplexity per token and per word, and bits per byte."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import Score, SummedMetric
from fastnn_client.metrics.intervals import Estimate, Floats

_LARGEST_EXPONENT = 709  # of a float


def perplexity(logprob: float, count: float) -> float:
    """The perplexity of `count` units whose log-probabilities add up to `logprob`."""
    exponent = -logprob / count
    return math.exp(exponent) if exponent <= _LARGEST_EXPONENT else math.inf


class Perplexity(SummedMetric):
    """`perplexity`, `word_perplexity` and `bits_per_byte`, each of all the texts together."""

    scores: ClassVar[Mapping[str, Score]] = dict.fromkeys(
        ("perplexity", "word_perplexity", "bits_per_byte"), Score("positive", lower_is_better=True)
    )

    def statistics(
        self, predictions: Sequence[tuple[float, int]], targets: Sequence[tuple[int, int]]
    ) -> list[tuple[float, ...]]:
        """Take each text's log-probability and tokens, and its words and bytes."""
        return [(*scored, *size) for scored, size in zip(predictions, targets, strict=True)]

    def scores_from(self, totals: Floats) -> dict[str, float]:
        logprob, tokens, words, size = totals.tolist()
        if not tokens:
            raise InputError("there are no tokens to score: every text is empty")
        scores = {"perplexity": perplexity(logprob, tokens)}
        if size:  # special tokens alone spell no text
            scores["word_perplexity"] = perplexity(logprob, words)
            scores["bits_per_byte"] = -logprob / size / math.log(2)
        return scores

    def estimates(self) -> dict[str, Estimate]:
        estimates = super().estimates()
        if "perplexity" in estimates:  # another tokenizer shows in other counts of tokens
            tokens = self._sums[:, 1].tobytes()
            estimates["perplexity"] = replace(estimates["perplexity"], unit=tokens)
        return estimates

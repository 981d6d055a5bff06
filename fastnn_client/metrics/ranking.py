"""nDCG, MRR and recall of ranked documents, as trec_eval gives them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import Score, SummedMetric
from fastnn_client.metrics.intervals import Floats

Id = TypeVar("Id")

_TOP, _RECALLED = 10, 100


def trec_order(scored: Iterable[tuple[Id, float]]) -> list[tuple[Id, float]]:
    """Documents' ids with their scores, best first.

    As in trec_eval, scores compare in single precision, and of equal ones the id that comes later
    in the alphabet is first.
    """
    pairs = list(scored)
    if any(math.isnan(score) for _, score in pairs):
        raise InputError("the documents cannot be ranked, as a score is NaN")
    return sorted(pairs, key=lambda pair: (float(np.float32(pair[1])), str(pair[0])), reverse=True)


def ndcg_at_10(ranking: Sequence[Any], grades: Mapping[Any, float]) -> float:
    """One query's nDCG@10, from 0 to 100. It is 0 if no document is relevant."""
    return _query_scores(ranking, grades)[0]


def _query_scores(ranking: Sequence[Any], grades: Mapping[Any, float]) -> tuple[float, ...]:
    ids = list(map(str, ranking[:_RECALLED]))  # one file may have 7 where the other has "7"
    if len(set(ids)) < len(ids):
        raise InputError(f"a ranking holds document {max(ids, key=ids.count)!r} twice")
    relevant = {str(document): grade for document, grade in grades.items() if grade > 0}
    if not relevant:
        return 0.0, 0.0, 0.0
    gains = [relevant.get(document, 0) for document in ids]
    first = next((rank for rank, gain in enumerate(gains[:_TOP], 1) if gain), math.inf)
    ndcg = _discounted(gains) / _discounted(sorted(relevant.values(), reverse=True))
    return 100 * ndcg, 100 / first, 100 * sum(map(bool, gains)) / len(relevant)


def _discounted(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:_TOP], 1))


class RankingScores(SummedMetric):
    """`ndcg_at_10`, `mrr_at_10` and `recall_at_100`, as means over the judged queries.

    A grade above 0 is a relevant document's gain. A query whose judged documents are all
    irrelevant scores 0, and one with no judgement at all is left out.
    """

    scores: ClassVar[Mapping[str, Score]] = dict.fromkeys(
        ("ndcg_at_10", "mrr_at_10", "recall_at_100"), Score()
    )

    def reset(self) -> None:
        super().reset()
        self._unjudged = self._hopeless = 0

    def statistics(
        self, rankings: Sequence[Sequence[Any]], judgements: Sequence[Mapping[Any, float]]
    ) -> list[tuple[float, ...]]:
        """Take for each query its documents' ids, best first, and the grades by id."""
        judged = [pair for pair in zip(rankings, judgements, strict=True) if pair[1]]
        self._unjudged += len(rankings) - len(judged)
        self._hopeless += sum(max(grades.values()) <= 0 for _, grades in judged)
        return [(1, *_query_scores(*pair)) for pair in judged]

    def scores_from(self, totals: Floats) -> dict[str, float]:
        queries, *sums = totals.tolist()
        return {name: total / queries for name, total in zip(self.scores, sums, strict=True)}

    def notes(self) -> list[str]:
        counts = {
            "Queries with no judgement, which are left out": self._unjudged,
            "Queries with no relevant document, which score 0": self._hopeless,
        }
        return [f"{kind}: {count:,}." for kind, count in counts.items() if count]

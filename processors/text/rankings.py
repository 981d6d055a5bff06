"""What retrieval and reranking share: a query's ranking, and its scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastnn_client import InputError
from fastnn_client.metrics import Metric, RankingScores
from fastnn_client.metrics.ranking import ndcg_at_10, trec_order
from fastnn_client.processors.base import Processor
from fastnn_client.processors.cells import as_list
from fastnn_client.processors.examples import echo_inputs, require
from fastnn_client.processors.labels import require_score
from fastnn_client.processors.scoring import Verdict

PREVIEWS = 3

_PREVIEW_CHARACTERS = 60
_TOP = 10


@dataclass(frozen=True)
class Ranking:
    """The documents for one query, the best first.

    Attributes:
        documents: Their ids.
        scores: The score of each.
        previews: How the first few begin, for a report.
    """

    documents: tuple[str, ...]
    scores: tuple[float, ...]
    previews: tuple[str, ...] = ()

    @classmethod
    def of(cls, scored: Iterable[tuple[str, float]], texts: Mapping[str, str]) -> "Ranking":
        """Ordered as trec_eval would order them, with the seven digits that a file keeps."""
        pairs = trec_order([(name, float(f"{score:.7g}")) for name, score in scored])
        names = tuple(name for name, _ in pairs)
        previews = tuple(_preview(texts.get(name, "")) for name in names[:PREVIEWS])
        return cls(names, tuple(float(f"{score:.7g}") for _, score in pairs), previews)

    @property
    def pairs(self) -> list[tuple[str, float]]:
        """Each document's id with its score."""
        return list(zip(self.documents, self.scores, strict=True))


class Ranker(Processor[Ranking]):
    """Scores and saves rankings. An example has a `query`, and its target is a grade by id."""

    def default_metrics(self) -> dict[str, Metric]:
        return {"ranking": RankingScores()}

    def metric_inputs(self, results: Sequence[Ranking], targets: Sequence[Any]) -> tuple[Any, Any]:
        return [result.documents for result in results], list(targets)

    def judge(self, example: Any, result: Ranking, target: Mapping[str, float]) -> Verdict | None:
        relevant = sorted((name for name in target if target[name] > 0), key=lambda n: -target[n])
        if not relevant:
            return None
        ranks = {name: rank for rank, name in enumerate(result.documents, 1)}
        places = (f"{n} at rank {ranks[n]}" if n in ranks else f"{n} not found" for n in relevant)
        previews = result.previews or ("",) * PREVIEWS
        first = (
            f"{name}: {text}".rstrip(": ")
            for name, text in zip(result.documents, previews, strict=False)
        )
        error = round(1 - ndcg_at_10(result.documents, target) / 100, 9)
        return Verdict(example["query"], ", ".join(places), " | ".join(first), error)

    def same_prediction(self, first: Ranking, second: Ranking) -> bool:
        return first.documents[:_TOP] == second.documents[:_TOP]

    def distance(self, first: Ranking, second: Ranking) -> float | None:
        theirs = dict(second.pairs)
        return max(
            (abs(own - theirs[name]) for name, own in first.pairs if name in theirs), default=None
        )

    def prediction_fields(self, example: Any, result: Ranking) -> dict[str, Any]:
        ranked = {"documents": result.documents, "scores": result.scores}
        return echo_inputs(example, "query") | ranked

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Ranking:
        names, scores = (as_list(require(fields, key), key) for key in ("documents", "scores"))
        if len(names) != len(scores):
            raise InputError(f"its line has {len(names)} documents and {len(scores)} scores")
        return Ranking(tuple(map(str, names)), tuple(map(require_score, scores)))


def _preview(text: str) -> str:
    return text[:_PREVIEW_CHARACTERS] + "..." * (len(text) > _PREVIEW_CHARACTERS)

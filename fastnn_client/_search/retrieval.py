"""Searching a corpus exactly, in one pass and in bounded memory."""

import copy
import os
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._clients.session import Session
from fastnn_client._errors import InputError
from fastnn_client._protocol.arguments import check_count
from fastnn_client._protocol.call_options import CallOptions
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._reports.report import Report
from fastnn_client._runs.batching import Block
from fastnn_client._runs.evaluation import evaluate
from fastnn_client._runs.loop import Numbered, Pace, Run, start_run
from fastnn_client._runs.progress import progress_bar
from fastnn_client._runs.workers import Work, run_examples
from fastnn_client._search.collection import Collection
from fastnn_client.processors.base import Processor
from fastnn_client.processors.examples import blame
from fastnn_client.processors.text.rankings import PREVIEWS, Ranking
from fastnn_client.processors.text.reranking import RerankingProcessor
from fastnn_client.processors.text.retrieval import RetrievalProcessor, similarities

_DOCUMENTS_AT_ONCE, _QUERIES_AT_ONCE = 2048, 1024
_RERANKED = 100


def evaluate_retrieval(
    client: FastNNClient,
    folder: str | os.PathLike[str],
    processor: RetrievalProcessor | None = None,
    *,
    split: str | None = None,
    rerank: FastNNClient | None = None,
    rerank_top: int | None = None,
    **options: Any,
) -> Report:
    """Score an embedder, alone or with a reranker, on a search collection.

    Args:
        client: The embedder's client.
        folder: In BEIR's layout: `corpus.jsonl`, `queries.jsonl` and `qrels/test.tsv`.
        processor: Left out, the model's own, with its checkpoint's prompts and similarity.
        split: The file of `qrels` to use. Left out, the only one, or else `test`.
        rerank: The client of a cross-encoder, which reorders each query's first documents.
        rerank_top: How many it reorders. Left out, 100.
        **options: As for `evaluate`, such as `against`, `predictions` and `resume`.

    Returns:
        `ndcg_at_10`, `mrr_at_10` and `recall_at_100`, with intervals over the queries.

    Raises:
        FastNNError: A file is missing or bad, or a request failed.
    """
    queries = Queries(Path(folder), split, options.get("progress", True))
    queries.rerank_with(rerank, rerank_top)
    return evaluate(client, queries, processor or RetrievalProcessor.from_client(client), **options)


class Queries(list[dict[str, Any]]):
    """A collection's queries as examples. A run on them searches its corpus."""

    def __init__(
        self, folder: Path, split: str | None, progress: bool, limit: int | None = None
    ) -> None:
        self.collection, self.progress = Collection(folder, split), progress
        super().__init__(self.collection.queries[:limit])
        self.name, self.path = str(folder), self.collection.corpus
        self.reranker: Run | None = None
        self.rerank_top = 0

    def head(self) -> list[dict[str, Any]]:
        return self

    def rerank_with(self, client: FastNNClient | None, top: int | None, **options: Any) -> None:
        if client is not None:
            self.rerank_top = _RERANKED if top is None else check_count("rerank_top", top, 1)
            self.reranker = start_run(
                client, RerankingProcessor.from_client(client, **options), Pace()
            )
        elif top is not None:
            raise InputError("--rerank-top (rerank_top=) needs --rerank, the model that reorders")

    def start_run(self, *arguments: Any) -> Run:
        return _Search(self, *arguments)


class _Search(Run):
    """Embeds all queries, passes the corpus by them, and reranks. A result is a `Ranking`."""

    processor: RetrievalProcessor

    def __init__(
        self,
        queries: Queries,
        client: Any,
        session: Session,
        model: ServedModel,
        processor: Processor[Any],
        pace: Pace,
        options: CallOptions,
    ) -> None:
        if not isinstance(processor, RetrievalProcessor):
            raise InputError(
                f"retrieval takes a RetrievalProcessor, not {type(processor).__name__}"
            )
        if reranker := queries.reranker:  # it decides the results as an option does
            processor, theirs = copy.copy(processor), reranker.model
            name = ":".join(
                filter(None, (theirs.name, theirs.model_version, theirs.record.weights))
            )
            processor.options_given = {
                **processor.options_given,
                "rerank": name,
                "rerank_top": queries.rerank_top,
            }
        super().__init__(client, session, model, processor, pace._replace(workers=1), options)
        self._queries, self._given_pace = queries, pace

    def again(self) -> Run:
        return _Search(
            self._queries,
            self.client,
            self.caller.session,
            self.model,
            self.processor,
            self._given_pace,
            self.options,
        )

    async def blocks(
        self, examples: Numbered, *, labelled: bool = False, drain: bool = True
    ) -> AsyncGenerator[Block, None]:
        if not (numbered := list(examples)):
            return
        indices, queries = zip(*numbered, strict=True)
        targets = []
        for index, query in numbered if labelled else ():
            with blame(query, index):
                targets.append(self.processor.target(query))
        found = self._search(queries)
        top = self._queries.rerank_top
        wanted = {name for own in found for name, _ in own[: max(top, PREVIEWS)]}
        documents = self._queries.collection.documents()
        texts = {one["id"]: one["text"] for one in documents if one["id"] in wanted}
        done = 0
        for rankings in self._reranked(queries, found, texts):
            own = slice(done, done := done + len(rankings))
            uncut = [False] * len(rankings)
            yield Block(
                indices[own], queries[own], targets[own], rankings, uncut, answered=len(rankings)
            )

    def _search(self, queries: Sequence[Mapping[str, Any]]) -> list[list[tuple[str, float]]]:
        """Each query's best documents with their scores, the best first."""
        processor = self.processor
        texts = ({"id": query["id"], "text": query["query"]} for query in queries)
        vectors = [
            one.vector
            for block in self._embedded(processor.queries, texts, 1)
            for one in block.results
        ]
        # One to spare, as a query that is in the corpus does not count as its own answer.
        most = max(processor.top_k, self._queries.rerank_top)
        best = _Best(torch.stack(vectors), most + 1, processor.queries.similarity)
        census, documents = _Census(self._queries), self._queries.collection.documents()
        with progress_bar("Embedding the corpus", None, self._queries.progress) as advance:
            for block in self._embedded(processor.documents, documents, self._given_pace.workers):
                census.add(block)
                best.add(
                    [one["id"] for one in block.examples], [one.vector for one in block.results]
                )
                advance(block.answered)
        census.require_judged()
        self.sender.figures.notes += census.notes(self._queries.collection.unknown_queries)
        return [
            [pair for pair in Ranking.of(own, {}).pairs if not census.is_itself(query, pair[0])][
                :most
            ]
            for query, own in zip(queries, best.found(), strict=True)
        ]

    def _embedded(
        self, processor: Processor[Any], texts: Iterable[Any], workers: int | None
    ) -> Iterator[Block]:
        pace = self._given_pace._replace(workers=workers)
        run = Run(self.client, self.caller.session, self.model, processor, pace, self.options)
        with closing(run_examples(run, enumerate(texts), Work(drain=False))) as blocks:
            yield from blocks
        self.sender.figures.add(run.sender.figures)

    def _reranked(
        self,
        queries: Sequence[Mapping[str, Any]],
        found: Sequence[list[tuple[str, float]]],
        texts: Mapping[str, str],
    ) -> Iterator[list[Ranking]]:
        if (reranker := self._queries.reranker) is None:
            yield [Ranking.of(own, texts) for own in found]
            return
        top, heads = self._queries.rerank_top, []
        for query, own in zip(queries, found, strict=True):
            ids = [name for name, _ in own[:top]]
            heads.append(
                {
                    "id": query["id"],
                    "query": query["query"],
                    "ids": ids,
                    "candidates": list(map(texts.get, ids)),
                }
            )
        run, figures = reranker.again(), self.sender.figures
        with closing(Work().blocks(run, enumerate(heads))) as blocks:
            for block in blocks:
                tails = (found[index][top:] for index in block.indices)
                yield [
                    _joined(head, tail, texts)
                    for head, tail in zip(block.results, tails, strict=True)
                ]
        figures.waited += run.sender.figures.waited
        figures.notes += (f"The first {top} of each ranking were reordered by {run.model.name}.",)


def _joined(head: Ranking, tail: Sequence[tuple[str, float]], texts: Mapping[str, str]) -> Ranking:
    """The reranked documents and then the rest, whose scores are moved below theirs."""
    shift = head.scores[-1] - 1 - tail[0][1] if tail else 0
    return Ranking.of([*head.pairs, *((name, score + shift) for name, score in tail)], texts)


class _Best:
    """Keeps each query's best documents so far."""

    def __init__(self, queries: torch.Tensor, most: int, similarity: str) -> None:
        self._queries, self._most, self._similarity = (
            queries.split(_QUERIES_AT_ONCE),
            most,
            similarity,
        )
        self._scores = [torch.empty(len(own), 0) for own in self._queries]
        self._ids = [np.empty((len(own), 0), object) for own in self._queries]
        self._waiting: tuple[list[str], list[torch.Tensor]] = [], []

    def add(self, ids: Sequence[str], vectors: Sequence[torch.Tensor]) -> None:
        self._waiting[0].extend(ids)
        self._waiting[1].extend(vectors)
        if len(self._waiting[0]) >= _DOCUMENTS_AT_ONCE:
            self._compare()

    def found(self) -> Iterator[Iterable[tuple[str, float]]]:
        self._compare()
        for ids, scores in zip(self._ids, self._scores, strict=True):
            yield from map(zip, ids.tolist(), scores.tolist())

    def _compare(self) -> None:
        (names, vectors), self._waiting = self._waiting, ([], [])
        if not names:
            return
        documents, new = torch.stack(vectors), np.array(names, object)
        for part, queries in enumerate(self._queries):
            scores = torch.cat(
                [self._scores[part], similarities(queries, documents, self._similarity)], 1
            )
            self._scores[part], places = scores.topk(min(self._most, scores.shape[1]))
            ids = np.hstack([self._ids[part], np.broadcast_to(new, (len(queries), len(new)))])
            self._ids[part] = np.take_along_axis(ids, places.numpy(), 1)


class _Census:
    """Counts what is odd about a corpus, for the report."""

    def __init__(self, queries: Sequence[Mapping[str, Any]]) -> None:
        self._texts = {query["id"]: query["query"] for query in queries}
        self._unseen = Counter(name for query in queries for name in query.get("judgements", ()))
        self._judged, self._copies = len(self._unseen), set[str]()
        self._documents = self._empty = self._cut = 0

    def add(self, block: Block) -> None:
        self._documents += len(block.examples)
        self._cut += sum(block.truncated)
        for document in block.examples:
            name, text = document["id"], document["text"]
            self._empty += not text
            self._unseen.pop(name, None)
            if name in self._texts and text.endswith(self._texts[name].strip()):
                self._copies.add(name)

    def require_judged(self) -> None:
        if 0 < self._judged == len(self._unseen):
            raise InputError(
                f"no judged document is in the corpus: it has no _id such as {min(self._unseen)!r}"
            )

    def is_itself(self, query: Mapping[str, Any], document: str) -> bool:
        """Whether the document is the query, by its id and its text, and is not judged relevant."""
        is_copy = document == query["id"] and document in self._copies
        return is_copy and not query.get("judgements", {}).get(document)

    def notes(self, unknown_queries: int) -> tuple[str, ...]:
        counts = {
            "Documents searched": self._documents,
            "Empty documents, which were searched like any other": self._empty,
            "Documents that were cut to fit the model": self._cut,
            "Judgements of unknown documents, which count as missed": self._unseen.total(),
            "Judgements of unknown queries, which were left out": unknown_queries,
            "Queries that are in the corpus, and were left out of their own ranking": len(
                self._copies
            ),
        }
        return tuple(f"{what}: {count:,}." for what, count in counts.items() if count)

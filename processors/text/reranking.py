"""Reranking: ordering a query's candidates with a cross-encoder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from typing_extensions import Self

from fastnn_client import InputError
from fastnn_client.processors.batches import Batch
from fastnn_client.processors.cells import (
    as_list,
    clean_text,
    exact_text,
    fold,
    number,
    written_list,
)
from fastnn_client.processors.dataset_rows import iterate
from fastnn_client.processors.examples import blame, require, require_text
from fastnn_client.processors.file_columns import CellReader, FileColumns
from fastnn_client.processors.labels import require_score
from fastnn_client.processors.rows import Columns, Row, Rows
from fastnn_client.processors.text.classification import TextClassificationProcessor
from fastnn_client.processors.text.rankings import Ranker, Ranking

_RELEVANT = {"relevant", "positive", "true", "yes"}


class RerankingProcessor(Ranker):
    """Orders the `candidates` of a `query` by a cross-encoder's score for each pair.

    An example has those keys, and may have the candidates' `ids`. To be scored it has `grades`,
    one for each candidate: 0 is irrelevant, and higher is better. Examples that have one
    `document` and its `grade` instead are grouped by their query.

    Args:
        pairs: Scores a query beside one candidate. A model that takes raw text needs none.
    """

    task = "reranking"
    side_effect_free = True
    head = TextClassificationProcessor.head
    file_columns = FileColumns(
        inputs={
            "query": "query question",
            "candidates": "candidates documents passages positive document passage doc text",
        },
        label="grades grade relevance labels label score",
        label_role="grades",
        optional=("label",),
        extras=("ids", "negative", "positive"),
    )

    def __init__(self, pairs: TextClassificationProcessor | None = None) -> None:
        self.pairs = pairs or TextClassificationProcessor(labels=["score"])
        names = self.pairs.labels.names
        if len(names) > 2:
            raise InputError(f"a reranker gives one score or two, and this model {len(names)}")
        self.pad_values = self.pairs.pad_values

    @classmethod
    def from_pretrained(cls, checkpoint: str | os.PathLike[str], **options: Any) -> Self:
        """Build the processor. The options are those of `TextClassificationProcessor`."""
        return cls(TextClassificationProcessor.from_pretrained(checkpoint, **options))

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example: dict[str, Any] = {"query": clean_text(cells["query"], "query")}
        given, grades = cells["candidates"], cells.get("label")
        listed = (written_list(given) if isinstance(given, str) else None) or given
        if "negative" in cells:  # as sentence-transformers has them
            positive = listed if isinstance(listed, list) else [listed]
            listed = positive + as_list(cells["negative"], "negative")
            grades = [int(place < len(positive)) for place in range(len(listed))]
        if not isinstance(listed, list):
            grade = {} if grades is None else {"grade": number(reader.label(grades), "grade")}
            return example | {"document": clean_text(listed, "document")} | grade
        ids = cells.get("ids")
        if listed and all(isinstance(one, Mapping) for one in listed):
            ids, grades = (
                _field(listed, "id", "_id", "docid"),
                _field(listed, "grade", "relevance", "label"),
            )
            listed = [one.get("text") for one in listed]
        example["candidates"] = [exact_text(text, "candidate") for text in listed]
        if ids is not None:
            example["ids"] = [exact_text(name, "id") for name in as_list(ids, "ids")]
        if grades is not None:
            example["grades"] = [
                number(reader.label(one), "grade") for one in as_list(grades, "grades")
            ]
        return example

    def as_examples(self, examples: Any) -> Any:
        examples = super().as_examples(examples)
        remaining = iterate(examples)
        first = list(islice(remaining, 1))
        if first and isinstance(first[0], Mapping) and "document" in first[0]:
            return _grouped(chain(first, remaining))
        return chain(first, remaining) if remaining is examples else examples

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        fitted.pairs = pairs = self.pairs.for_model(fitted.served_model)
        fitted.max_batch_rows, fitted.pad_widths, fitted.notes = (
            pairs.max_batch_rows,
            pairs.pad_widths,
            pairs.notes,
        )
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        texts = [dict(zip(_ids(one), one["candidates"], strict=True)) for one in examples]
        queries = [require_text(example, "query") for example in examples]
        pairs = [
            (query, text)
            for query, own in zip(queries, texts, strict=True)
            for text in own.values()
        ]
        columns = self.pairs.encode_texts(pairs, list(map(len, texts)))
        columns.contexts = [own for own in texts for _ in own]
        for row, context in zip(columns.as_objects or (), columns.contexts, strict=False):
            row.context = context
        return columns

    def collate(self, rows: Sequence[Row]) -> Batch:
        return self.pairs.collate(rows)

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        return self.pairs.outputs_read(available)

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[float]:
        relevant = 0 if fold(self.pairs.labels.names[0]) in _RELEVANT else -1
        return [result.scores[relevant] for result in self.pairs.decode_batch(outputs, rows)]

    def join_rows(self, parts: Sequence[float], rows: Sequence[Row]) -> Ranking:
        (texts,) = Rows.of(rows[:1]).contexts
        return Ranking.of(zip(texts, parts, strict=True), texts)

    def target(self, example: Mapping[str, Any]) -> dict[str, float]:
        ids, grades = _ids(example), list(map(require_score, require(example, "grades")))
        if len(grades) != len(ids):
            raise InputError(f"it has {len(ids)} candidates, but {len(grades)} grades")
        return dict(zip(ids, grades, strict=True))


def _ids(example: Mapping[str, Any]) -> list[str]:
    """The candidates' ids, or else their positions."""
    texts, given = require(example, "candidates"), example.get("ids")
    if isinstance(texts, str) or not len(texts) or not all(isinstance(own, str) for own in texts):
        raise InputError(f"'candidates' must be a list of one text or more, not {texts!r:.80}")
    ids = list(map(str, range(len(texts)) if given is None else given))
    if not len(texts) == len(ids) == len(set(ids)):
        raise InputError(f"it needs a distinct id for each of its {len(texts)} candidates")
    return ids


def _field(candidates: Sequence[Mapping[str, Any]], *names: str) -> list[Any] | None:
    name = next((name for name in names if name in candidates[0]), None)
    return None if name is None else [candidate.get(name) for candidate in candidates]


def _grouped(pairs: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """One example for each query, wherever its rows lie."""
    queries: dict[str, dict[str, Any]] = {}
    for index, pair in enumerate(pairs):
        with blame(pair, index):
            place = {"source": pair["source"]} if "source" in pair else {}
            query = require_text(pair, "query")
            example = queries.setdefault(query, {**place, "query": query, "candidates": []})
            example["candidates"].append(require_text(pair, "document"))
            if "grade" in pair:
                example.setdefault("grades", []).append(pair["grade"])
    return list(queries.values())

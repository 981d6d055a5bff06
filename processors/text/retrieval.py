"""Retrieval: finding a query's documents in a corpus by their embeddings."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from typing_extensions import Self

from fastnn_client import InputError
from fastnn_client.processors.examples import require
from fastnn_client.processors.file_columns import FileColumns
from fastnn_client.processors.text.embedding import EmbeddingProcessor
from fastnn_client.processors.text.rankings import Ranker

# The names under which sentence-transformers looks for a checkpoint's prompts, in its order.
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")


class RetrievalProcessor(Ranker):
    """Embeds the queries and the documents of a collection, for `evaluate_retrieval`.

    Args:
        queries: Embeds a query. A model that takes raw text needs none.
        documents: Embeds a document. Left out, as a query.
        top_k: How many documents a ranking lists. Recall@100 needs 100.
    """

    task = "retrieval"
    head = EmbeddingProcessor.head
    file_columns = FileColumns(inputs={"query": "query"}, extras=("corpus",), layouts=("beir",))
    shown_options = ("query_prompt", "document_prompt", "pooling", "similarity", "rerank")

    def __init__(
        self,
        queries: EmbeddingProcessor | None = None,
        documents: EmbeddingProcessor | None = None,
        *,
        top_k: int = 100,
        **options: Any,
    ) -> None:
        if not isinstance(top_k, int) or top_k < 100:
            raise InputError(f"top_k must be 100 or more, as Recall@100 needs, not {top_k!r}")
        if queries is None:
            queries, documents = _embedders(EmbeddingProcessor, options)
        elif options:
            raise InputError(f"give {min(options)} to the processors of the queries and documents")
        self.queries, self.documents, self.top_k = queries, documents or queries, top_k

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, top_k: int = 100, **options: Any
    ) -> Self:
        """Build the processor with the checkpoint's own prompts and similarity.

        Args:
            checkpoint: A Hub id or a folder.
            top_k: As for the constructor.
            **options: `query_prompt` and `document_prompt`, in place of the checkpoint's, and
                those of `EmbeddingProcessor`.
        """
        return cls(
            *_embedders(partial(EmbeddingProcessor.from_pretrained, checkpoint), options),
            top_k=top_k,
        )

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        fitted.queries = self.queries.for_model(fitted.served_model)
        fitted.documents = self.documents.for_model(fitted.served_model)
        return fitted

    def encode(self, example: Any) -> Mapping[str, Any]:
        raise InputError("retrieval searches a whole collection: use evaluate_retrieval")

    def target(self, example: Mapping[str, Any]) -> dict[str, float]:
        return dict(require(example, "judgements"))


def _embedders(
    build: Callable[..., EmbeddingProcessor], given: Mapping[str, Any]
) -> tuple[EmbeddingProcessor, EmbeddingProcessor]:
    options = dict(given)
    if options.keys() & {"prompt", "prompt_name"}:
        raise InputError("retrieval has two prompts: give query_prompt or document_prompt")
    chosen = options.pop("query_prompt", None), options.pop("document_prompt", None)
    plain = build(**options, prompt="")
    prompts = (
        saved_prompt(plain.prompts, names) if prompt is None else prompt
        for prompt, names in zip(chosen, (QUERY_PROMPTS, DOCUMENT_PROMPTS), strict=True)
    )
    queries, documents = (
        build(**options, prompt=prompt) if prompt else plain for prompt in prompts
    )
    return queries, documents


def saved_prompt(prompts: Mapping[str, str], names: Sequence[str]) -> str:
    """The first of these prompts that a checkpoint has, or none."""
    return next((prompts[name] for name in names if name in prompts), "")


def similarities(first: torch.Tensor, second: torch.Tensor, name: str) -> torch.Tensor:
    """Of each row of `first` with each of `second`. A distance is negated, so higher is closer."""
    if name == "cosine":
        first, second = (torch.nn.functional.normalize(own, dim=-1) for own in (first, second))
    if name in ("cosine", "dot"):
        return first @ second.mT
    return -torch.cdist(first, second, p=1 if name == "manhattan" else 2)

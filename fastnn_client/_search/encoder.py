"""A served embedder, for code that expects a `SentenceTransformer` or LangChain's `Embeddings`."""

from collections.abc import Sequence
from typing import Any

import torch

from fastnn_client._clients.blocking import FastNNClient
from fastnn_client._errors import InputError
from fastnn_client._runs.prediction import predict
from fastnn_client.processors.text.embedding import EmbeddingProcessor
from fastnn_client.processors.text.retrieval import (
    DOCUMENT_PROMPTS,
    QUERY_PROMPTS,
    saved_prompt,
    similarities,
)

# These say how sentence-transformers works, or ask for what it does anyway.
_WITHOUT_EFFECT = ("batch_size", "chunk_size", "pool", "task")
_ONLY_VALUES = {"output_value": "sentence_embedding", "precision": "float32"}


class TritonEncoder:
    """Stands in for a `SentenceTransformer` without its weights. It imports no such library.

    Args:
        client: The embedder's client.
        **options: As for `EmbeddingProcessor.from_client`.

    Attributes:
        prompts: The checkpoint's prompts, by name.
        similarity_fn_name: Its similarity: `cosine`, `dot`, `euclidean` or `manhattan`.
    """

    def __init__(self, client: FastNNClient, **options: Any) -> None:
        self._client, self._options = client, options
        usual = EmbeddingProcessor.from_client(client, **options)
        self._processors: dict[str | None, EmbeddingProcessor] = {None: usual, usual.prompt: usual}
        self.prompts, self.similarity_fn_name = dict(usual.prompts), usual.similarity
        self.model_card_data, self.device = _NoModelCard(), torch.device("cpu")

    def encode(
        self,
        sentences: str | Sequence[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        *,
        show_progress_bar: bool | None = None,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: str | torch.device | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        **others: Any,
    ) -> Any:
        """Embed texts, with the arguments of `SentenceTransformer.encode`.

        Returns:
            An array with a row for each text, or one vector for a single text.

        Raises:
            FastNNError: An argument asks for what a served model cannot give, or a request failed.
        """
        for name, value in others.items():
            if (
                name not in _WITHOUT_EFFECT
                and value != _ONLY_VALUES.get(name)
                and not (name == "precision" and value is None)
            ):
                raise InputError(f"TritonEncoder cannot follow {name}={value!r}")
        is_single = isinstance(sentences, str)
        texts = [sentences] if is_single else [{"text": text} for text in sentences]
        results = predict(
            self._client,
            texts,
            self._processor(prompt_name, prompt),
            progress=bool(show_progress_bar),
        )
        vectors = torch.stack([one.vector for one in results]) if results else torch.empty(0, 0)
        vectors = vectors[:, :truncate_dim]
        if normalize_embeddings:
            vectors = torch.nn.functional.normalize(vectors, dim=1)
        if convert_to_numpy and not convert_to_tensor:
            return vectors.numpy()[0] if is_single else vectors.numpy()
        vectors = vectors.to(device or self.device)
        return vectors[0] if is_single else vectors if convert_to_tensor else list(vectors)

    def encode_query(self, sentences: str | Sequence[str], **options: Any) -> Any:
        """As `encode`, with the checkpoint's prompt for queries."""
        return self._encode_as(QUERY_PROMPTS, sentences, options)

    def encode_document(self, sentences: str | Sequence[str], **options: Any) -> Any:
        """As `encode`, with the checkpoint's prompt for documents."""
        return self._encode_as(DOCUMENT_PROMPTS, sentences, options)

    def similarity(self, first: Any, second: Any) -> torch.Tensor:
        """The checkpoint's similarity of each of the first vectors with each of the second."""
        return similarities(_as_rows(first), _as_rows(second), self.similarity_fn_name)

    def similarity_pairwise(self, first: Any, second: Any) -> torch.Tensor:
        """Likewise, of each of the first with the one of the second in its place."""
        pairs = _as_rows(first)[:, None], _as_rows(second)[:, None]
        return similarities(*pairs, self.similarity_fn_name).flatten()

    def embed_query(self, text: str) -> list[float]:
        """For LangChain."""
        return list(self.encode_query(text).tolist())

    def embed_documents(self, texts: Sequence[str]) -> list[list[float]]:
        """For LangChain."""
        return list(self.encode_document(texts).tolist())

    def _encode_as(self, names: Sequence[str], sentences: Any, options: dict[str, Any]) -> Any:
        if options.get("prompt") is None and options.get("prompt_name") is None:
            options["prompt"] = saved_prompt(self.prompts, names)
        return self.encode(sentences, **options)

    def _processor(self, name: str | None, prompt: str | None) -> EmbeddingProcessor:
        if prompt is None and name is not None:
            if name not in self.prompts:
                known = ", ".join(self.prompts) or "none"
                raise InputError(f"there is no prompt named {name!r}; the names: {known}")
            prompt = self.prompts[name]
        if prompt not in self._processors:
            options = {**self._options, "prompt": prompt}
            self._processors[prompt] = EmbeddingProcessor.from_client(self._client, **options)
        return self._processors[prompt]


class _NoModelCard:
    """sentence-transformers' evaluators write their scores into the model's card."""

    def set_evaluation_metrics(self, *arguments: Any, **keywords: Any) -> None:
        pass


def _as_rows(vectors: Any) -> torch.Tensor:
    is_listed = isinstance(vectors, list) and vectors and isinstance(vectors[0], torch.Tensor)
    stacked = torch.stack(vectors) if is_listed else torch.as_tensor(vectors)
    return stacked.reshape(-1, stacked.shape[-1]).float()

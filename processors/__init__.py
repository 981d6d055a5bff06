"""Processors turn datasets into torch batches, and a model's outputs into answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastnn_client.processors._table import load_processor

if TYPE_CHECKING:
    from fastnn_client.processors.audio.recognition import SpeechRecognitionProcessor, Transcript
    from fastnn_client.processors.audio.synthesis import TextToSpeechProcessor
    from fastnn_client.processors.base import Processor
    from fastnn_client.processors.batches import Batch
    from fastnn_client.processors.classification import Classification
    from fastnn_client.processors.file_columns import CellReader, FileColumns
    from fastnn_client.processors.file_hooks import Attachment, FileHooks
    from fastnn_client.processors.heads import Head
    from fastnn_client.processors.rows import Columns, Row, Rows
    from fastnn_client.processors.scoring import ScoringHooks, Verdict
    from fastnn_client.processors.text.classification import TextClassificationProcessor
    from fastnn_client.processors.text.embedding import Embedding, EmbeddingProcessor
    from fastnn_client.processors.text.generation import TextGenerationProcessor
    from fastnn_client.processors.text.language_modeling import (
        LanguageModelingProcessor,
        Likelihood,
    )
    from fastnn_client.processors.text.question_answering import (
        Answer,
        QuestionAnsweringProcessor,
        Span,
    )
    from fastnn_client.processors.text.rankings import Ranking
    from fastnn_client.processors.text.reranking import RerankingProcessor
    from fastnn_client.processors.text.retrieval import RetrievalProcessor
    from fastnn_client.processors.text.tagging import Entity, Tagging, TokenClassificationProcessor
    from fastnn_client.processors.text.tokenized import TokenizedProcessor
    from fastnn_client.processors.vision.boxes import Detection, Detections
    from fastnn_client.processors.vision.classification import ImageClassificationProcessor
    from fastnn_client.processors.vision.detection import ObjectDetectionProcessor

__all__ = [
    "Answer",
    "Attachment",
    "Batch",
    "CellReader",
    "Classification",
    "Columns",
    "Detection",
    "Detections",
    "Embedding",
    "EmbeddingProcessor",
    "Entity",
    "FileColumns",
    "FileHooks",
    "Head",
    "ImageClassificationProcessor",
    "LanguageModelingProcessor",
    "Likelihood",
    "ObjectDetectionProcessor",
    "Processor",
    "QuestionAnsweringProcessor",
    "Ranking",
    "RerankingProcessor",
    "RetrievalProcessor",
    "Row",
    "Rows",
    "ScoringHooks",
    "Span",
    "SpeechRecognitionProcessor",
    "Tagging",
    "TextClassificationProcessor",
    "TextGenerationProcessor",
    "TextToSpeechProcessor",
    "TokenClassificationProcessor",
    "TokenizedProcessor",
    "Transcript",
    "Verdict",
    "load_processor",
]

# Imported on first use, so that the table of tasks can be read without torch.
_MODULES = {
    "audio.recognition": ("SpeechRecognitionProcessor", "Transcript"),
    "audio.synthesis": ("TextToSpeechProcessor",),
    "base": ("Processor",),
    "batches": ("Batch",),
    "classification": ("Classification",),
    "file_columns": ("CellReader", "FileColumns"),
    "file_hooks": ("Attachment", "FileHooks"),
    "heads": ("Head",),
    "rows": ("Columns", "Row", "Rows"),
    "scoring": ("ScoringHooks", "Verdict"),
    "text.classification": ("TextClassificationProcessor",),
    "text.embedding": ("Embedding", "EmbeddingProcessor"),
    "text.generation": ("TextGenerationProcessor",),
    "text.language_modeling": ("LanguageModelingProcessor", "Likelihood"),
    "text.question_answering": ("Answer", "QuestionAnsweringProcessor", "Span"),
    "text.rankings": ("Ranking",),
    "text.reranking": ("RerankingProcessor",),
    "text.retrieval": ("RetrievalProcessor",),
    "text.tagging": ("Entity", "Tagging", "TokenClassificationProcessor"),
    "text.tokenized": ("TokenizedProcessor",),
    "vision.boxes": ("Detection", "Detections"),
    "vision.classification": ("ImageClassificationProcessor",),
    "vision.detection": ("ObjectDetectionProcessor",),
}


def _find(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _find

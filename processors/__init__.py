"""Processors turn datasets into torch batches, and a model's outputs into answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastnn_client.processors._table import load_processor

if TYPE_CHECKING:
    from fastnn_client.processors.audio.recognition import SpeechRecognitionProcessor, Transcript
    from fastnn_client.processors.audio.synthesis import TextToSpeechProcessor
    from fastnn_client.processors.base import Processor, Verdict
    from fastnn_client.processors.classification import Classification
    from fastnn_client.processors.rows import Batch, Row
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
    from fastnn_client.processors.text.tagging import (
        Entity,
        Tagging,
        TokenClassificationProcessor,
    )
    from fastnn_client.processors.text.tokenized import TokenizedProcessor
    from fastnn_client.processors.vision.classification import ImageClassificationProcessor
    from fastnn_client.processors.vision.detection import (
        Detection,
        Detections,
        ObjectDetectionProcessor,
    )

__all__ = [
    "Answer",
    "Batch",
    "Classification",
    "Detection",
    "Detections",
    "Embedding",
    "EmbeddingProcessor",
    "Entity",
    "ImageClassificationProcessor",
    "LanguageModelingProcessor",
    "Likelihood",
    "ObjectDetectionProcessor",
    "Processor",
    "QuestionAnsweringProcessor",
    "Row",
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
    "base": ("Processor", "Verdict"),
    "rows": ("Batch", "Row"),
    "classification": ("Classification",),
    "text.embedding": ("Embedding", "EmbeddingProcessor"),
    "vision.classification": ("ImageClassificationProcessor",),
    "vision.detection": ("Detection", "Detections", "ObjectDetectionProcessor"),
    "text.question_answering": ("Answer", "QuestionAnsweringProcessor", "Span"),
    "text.classification": ("TextClassificationProcessor",),
    "text.tagging": ("Entity", "Tagging", "TokenClassificationProcessor"),
    "text.generation": ("TextGenerationProcessor",),
    "audio.synthesis": ("TextToSpeechProcessor",),
    "text.language_modeling": ("LanguageModelingProcessor", "Likelihood"),
    "audio.recognition": ("SpeechRecognitionProcessor", "Transcript"),
    "text.tokenized": ("TokenizedProcessor",),
}


def _find(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _find

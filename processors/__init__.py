"""Processors turn datasets into torch batches, and a model's outputs into answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastnn_client.processors._table import load_processor

if TYPE_CHECKING:
    from fastnn_client.processors._shared.base import Processor, Verdict
    from fastnn_client.processors._shared.batches import Batch, Row
    from fastnn_client.processors._shared.classification import Classification
    from fastnn_client.processors.embedding import Embedding, EmbeddingProcessor
    from fastnn_client.processors.image_classification import ImageClassificationProcessor
    from fastnn_client.processors.language_modeling import LanguageModelingProcessor, Likelihood
    from fastnn_client.processors.object_detection import (
        Detection,
        Detections,
        ObjectDetectionProcessor,
    )
    from fastnn_client.processors.question_answering import Answer, QuestionAnsweringProcessor, Span
    from fastnn_client.processors.speech_recognition import SpeechRecognitionProcessor, Transcript
    from fastnn_client.processors.text_classification import TextClassificationProcessor
    from fastnn_client.processors.text_generation import TextGenerationProcessor
    from fastnn_client.processors.text_to_speech import TextToSpeechProcessor
    from fastnn_client.processors.token_classification import (
        Entity,
        Tagging,
        TokenClassificationProcessor,
    )
    from fastnn_client.processors.tokenized import TokenizedProcessor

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
    "_shared.base": ("Processor", "Verdict"),
    "_shared.batches": ("Batch", "Row"),
    "_shared.classification": ("Classification",),
    "embedding": ("Embedding", "EmbeddingProcessor"),
    "image_classification": ("ImageClassificationProcessor",),
    "object_detection": ("Detection", "Detections", "ObjectDetectionProcessor"),
    "question_answering": ("Answer", "QuestionAnsweringProcessor", "Span"),
    "text_classification": ("TextClassificationProcessor",),
    "token_classification": ("Entity", "Tagging", "TokenClassificationProcessor"),
    "text_generation": ("TextGenerationProcessor",),
    "text_to_speech": ("TextToSpeechProcessor",),
    "language_modeling": ("LanguageModelingProcessor", "Likelihood"),
    "speech_recognition": ("SpeechRecognitionProcessor", "Transcript"),
    "tokenized": ("TokenizedProcessor",),
}


def _find(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _find

"""Processors turn datasets into torch batches, and a model's outputs into answers."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastnn_client._values import tasks
from fastnn_client._values.errors import InputError
from fastnn_client.processors.base import Processor, Verdict
from fastnn_client.processors.batches import Batch, Row
from fastnn_client.processors.classification import Classification

if TYPE_CHECKING:
    from fastnn_client.processors.embedding import Embedding, EmbeddingProcessor
    from fastnn_client.processors.image_classification import ImageClassificationProcessor
    from fastnn_client.processors.object_detection import (
        Detection,
        Detections,
        ObjectDetectionProcessor,
    )
    from fastnn_client.processors.question_answering import Answer, QuestionAnsweringProcessor, Span
    from fastnn_client.processors.text_classification import TextClassificationProcessor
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
    "ObjectDetectionProcessor",
    "Processor",
    "QuestionAnsweringProcessor",
    "Row",
    "Span",
    "Tagging",
    "TextClassificationProcessor",
    "TokenClassificationProcessor",
    "TokenizedProcessor",
    "Verdict",
    "load_processor",
]

# Imported on first use, so that a text task does not pay for the image libraries.
_MODULES = {
    "embedding": ("Embedding", "EmbeddingProcessor"),
    "image_classification": ("ImageClassificationProcessor",),
    "object_detection": ("Detection", "Detections", "ObjectDetectionProcessor"),
    "question_answering": ("Answer", "QuestionAnsweringProcessor", "Span"),
    "text_classification": ("TextClassificationProcessor",),
    "token_classification": ("Entity", "Tagging", "TokenClassificationProcessor"),
    "tokenized": ("TokenizedProcessor",),
}


def _find(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _find


def load_processor(task: str, checkpoint: str | os.PathLike[str], **options: Any) -> Processor[Any]:
    """Build the processor for a task that is known by its name.

    Args:
        task: `question-answering`, `text-classification`, `token-classification`, `embedding`,
            `image-classification` or `object-detection`.
        checkpoint: A Hub id or a checkpoint folder.
        **options: As for that processor's `from_pretrained`.
    """
    if task not in tasks.TASKS:
        raise InputError(f"unknown task {task!r}; the tasks are {', '.join(tasks.TASKS)}")
    return _class_for(task).from_pretrained(checkpoint, **options)


def _class_for(task: str) -> type[Processor[Any]]:
    processor: type[Processor[Any]] = _find(f"{task.title().replace('-', '')}Processor")
    return processor

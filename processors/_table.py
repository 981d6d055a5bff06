"""The table of tasks. It holds only names, so reading it loads no torch."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastnn_client import InputError

if TYPE_CHECKING:
    from fastnn_client.processors.base import Processor

TASKS = {
    "question-answering": "text.question_answering:QuestionAnsweringProcessor",
    "text-classification": "text.classification:TextClassificationProcessor",
    "token-classification": "text.tagging:TokenClassificationProcessor",
    "embedding": "text.embedding:EmbeddingProcessor",
    "retrieval": "text.retrieval:RetrievalProcessor",
    "reranking": "text.reranking:RerankingProcessor",
    "image-classification": "vision.classification:ImageClassificationProcessor",
    "object-detection": "vision.detection:ObjectDetectionProcessor",
    "text-generation": "text.generation:TextGenerationProcessor",
    "language-modeling": "text.language_modeling:LanguageModelingProcessor",
    "speech-recognition": "audio.recognition:SpeechRecognitionProcessor",
    "text-to-speech": "audio.synthesis:TextToSpeechProcessor",
}
# The tasks that run on the export of another.
EXPORTED_AS = {"retrieval": "embedding", "reranking": "text-classification"}


def check_task(task: str) -> str:
    """Refuse what is neither in the table nor of the form `module:Class`."""
    if task not in TASKS and ":" not in task:
        raise InputError(
            f"unknown task {task!r}; the tasks are {', '.join(TASKS)}, "
            "or a processor of your own as module:Class"
        )
    return task


def processor_class(task: str) -> type[Processor[Any]]:
    """The processor of a task in the table, or the one that `module:Class` names."""
    from fastnn_client.processors.base import Processor

    path = f"{__package__}.{TASKS[task]}" if task in TASKS else check_task(task)
    module_name, _, class_name = path.rpartition(":")
    if task not in TASKS and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # a console script, unlike `python -m`, does not look there
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"task {task!r}: name the module as in an import, such as my_task:MyTask")
    try:
        found = getattr(import_module(module_name), class_name, None)
    except ModuleNotFoundError as error:
        raise InputError(f"task {task!r} cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Processor)):
        raise InputError(f"task {task!r}: {module_name} has no Processor named {class_name!r}")
    return found


def load_processor(task: str, checkpoint: str | os.PathLike[str], **options: Any) -> Processor[Any]:
    """Build the processor for a task that is known by its name.

    Args:
        task: A task, such as `text-classification`, or a processor's `module:Class`.
        checkpoint: A Hub id or a checkpoint folder.
        **options: As for that processor's `from_pretrained`.
    """
    return processor_class(task).from_pretrained(checkpoint, **options)

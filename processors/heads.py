"""Heads: the kinds of export that serve the tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastnn_client.processors.dummy_inputs import DummyInputs, dummy_tokens
from fastnn_client.processors.losses import transformers_loss


@dataclass(frozen=True)
class CheckpointFacts:
    """What is known of a checkpoint without its weights.

    Attributes:
        architecture: The model's class, such as `BertForQuestionAnswering`.
        config: Its `config.json`.
        has_file: Whether it holds a file of a given name.
    """

    architecture: str
    config: Mapping[str, Any]
    has_file: Callable[[str], bool]


@dataclass(frozen=True)
class RawText:
    """How a server finishes a model's output, for callers that send it raw text.

    Attributes:
        steps: In order: `softmax`, `sigmoid`, `normalize`, `none`, or how many numbers to keep.
        options: The processor's options for that model. A classifier's hold its `labels`.
    """

    steps: Sequence[str | int]
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Head:
    """How a checkpoint is exported and served. Subclass it where the fields are not enough.

    Tasks that name the same head can use each other's exports.

    Attributes:
        name: What an export records as its task: the name of the first task to have this head.
        auto_class: The transformers class that loads it. Empty where the task exports nothing.
        classes: Parts of class names by which a checkpoint is known to be for this task.
        unused_heads: Endings of other class names that can serve, if the user asks, without
            their head.
        outputs: The outputs to keep, of those that the exported module gives.
        max_batch_size: The most rows in one forward pass, unless the user says.
        unused_weights: The prefixes of weights that the checkpoint may lack.
        dummy_inputs: Makes the batch to trace with, from the model and its checkpoint.
    """

    name: str = ""
    auto_class: str = ""
    classes: tuple[str, ...] = ()
    unused_heads: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ("logits",)
    max_batch_size: int = 32
    unused_weights: tuple[str, ...] = ()
    dummy_inputs: Callable[[Any, str | None], DummyInputs] = dummy_tokens

    def suits(self, facts: CheckpointFacts) -> bool:
        """Whether the checkpoint is for this task. It may be for others too."""
        return any(part in facts.architecture for part in self.classes)

    def bundled_model(self, facts: CheckpointFacts) -> str | None:
        """The bundled model that serves the checkpoint in place of an export, if any."""
        return None

    def loader(self, facts: CheckpointFacts) -> tuple[str, dict[str, Any]]:
        """The transformers class that loads the checkpoint, and options for `from_pretrained`."""
        return self.auto_class, {}

    def wrap(self, model: Any, checkpoint: str | None) -> torch.nn.Module:
        """The module to export. It takes the dummy inputs, and gives a mapping with `outputs`.

        `checkpoint` is a folder. The module's `usual_outputs`, if it has any, replace `outputs`.
        """
        module: torch.nn.Module = model
        return module

    def check(self, checkpoint: str, examples: Sequence[Any], results: Sequence[Any]) -> None:
        """Raise if an export's results differ from those of a library other than transformers."""

    def loss(
        self, outputs: Mapping[str, Any], inputs: Mapping[str, Any], config: Any
    ) -> torch.Tensor | None:
        """The local model's loss, from the export's outputs and a batch that holds labels."""
        return transformers_loss(outputs, inputs, config)

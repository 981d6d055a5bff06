"""Text classification, regression and reranking."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from fastnn_client import InputError
from fastnn_client.processors.classification import Classification, Classifier
from fastnn_client.processors.examples import echo_inputs
from fastnn_client.processors.file_columns import (
    CLASS_NAMES,
    TEXT_NAMES,
    CellReader,
    FileColumns,
)
from fastnn_client.processors.heads import Head, RawText
from fastnn_client.processors.labels import (
    CheckpointLabels,
)
from fastnn_client.processors.rows import Columns
from fastnn_client.processors.text.sentence_settings import SentenceSettings
from fastnn_client.processors.text.token_ids import BESIDE_IDS, by_kind
from fastnn_client.processors.text.whole_text import WholeTextProcessor, read_texts, text_cells


class TextClassificationProcessor(WholeTextProcessor[Classification], Classifier):
    """Labels or scores a `text`, alone or with a `text_pair`. Text that is too long is cut.

    An example is a mapping with those keys, a string or a pair. It may hold `input_ids` in place
    of text. To be scored it has a `label`.

    Args:
        tokenizer: A fast tokenizer. A model that takes raw text needs none.
        labels: The names of the model's labels, by id.
        problem_type: As in transformers: `single_label_classification`,
            `multi_label_classification` or `regression`. Left out, a model with one label is a
            regression, as a reranker is.
        threshold: The probability above which a label of a multi-label model applies.
        activation: `softmax`, `sigmoid` or `none`. Left out, a cross-encoder's own, else the one
            for `problem_type`, unless the model gives probabilities already.
        max_length: The most tokens in a row. Left out, the model's limit.
        pad_widths: Pad to the least of these widths, so that Triton can join requests.
    """

    task = "text-classification"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"text": TEXT_NAMES, "text_pair": ""},
        label=CLASS_NAMES,
        optional=("text_pair",),
        instead={"input_ids": "input_ids"},
        extras=BESIDE_IDS,
    )
    head = Head(
        name=task,
        auto_class="AutoModelForSequenceClassification",
        classes=("ForSequenceClassification",),
    )

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        labels: Sequence[str] | Mapping[int, str],
        problem_type: str | None = None,
        threshold: float = 0.5,
        activation: str | None = None,
        max_length: int | None = None,
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        self.set_labels(labels, problem_type, threshold, activation)

    @classmethod
    def saved_options(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        saved = SentenceSettings.of(checkpoint)
        settings = {
            "labels": CheckpointLabels(config.id2label),
            "problem_type": getattr(config, "problem_type", None),
            "max_length": saved.max_length(config),
        }
        if "activation" not in options:
            settings["activation"] = _cross_encoder_activation(saved, config)
        return settings

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        if fitted.served_model and fitted.served_model.record.options:
            fitted.activation = "none"  # an export that takes raw text has applied its own
        return fitted

    def raw_text(self, output: str) -> RawText:
        """For `export_model(with_tokenizer=True)`."""
        usual = {"regression": "none", "multi_label_classification": "sigmoid"}
        saved = self.served_model.config if self.served_model else {}
        options = {"labels": self.labels.names, "problem_type": saved.get("problem_type")}
        return RawText([self.activation or usual.get(self.problem_type, "softmax")], options)

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example = text_cells(cells)
        if "label" in cells:
            example["label"] = reader.labels(cells["label"])
        return example

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        return by_kind(
            examples, self.encode_ids, lambda own: self.encode_texts(list(map(read_texts, own)))
        )

    def prediction_fields(self, example: Any, result: Classification) -> dict[str, Any]:
        inputs = echo_inputs(example, "text", "text_pair")
        return inputs | super().prediction_fields(example, result)


def _cross_encoder_activation(saved: SentenceSettings, config: Any) -> str | None:
    """sentence-transformers has saved it in three places over the years."""
    path = (
        saved.model.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    way_out = "To go without it, give the option activation: softmax, sigmoid or none"
    saved.require_known(way_out)
    if prompt := saved.model.get("default_prompt_name"):
        raise InputError(f"the cross-encoder's prompt {prompt!r} is not supported. {way_out}")
    if path is None:
        return None
    known = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
    if not (path.startswith("torch.") and (name := path.rpartition(".")[2]) in known):
        raise InputError(f"the cross-encoder's activation {path} is not supported. {way_out}")
    return known[name]

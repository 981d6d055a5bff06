"""Text generation, scored against references."""

import json
import os
import re
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from string import Formatter
from typing import Any

import numpy as np
from typing_extensions import Self, Unpack

from fastnn_client import Completion, InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.generated_text import GeneratedTextScores, matches_exactly
from fastnn_client.processors.base import Processor
from fastnn_client.processors.cells import exact_text, shown, written_list
from fastnn_client.processors.examples import MissingKey, echo_inputs, require, require_text
from fastnn_client.processors.file_columns import CellReader, FileColumns, doubt_about
from fastnn_client.processors.heads import CheckpointFacts, Head
from fastnn_client.processors.outputs import split_outputs
from fastnn_client.processors.rows import Row
from fastnn_client.processors.scoring import RunFigures, Verdict
from fastnn_client.processors.streams import (
    GenerateOptions,
    Prompt,
    greedy_defaults,
    is_url,
    load_templater,
    sampling_options,
)

_MAX_TOKENS = 256


class _BundledHead(Head):
    def suits(self, facts: CheckpointFacts) -> bool:
        listens = facts.config.keys() & {"num_mel_bins", "audio_config", "input_feat_per_channel"}
        return super().suits(facts) and not listens and not facts.has_file("modules.json")

    def bundled_model(self, facts: CheckpointFacts) -> str:
        return "vlm" if "vision_config" in facts.config else "llm"


class TextGenerationProcessor(Processor[Completion]):
    """Sends a `prompt` or chat `messages`, with an optional `image`, through `generate`.

    An example is a prompt, or a mapping with those keys. To be scored it has a `reference`, one
    text or several. A last message from the assistant is not sent, and serves as the reference.

    Args:
        template: Makes the prompt from the example's columns, as in `"Translate: {english}"`.
        chat: Send each prompt as a user's message, in the model's chat template.
        bleu_tokenizer: sacrebleu's name for how BLEU splits words, such as `zh` for Chinese. Left
            out, it follows the script of the references.
        **options: The keywords of `generate`. Unless they say otherwise, nothing is sampled,
            and an answer stops after 256 tokens.
    """

    task = "text-generation"
    side_effect_free = True
    bare_key = "prompt"
    single_row = True
    sent_as = "generate"
    shown_options = ("template", "bleu_tokenizer", "stop", "tokenizer", "image_format")
    file_columns = FileColumns(
        inputs={
            "prompt": "prompt question instruction query input source src text sentence",
            "messages": "messages conversation chat",
            "image": "image img image_path image_url",
        },
        label="reference references answer answers target tgt completion response output "
        "translation summary caption label",
        label_role="reference",
        optional=("prompt", "messages", "image", "label"),
        whole_row=True,
        keep_spaces=True,
    )
    head = _BundledHead(
        name=task,
        classes=("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MarianMTModel"),
    )

    def __init__(
        self,
        *,
        template: str | None = None,
        chat: bool = False,
        bleu_tokenizer: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> None:
        self._stops: list[str] = sampling_options(options).get("stop", [])
        self._template_has_fields = template is not None and bool(_fields_of(template))
        for text in (template or "", *self._stops):
            if re.search(r"\\n(?![a-z])", text) and "\n" not in text:  # LaTeX has \nabla
                raise InputError(
                    f"{shown(text)} holds a backslash and an n, not a line break: in bash, "
                    "write $'...\\n'"
                )
        self.template, self.chat, self.bleu_tokenizer = template, chat, bleu_tokenizer
        self.options: dict[str, Any] = dict(options)
        self._defaults: dict[str, Any] = {}

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Build the processor with a checkpoint's chat template, which only messages need."""
        name = os.fspath(checkpoint)
        tokenizer = load_templater(name, trust_remote_code=True) if trust_remote_code else name
        return cls(**{"tokenizer": tokenizer, **options})

    @classmethod
    def from_client(
        cls, client: Any, *, checkpoint: str | os.PathLike[str] | None = None, **options: Any
    ) -> Self:
        """Build the processor for a served model, which need record no checkpoint."""
        trusted = options.pop("trust_remote_code", False)
        if not checkpoint:
            return cls(**options).for_model(client)
        made = cls.from_pretrained(checkpoint, trust_remote_code=trusted, **options)
        return made.for_model(client)

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example = {role: cells[role] for role in ("prompt", "messages", "row") if role in cells}
        if (messages := example.get("messages")) and isinstance(messages, str):
            try:
                example["messages"] = json.loads(messages)
            except (ValueError, RecursionError):
                raise InputError(f"the messages should be JSON, not {shown(messages)}") from None
        if image := cells.get("image"):
            example["image"] = image if is_url(image) else reader.file(image, "image")
        if "label" in cells:
            example["reference"] = _read_references(cells["label"], reader)
        return example

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        spec = fitted.served_model.spec
        # The bundled models never sample unasked, and follow a checkpoint's beams and length.
        follows_checkpoint = spec.parameters.get("fastnn_decoding") == "checkpoint"
        fitted._defaults = (
            {} if follows_checkpoint else greedy_defaults(spec, self.options, _MAX_TOKENS)
        )
        return fitted

    def encode(self, example: Mapping[str, Any]) -> Row:
        image = {} if example.get("image") is None else {"image": example["image"]}
        keywords = {**self.options, **self._defaults, "prompt": self._prompt(example), **image}
        return Row(keywords)

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Completion]:
        return list(map(self._completion, split_outputs(outputs, len(rows)), rows))

    def _completion(self, fields: Mapping[str, Any], row: Row) -> Completion:
        done, most = Completion(**fields), row.get("max_tokens")
        # TensorRT-LLM keeps a stop string in the text, and its ensemble gives no finish reason.
        ends = [done.text.index(stop) for stop in self._stops if stop in done.text]
        if ends:
            done.text, done.finish_reason = done.text[: min(ends)], "stop"
        elif done.finish_reason is None and most and done.completion_tokens is not None:
            done.finish_reason = "length" if done.completion_tokens >= most else "stop"
        return done

    def target(self, example: Mapping[str, Any]) -> list[str]:
        reference = example.get("reference")
        if reference is None and not self.template:
            reference = _without_answer(example.get("messages") or example.get("prompt"))[1]
        if reference is None:
            raise MissingKey(
                "it has no 'reference' to score against; in a file, name its column with "
                "--label-column"
            )
        several = reference if isinstance(reference, list | tuple) else [reference]
        if not several:
            raise InputError("its list of references is empty")
        return [exact_text(text, "reference").strip() for text in several]

    def default_metrics(self) -> dict[str, Metric]:
        return {"text": GeneratedTextScores(self.bleu_tokenizer)}

    def metric_inputs(
        self, results: Sequence[Completion], targets: Sequence[Any]
    ) -> tuple[list[str], list[Any]]:
        return [result.text.strip() for result in results], list(targets)

    def judge(self, example: Any, result: Completion, target: Sequence[str]) -> Verdict:
        text, prompt = result.text.strip(), self._prompt(example)
        # chrF ignores spaces, so it can be perfect for a text that is no exact match.
        distance = max(1 - self._scorer.sentence_chrf(text, target) / 100, 1e-6)
        return Verdict(
            input=prompt if isinstance(prompt, str) else str(prompt[-1]["content"]),
            expected=" | ".join(target),
            predicted=text,
            error=0.0 if matches_exactly(text, target) else distance,
        )

    def same_prediction(self, first: Completion, second: Completion) -> bool:
        return first.text.strip() == second.text.strip()

    def run_figures(self) -> RunFigures:
        return _TokenFigures()

    def prediction_fields(self, example: Any, result: Completion) -> dict[str, Any]:
        return echo_inputs(example, "image") | {
            "prompt": self._prompt(example),
            "text": result.text,
            "finish_reason": result.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.completion_tokens,
        }

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Completion:
        return Completion(require_text(fields, "text"), fields.get("finish_reason"))

    @cached_property
    def _scorer(self) -> GeneratedTextScores:
        return GeneratedTextScores()

    def _prompt(self, example: Mapping[str, Any]) -> Prompt:
        if self.template is not None:
            prompt = self._fill(self.template, example)
        elif "row" in example and not example.keys() & {"prompt", "messages"}:
            raise InputError(
                f"it has no prompt among its columns ({', '.join(map(str, example['row']))}): "
                "name one with --text-column, or give --option template='... {COLUMN} ...'"
            )
        elif doubt := doubt_about(example, "prompt"):
            raise InputError(f"{doubt}, or give --option template='... {{COLUMN}} ...'")
        else:
            prompt = example.get("messages") or require(example, "prompt")
        if isinstance(prompt, list | tuple):
            return _without_answer(_checked_messages(prompt))[0]
        text = exact_text(prompt, "prompt")
        return [{"role": "user", "content": text}] if self.chat else text

    def _fill(self, template: str, example: Mapping[str, Any]) -> str:
        if not self._template_has_fields and example.get("image") is None:
            raise InputError(
                "the template names no column, so every prompt would be the same: "
                "write a column's name in single braces, as {text}"
            )
        columns = {**example, **example.get("row", {})}
        try:
            return template.format_map({k: v for k, v in columns.items() if v is not None})
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            known = [str(k) for k, v in example.get("row", example).items() if v is not None]
            problem = f"has no {error}" if isinstance(error, LookupError) else f"fails ({error})"
            raise InputError(
                f"the example {problem} for the template; it has: {', '.join(known)}"
            ) from None


class _TokenFigures:
    """A figure that the model does not give is left out."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._first_pieces = array("f")

    def update(self, results: Sequence[Completion], /) -> None:
        for done in results:
            if done.prompt_tokens is not None:
                self._totals["prompt_tokens"] += done.prompt_tokens
            if done.completion_tokens is not None:
                self._totals["completion_tokens"] += done.completion_tokens
            if done.finish_reason is not None:
                self._totals["cut_by_max_tokens"] += done.finish_reason == "length"
            if done.time_to_first_piece is not None:
                self._first_pieces.append(done.time_to_first_piece)

    def compute(self, seconds: float, /) -> dict[str, float]:
        figures: dict[str, float] = dict(self._totals)
        if self._first_pieces:
            middle, high = 1000 * np.percentile(self._first_pieces, [50, 99])
            figures |= {"first_piece_p50_ms": float(middle), "first_piece_p99_ms": float(high)}
        return figures


def _fields_of(template: str) -> list[str]:
    try:
        return [field for _, field, _, _ in Formatter().parse(template) if field is not None]
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the template {shown(template)} is not valid: {error}. "
            "Write a column as {name}, and a brace itself twice"
        ) from None


def _read_references(cell: Any, reader: CellReader) -> Any:
    """In a table, several references are a written list of texts. `[1, 2]` is one reference."""
    if isinstance(cell, str) and not reader.typed and cell.lstrip().startswith(('["', "['")):
        return written_list(cell.strip()) or cell
    return cell


def _checked_messages(messages: Sequence[Any]) -> Sequence[Any]:
    if not messages or not all(
        isinstance(message, Mapping) and {"role", "content"} <= message.keys()
        for message in messages
    ):
        raise InputError(f"each message needs a role and a content, and it has {shown(messages)}")
    return messages


def _without_answer(prompt: Any) -> tuple[Any, Any]:
    """Messages without a last one from the assistant, and what that one says."""
    is_chat = isinstance(prompt, list | tuple) and len(_checked_messages(prompt)) > 1
    if is_chat and prompt[-1]["role"] == "assistant":
        return prompt[:-1], prompt[-1]["content"]
    return prompt, None

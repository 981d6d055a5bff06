"""Extractive question answering."""

import ast
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastnn_client._values.errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.squad import SquadScores, answer_f1
from fastnn_client.processors._shared.base import Verdict
from fastnn_client.processors._shared.batches import Row, find_output
from fastnn_client.processors._shared.cells import (
    clean_text,
    exact_text,
    shown,
    written_list,
)
from fastnn_client.processors._shared.checkpoints import token_limit
from fastnn_client.processors._shared.example_errors import echo_inputs, require, require_text
from fastnn_client.processors._shared.export_recipe import ExportRecipe
from fastnn_client.processors._shared.file_columns import (
    CellReader,
    FileColumns,
)
from fastnn_client.processors._shared.text import TextProcessor, check_overlap, trim

_log = logging.getLogger(__name__)

_USUAL_LENGTH = 384  # what SQuAD checkpoints are trained and scored with
_NO_ANSWER = "(no answer)"


@dataclass(frozen=True)
class Span:
    """A piece of the context.

    Attributes:
        text: `context[start:end]`. It is empty for "no answer".
        start: Its first character.
        end: One past its last character.
        score: Its probability among all the spans that could have been chosen.
    """

    text: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Answer(Span):
    """The best span.

    Attributes:
        n_best: The likeliest spans, this one first.
    """

    n_best: tuple[Span, ...]


@dataclass(frozen=True)
class _Window:
    context: str
    offsets: NDArray[np.int64]  # of all the context's tokens
    covers: range  # which of those the window holds
    position: int  # where they begin in the row


class QuestionAnsweringProcessor(TextProcessor[Answer]):
    """Finds the answer to a `question` in a `context` of any length.

    An example is a mapping with those two keys, or a pair. To be scored it also has `answers`.

    Args:
        tokenizer: A fast tokenizer.
        max_length: The tokens in a window: 384, or the model's limit if that is lower.
        overlap: The tokens that neighbouring windows share: 128, or a third of a short window.
        max_answer_length: The most tokens in an answer.
        n_best: How many spans an answer lists.
        allow_no_answer: Let the model answer with an empty text, as in SQuAD 2.
        no_answer_threshold: By how much the logits of "no answer" must beat the best span's.
    """

    task = "question-answering"
    file_columns = FileColumns(
        inputs={"question": "question query", "context": "context passage paragraph document text"},
        label="answers answer answer_text label",
        empty_label_counts=True,
        layouts=("squad",),
    )
    export_recipe = ExportRecipe(
        auto_class="AutoModelForQuestionAnswering",
        heads=("ForQuestionAnswering",),
        outputs=("start_logits", "end_logits"),
    )

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        overlap: int | None = None,
        max_answer_length: int = 30,
        n_best: int = 5,
        allow_no_answer: bool = False,
        no_answer_threshold: float = 0.0,
    ) -> None:
        super().__init__(tokenizer, max_length=max_length)
        if max_length is None:
            self.max_length = min(_USUAL_LENGTH, token_limit(tokenizer) or _USUAL_LENGTH)
        if min(max_answer_length, n_best) < 1:
            raise InputError("max_answer_length and n_best must each be at least 1")
        self.overlap = check_overlap(overlap, self.max_length)
        self.max_answer_length = max_answer_length
        self.n_best = n_best
        self.allow_no_answer = allow_no_answer
        self.no_answer_threshold = no_answer_threshold
        self._cls_id = tokenizer.cls_token_id
        self._warned = False

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        example: dict[str, Any] = {
            "question": clean_text(cells["question"], "question"),
            "context": exact_text(cells["context"], "context"),
        }
        if "label" in cells:
            label = cells["label"] if reader.typed else _written_answers(cells["label"])
            texts = _answer_texts([] if label == "" else label)
            example["answers"] = [exact_text(text, "answer") for text in texts]
        return example

    @classmethod
    def options_for(cls, examples: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        # SQuAD 2 is told from SQuAD 1 by its questions without an answer.
        unanswerable = any(example.get("answers") == [] for example in examples)
        return {"allow_no_answer": True} if unanswerable else {}

    def encode(self, example: Mapping[str, Any]) -> list[Row]:
        context = require_text(example, "context")
        tokens = self._tokenize(require_text(example, "question").strip(), context)
        asked, given = tokens.parts
        room = self.max_length - tokens.special
        question = range(min(len(asked), max(room // 2, room - len(given))))
        cut = len(asked) - len(question)
        offsets, position = tokens.offsets(1), max(given.start - cut, 0)
        return [
            self._row(
                tokens, question, own, context=_Window(context, offsets, own, position), cut=cut > 0
            )
            for own in self._windows(len(given), max(room - len(question), 1), self.overlap)
        ]

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> Answer:
        first: _Window = rows[0].context
        longest = min(self.max_answer_length, self.max_length)
        # logits[i, n] is for context tokens i to i + n, in the window that rates them best.
        logits = np.full((len(first.offsets), longest), -np.inf)
        nothing = np.inf
        for output, row in zip(outputs, rows, strict=True):
            starts = self._per_token(find_output(output, "start_logits"), row, rank=1)
            ends = self._per_token(find_output(output, "end_logits"), row, rank=1)
            cls = int(np.argmax(row["input_ids"] == self._cls_id))
            nothing = min(nothing, float(starts[cls] + ends[cls]))
            window: _Window = row.context
            inside = slice(window.position, window.position + len(window.covers))
            padded = np.concatenate([ends[inside], np.full(longest, -np.inf)])
            own = logits[window.covers.start : window.covers.stop]
            spans = starts[inside, None] + sliding_window_view(padded, longest)[:-1]
            np.maximum(own, spans, out=own)
        nothing = nothing - self.no_answer_threshold if self.allow_no_answer else -np.inf
        best = self._rank(np.append(logits, nothing), first, longest)
        return Answer(best[0].text, best[0].start, best[0].end, best[0].score, best)

    def _rank(self, logits: NDArray[np.float64], window: _Window, width: int) -> tuple[Span, ...]:
        """The likeliest distinct spans. The last of `logits` is for "no answer"."""
        if logits.max() == -np.inf:
            return (Span("", 0, 0, 0.0),)
        if logits.max() == np.inf:
            raise InputError("the model gave infinite logits for it")
        weights = np.exp(logits - logits.max())
        total = weights.sum()
        # Some to spare, as different tokens can cover the same characters.
        spare = min(4 * self.n_best, len(logits))
        top = np.sort(np.argpartition(-logits, spare - 1)[:spare])
        found: dict[tuple[int, int], Span] = {}
        for place in top[np.argsort(-logits[top], kind="stable")].tolist():
            if logits[place] == -np.inf or len(found) == self.n_best:
                break
            start = end = 0
            if place < len(logits) - 1:
                token, more = divmod(place, width)
                edges = int(window.offsets[token, 0]), int(window.offsets[token + more, 1])
                start, end = trim(window.context, *edges)
                if start == end:
                    continue
            span = Span(window.context[start:end], start, end, float(weights[place] / total))
            found.setdefault((start, end), span)
        return tuple(found.values()) or (Span("", 0, 0, 0.0),)

    def prediction_fields(self, example: Any, result: Answer) -> dict[str, Any]:
        span = {"score": result.score, "start": result.start, "end": result.end}
        return {**echo_inputs(example, "question"), "answer": result.text, **span}

    def target(self, example: Mapping[str, Any]) -> list[str]:
        texts = _answer_texts(require(example, "answers"))
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"'answers' must be a list of strings, not {example['answers']!r:.80}")
        if not (texts or self.allow_no_answer or self._warned):
            self._warned = True
            _log.warning(
                "Some questions have no answer, but the model must give one. "
                "For a SQuAD 2 model, allow it none (allow_no_answer)."
            )
        return list(map(str, texts))

    def default_metrics(self) -> dict[str, Metric]:
        return {"squad": SquadScores()}

    def metric_inputs(self, results: Sequence[Answer], targets: Sequence[Any]) -> tuple[Any, Any]:
        return [result.text for result in results], list(targets)

    def judge(self, example: Mapping[str, Any], result: Answer, target: Any) -> Verdict:
        expected = " | ".join(dict.fromkeys(target)) or _NO_ANSWER
        error = float(1 - answer_f1(result.text, target)) * (1 + result.score) / 2
        return Verdict(example["question"], expected, result.text or _NO_ANSWER, error)

    def same_prediction(self, first: Answer, second: Answer) -> bool:
        return (first.start, first.end) == (second.start, second.end)

    def as_example(self, example: Any) -> Any:
        if isinstance(example, tuple | list) and len(example) == 2:
            return {"question": example[0], "context": example[1]}
        return super().as_example(example)


def _answer_texts(answers: Any) -> list[Any]:
    """The answers of SQuAD's JSON, of its Hugging Face form, of a list or of one text."""
    if isinstance(answers, Mapping):
        answers = answers.get("text")
    listed = answers if isinstance(answers, list | tuple | np.ndarray) else [answers]
    return [item.get("text") if isinstance(item, Mapping) else item for item in listed]


def _written_answers(cell: str) -> Any:
    if cell.startswith(("{'", '{"', "[{")):
        try:
            return ast.literal_eval(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(f"cannot read the answers {shown(cell)}; write them as JSON") from None
    answers = written_list(cell)
    return cell if answers is None else answers

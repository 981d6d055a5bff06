"""Extractive question answering."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastnn_client import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.squad import SquadScores, answer_f1
from fastnn_client.processors.cells import clean_text, exact_text, shown, written_list
from fastnn_client.processors.checkpoints import token_limit
from fastnn_client.processors.examples import echo_inputs, require, require_text
from fastnn_client.processors.file_columns import CellReader, FileColumns
from fastnn_client.processors.heads import Head
from fastnn_client.processors.labels import require_score
from fastnn_client.processors.outputs import find_output, outputs_named
from fastnn_client.processors.rows import Columns, Row, Rows
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.text.base import (
    TextProcessor,
    check_overlap,
    refuse_raw_text_model,
    trim,
)
from fastnn_client.processors.text.tokenizing import flattened, place_of

if TYPE_CHECKING:
    from typing_extensions import Self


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


class _Window(NamedTuple):
    context: str
    offsets: NDArray[np.int64]  # of all the context's tokens
    covers: range  # which of those the window holds
    position: int  # where they begin in the row
    no_answer: int  # the place in the row of the token that stands for that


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
        pad_widths: Pad to the least of these widths, so that Triton can join requests.
    """

    task = "question-answering"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"question": "question query", "context": "context passage paragraph document text"},
        label="answers answer answer_text label",
        empty_label_counts=True,
        keep_spaces=True,  # offsets index the text as the file has it
        layouts=("squad",),
    )
    head = Head(
        name=task,
        auto_class="AutoModelForQuestionAnswering",
        classes=("ForQuestionAnswering",),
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
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        if max_length is None:
            self.max_length = min(_USUAL_LENGTH, token_limit(tokenizer) or _USUAL_LENGTH)
        if min(max_answer_length, n_best) < 1:
            raise InputError("max_answer_length and n_best must each be at least 1")
        self.overlap = check_overlap(overlap, self.max_length)
        self.max_answer_length = max_answer_length
        self.n_best = n_best
        self.allow_no_answer = allow_no_answer
        self.no_answer_threshold = no_answer_threshold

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
        unanswerable = any(
            example.get("answers") is not None and not _answer_texts(example["answers"])
            for example in examples
        )
        return {"allow_no_answer": True} if unanswerable else {}

    def for_model(self, client: Any) -> Self:
        refuse_raw_text_model(fitted := super().for_model(client))
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        pairs = [
            (require_text(e, "question").strip(), require_text(e, "context")) for e in examples
        ]
        encodings, pieces, windows, truncated, counts = [], [], [], [], []
        for (_, context), whole in zip(
            pairs, self.batch_tokenizer.whole(pairs, offsets=True), strict=True
        ):
            asked, given = place_of(whole, 0), place_of(whole, 1)
            room = self.max_length - (len(whole) - len(asked) - len(given))
            lost = asked[max(room // 2, room - len(given)) :]
            before = (
                [range(lost.start), range(lost.stop, given.start)] if lost else [range(given.start)]
            )
            after, position = range(given.stop, len(whole)), given.start - len(lost)
            offsets = flattened(whole.offsets[given.start : given.stop])[0].reshape(-1, 2)
            # Most tokenizers put that token first, and XLNet's last.
            is_last = (
                self.allow_no_answer and after and whole.ids[-1] == self.tokenizer.cls_token_id
            )
            own = list(
                self.windows(len(given), max(room - len(asked) + len(lost), 1), self.overlap)
            )
            for covers in own:
                encodings.append(whole)
                pieces.append([*before, given[covers.start : covers.stop], after])
                windows.append(_Window(context, offsets, covers, position, -1 if is_last else 0))
            truncated += [bool(lost)] * len(own)
            counts.append(len(own))
        inputs, lengths = self.cut_rows(encodings, pieces), [sum(map(len, own)) for own in pieces]
        return Columns(inputs, lengths, contexts=windows, truncated=truncated, counts=counts)

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        return outputs_named(available, "start_logits", "end_logits")

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Any]:
        """Each row's start and end logits, without its padding."""
        starts, places = self.per_token(find_output(outputs, "start_logits"), rows, rank=1)
        ends, end_places = self.per_token(find_output(outputs, "end_logits"), rows, rank=1)
        return [(starts[i, places[i]], ends[i, end_places[i]]) for i in range(len(rows))]

    def join_rows(self, parts: Sequence[Any], rows: Sequence[Row]) -> Answer:
        windows: list[_Window] = Rows.of(rows).contexts
        first = windows[0]
        longest = min(self.max_answer_length, self.max_length)
        # spans[i, n] is for context tokens i to i + n, in the window that rates them best.
        logits = np.full(len(first.offsets) * longest + 1, -np.inf, np.float32)
        spans, nothing = logits[:-1].reshape(-1, longest), np.inf
        for (starts, ends), (_, _, covers, position, cls) in zip(parts, windows, strict=True):
            if self.allow_no_answer:
                nothing = min(nothing, float(starts[cls] + ends[cls]))
            inside = slice(position, position + len(covers))
            own = spans[covers.start : covers.stop]
            np.maximum(own, starts[inside, None] + _following(ends[inside], longest), out=own)
        if self.allow_no_answer:
            logits[-1] = nothing - self.no_answer_threshold
        best = self._rank(logits, first, longest)
        return Answer(best[0].text, best[0].start, best[0].end, best[0].score, best)

    def _rank(self, logits: NDArray[np.float32], window: _Window, width: int) -> tuple[Span, ...]:
        """The likeliest distinct spans. The last of `logits` is for "no answer"."""
        highest = float(logits.max())
        if highest == -np.inf:
            return (Span("", 0, 0, 0.0),)
        if not math.isfinite(highest):
            raise InputError("the model gave infinite logits for it")
        total = float(np.exp(logits - highest).sum())
        # Some to spare, as different tokens can cover the same characters.
        spare = min(4 * self.n_best, len(logits))
        negated = -logits
        top = np.argpartition(negated, spare - 1)[:spare]
        found: dict[tuple[int, int], Span] = {}
        context, offset = window.context, window.offsets.item
        for negative, place in sorted(zip(negated[top].tolist(), top.tolist(), strict=True)):
            if negative == np.inf or len(found) == self.n_best:
                break
            start = end = 0
            if place < len(logits) - 1:
                token, more = divmod(place, width)
                start, end = trim(context, offset(token, 0), offset(token + more, 1))
                if start == end:
                    continue
            if (start, end) not in found:
                score = math.exp(-negative - highest) / total
                found[start, end] = Span(context[start:end], start, end, score)
        return tuple(found.values()) or (Span("", 0, 0, 0.0),)

    def prediction_fields(self, example: Any, result: Answer) -> dict[str, Any]:
        span = {"score": result.score, "start": result.start, "end": result.end}
        return {**echo_inputs(example, "question"), "answer": result.text, **span}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Answer:
        text, context = require_text(fields, "answer"), require_text(example, "context")
        start, end, score = (
            require_score(require(fields, key)) for key in ("start", "end", "score")
        )
        span = Span(text, int(start), int(end), score)
        if context[span.start : span.end] != text:
            raise InputError(f"its answer {text!r:.80} is not at that place in this context")
        return Answer(text, span.start, span.end, score, (span,))

    def target(self, example: Mapping[str, Any]) -> list[str]:
        texts = _answer_texts(require(example, "answers"))
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"'answers' must be a list of strings, not {example['answers']!r:.80}")
        if not (texts or self.allow_no_answer or "allow_no_answer" in self.options_given):
            raise InputError(
                "it has no answer. Say whether the model may give none, as in SQuAD 2, with the "
                "option allow_no_answer"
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

    def distance(self, first: Answer, second: Answer) -> float:
        return abs(first.score - second.score)

    def as_example(self, example: Any) -> Any:
        if isinstance(example, tuple | list) and len(example) == 2:
            return {"question": example[0], "context": example[1]}
        return super().as_example(example)


def _following(values: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """A view whose row i is `values[i : i + width]`, filled up with minus infinity."""
    padded = np.full(len(values) + width, -np.inf, np.float32)
    padded[: len(values)] = values
    return np.ndarray((len(values), width), np.float32, padded, strides=padded.strides * 2)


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

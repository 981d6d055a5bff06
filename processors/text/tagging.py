"""Token tagging, such as named entities."""

from __future__ import annotations

import os
import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn_client import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import IGNORED
from fastnn_client.metrics.entities import OUTSIDE, EntityScores, find_entities, split_tag
from fastnn_client.processors.cells import as_list, clean_text, exact_text, written_list
from fastnn_client.processors.examples import (
    at_source,
    echo_inputs,
    require,
    require_text,
)
from fastnn_client.processors.file_columns import TEXT_NAMES, CellReader, FileColumns
from fastnn_client.processors.heads import Head
from fastnn_client.processors.labels import CheckpointLabels, ClassId, Labels, as_number
from fastnn_client.processors.outputs import find_output, outputs_named
from fastnn_client.processors.rows import Columns, Row, Rows
from fastnn_client.processors.scoring import Verdict
from fastnn_client.processors.text.base import (
    TextProcessor,
    check_overlap,
    refuse_raw_text_model,
    trim,
)
from fastnn_client.processors.text.token_ids import (
    BESIDE_IDS,
    by_kind,
    holds_ids,
    read_tokens,
    token_cells,
)
from fastnn_client.processors.text.tokenizing import place_of

if TYPE_CHECKING:
    from typing_extensions import Self

_NO_TOKEN = -1


@dataclass(frozen=True)
class Entity:
    """A run of words of one kind.

    Attributes:
        text: `text[start:end]`. The text of pre-split words is those words joined by spaces.
        label: Its kind, such as `PER`.
        start: Its first character.
        end: One past its last character.
        score: The mean probability of its words' tags.
    """

    text: str
    label: str
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Tagging:
    """A tagger's answer.

    Attributes:
        entities: The entities, in the text's order.
        words: The words as given, or as the tokenizer split the text.
        tags: The model's tag for each word, which is that of the word's first token.
    """

    entities: tuple[Entity, ...]
    words: tuple[str, ...]
    tags: tuple[str, ...]


# Plain tuples, as the garbage collector passes over those while thousands of rows wait.
# A text, its words, where they start, and their first tokens, counted without the special ones:
_Words = tuple[str, tuple[str, ...], tuple[int, ...], tuple[int, ...]]
# Those words, which of the text's tokens a window holds, and where they begin in its row:
_Window = tuple[_Words, range, int]


@dataclass
class _Tokens:
    """An example that came tokenized, in the form of a tokenizer's result."""

    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)


class TokenClassificationProcessor(TextProcessor[Tagging]):
    """Tags the words of a `text`, or pre-split `tokens`, of any length.

    An example is a mapping with one of those keys, a string or a list of words. To be scored it
    has `tokens` and `tags`, as names in any scheme from IO to IOBES, or as the model's ids.
    An example may instead hold `input_ids`, with a tag or -100 for each.

    Args:
        tokenizer: A fast tokenizer.
        labels: The names of the model's tags, by id.
        max_length: The tokens in a window. Left out, the model's limit.
        overlap: The tokens that neighbouring windows share: 128, or a third of a short window.
        pad_widths: Pad to the least of these widths, so that Triton can join requests.
    """

    task = "token-classification"
    side_effect_free = True
    file_columns = FileColumns(
        inputs={"text": f"tokens words {TEXT_NAMES}"},
        label="tags ner_tags ner labels label",
        instead={"input_ids": "input_ids"},
        extras=BESIDE_IDS,
        keep_spaces=True,  # offsets index the text as the file has it
        layouts=("conll",),
    )
    shown_options = ("labels",)
    head = Head(
        name=task, auto_class="AutoModelForTokenClassification", classes=("ForTokenClassification",)
    )

    def __init__(
        self,
        tokenizer: Any,
        *,
        labels: Sequence[str] | Mapping[int, str],
        max_length: int | None = None,
        overlap: int | None = None,
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        self.overlap = check_overlap(overlap, self.max_length)
        self._splits_punctuation = type(tokenizer.backend_tokenizer.model).__name__ == "WordPiece"
        self._use_labels(Labels(labels))

    def _use_labels(self, labels: Labels) -> None:
        self.labels = labels
        kinds = [split_tag(name)[1] for name in labels.names]
        self._kinds = {kind.casefold(): kind for kind in kinds}
        # Tags without any scheme, such as parts of speech, never join words.
        self._joins_words = OUTSIDE in kinds or tuple(kinds) != labels.names
        self._own_tags = {name for name in labels.names if as_number(name) is None}

    @classmethod
    def saved_options(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {"labels": CheckpointLabels(config.id2label)}

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        if "text" not in cells:
            example = token_cells(cells)
            if "label" in cells:
                example["tags"] = list(map(reader.label, as_list(cells["label"], "tags")))
            return example
        text = cells["text"]
        words = written_list(text) if isinstance(text, str) else text
        if isinstance(words, list) and words:
            # A token may be a space, as spaCy makes them.
            tokens = [word if word == " " else clean_text(word, "token") for word in words]
        elif "label" in cells:
            tokens = exact_text(text, "text").split()
        else:
            return {"text": exact_text(text, "text")}
        if (label := cells.get("label")) is None:
            return {"tokens": tokens}
        if isinstance(label, str) and written_list(label) is None:
            label = label.split()
        tags = [reader.label(tag) for tag in as_list(label, "tags")]
        if len(tokens) != len(tags):
            raise InputError(f"there are {len(tokens)} tokens but {len(tags)} tags")
        return {"tokens": tokens, "tags": tags}

    def for_model(self, client: Any) -> Self:
        refuse_raw_text_model(fitted := super().for_model(client))
        assert fitted.served_model
        fitted._use_labels(self.labels.for_model(fitted.served_model))
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        return by_kind(examples, self._encode_ids, self._encode_texts)

    def _encode_texts(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        split = [None if one.get("tokens") is None else _read_words(one) for one in examples]
        texts = [
            require_text(example, "text") if given is None else " ".join(given)
            for example, given in zip(examples, split, strict=True)
        ]
        found = []
        for text, given, one in zip(
            texts, split, self.batch_tokenizer.whole(texts, offsets=True), strict=True
        ):
            inner = place_of(one, 0)
            offsets = one.offsets[inner.start : inner.stop]
            if given is None:
                words = self._find_words(text, offsets, one.word_ids[inner.start : inner.stop])
            else:
                words = _place_words(text, given, offsets)
            found.append((one, inner, len(one), words))
        return self._in_windows(found)

    def _in_windows(self, examples: Sequence[tuple[Any, range, int, _Words]]) -> Columns:
        """From each example's tokens, the place of its text in them, their number and its words."""
        encodings, pieces, windows, counts = [], [], [], []
        for encoding, inner, length, words in examples:
            room = self.max_length - (length - len(inner))
            own = (
                list(self.windows(len(inner), room, self.overlap))
                if len(inner) > room
                else [range(len(inner))]
            )
            counts.append(len(own))
            for covers in own:
                encodings.append(encoding)
                text = inner[covers.start : covers.stop]
                pieces.append([range(inner.start), text, range(inner.stop, length)])
                windows.append((words, covers, inner.start))
        lengths = [sum(map(len, own)) for own in pieces]
        return Columns(self.cut_rows(encodings, pieces), lengths, contexts=windows, counts=counts)

    def _encode_ids(self, examples: Sequence[Mapping[str, Any]]) -> Columns:
        """A word starts at each token that has a tag or, without tags, at every token."""
        found = []
        for example in examples:
            ids, inner, tags = self._own_tokens(example)
            firsts = [i for i in range(len(inner)) if tags is None or not _is_ignored(tags[i])]
            pieces = (inner[start:stop] for start, stop in pairwise([*firsts, len(inner)]))
            words = [
                self.batch_tokenizer.decode(ids[p.start : p.stop], False).strip() for p in pieces
            ]
            placed = " ".join(words), tuple(words), _starts(words), tuple(firsts)
            found.append((_Tokens(ids, [0] * len(ids)), inner, len(ids), placed))
        return self._in_windows(found)

    def _own_tokens(self, example: Mapping[str, Any]) -> tuple[list[int], range, list[Any] | None]:
        """A tokenized example's unpadded ids, the place of its text in them, and its tags."""
        columns, (length,) = read_tokens([example], ["attention_mask"])
        kept = np.flatnonzero(columns.get("attention_mask", np.ones(length)))
        ids = columns["input_ids"][kept].tolist()
        (sample,) = self.batch_tokenizer.whole([self.tokenizer.unk_token or "a"])
        text = place_of(sample, 0)
        inner = range(text.start, len(ids) - len(sample) + text.stop)
        if [ids[: inner.start], ids[inner.stop :]] != [
            sample.ids[: text.start],
            sample.ids[text.stop :],
        ]:
            raise InputError("its 'input_ids' lack the special tokens of the model's tokenizer")
        tags = example.get("tags", example.get("labels"))
        if tags is not None and not (hasattr(tags, "__len__") and len(tags) == length):
            raise InputError(f"it needs a tag, or {IGNORED}, for each of its {length} tokens")
        return ids, inner, None if tags is None else [tags[kept.item(i)] for i in inner]

    def _find_words(self, text: str, offsets: list[tuple[int, int]], word_ids: list[int]) -> _Words:
        words: list[str] = []
        starts, first_tokens, previous, reached = list[int](), [], None, 0
        for token, (start, end) in enumerate(offsets):
            if not (piece := text[start:end]) or piece.strip() != piece:
                start, end = trim(text, start, end)  # noqa: PLW2901
                if not (piece := text[start:end]):
                    continue
            if words and (
                start < reached  # one character in several tokens
                or (word_ids[token] == previous and self._continues_word(text, start))
            ):
                reached = max(end, reached)
                words[-1] = text[starts[-1] : reached]
            else:
                reached = end
                words.append(piece)
                starts.append(start)
                first_tokens.append(token)
            previous = word_ids[token]
        return text, tuple(words), tuple(starts), tuple(first_tokens)

    def _continues_word(self, text: str, start: int) -> bool:
        # SentencePiece's words run from space to space, which would put the comma into "Paris,".
        return self._splits_punctuation or all(
            unicodedata.category(character)[0] in "LMN"
            and not unicodedata.name(character, "").startswith("CJK")
            for character in text[start - 1 : start + 1]
        )

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        return outputs_named(available, "logits")

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Any]:
        """Each token's likeliest tag and its probability, and where the row's text begins."""
        output = find_output(outputs, "logits", or_only=True)
        logits, places = self.per_token(output, rows, rank=2)
        self.labels.check_count(logits.shape[2])
        by_tag = np.ascontiguousarray(logits.transpose(2, 0, 1))  # numpy is slow on a short axis
        scores = 1 / np.exp(by_tag - by_tag.max(0)).sum(0)
        windows = Rows.of(rows).contexts
        rows_of = zip(logits.argmax(2), scores, places, windows, strict=True)
        return [(tags, own, place.start + window[2]) for tags, own, place, window in rows_of]

    def join_rows(self, parts: Sequence[Any], rows: Sequence[Row]) -> Tagging:
        windows: list[_Window] = Rows.of(rows).contexts
        text, words, starts, first_tokens = windows[0][0]
        parts = [(tags[start:].tolist(), own[start:].tolist()) for tags, own, start in parts]
        tag_ids, scores = (
            parts[0] if len(parts) == 1 else _most_central(parts, [one[1] for one in windows])
        )
        names = self.labels.names
        tags = [OUTSIDE if i == _NO_TOKEN else names[tag_ids[i]] for i in first_tokens]
        entities = []
        for kind, first, last in find_entities(self._in_scheme(tags)):
            start, end = starts[first], starts[last - 1] + len(words[last - 1])
            score = sum(map(scores.__getitem__, first_tokens[first:last])) / (last - first)
            entities.append(Entity(text[start:end], kind, start, end, score))
        return Tagging(tuple(entities), words, tuple(tags))

    def _in_scheme(self, tags: Sequence[str]) -> list[str]:
        if self._joins_words:
            return list(tags)
        return [tag if tag == OUTSIDE else f"S-{tag}" for tag in tags]

    def prediction_fields(self, example: Any, result: Tagging) -> dict[str, Any]:
        entities = [dict(vars(entity)) for entity in result.entities]
        tags = {"tags": result.tags} if example.get("text") is None or "tokens" in example else {}
        return {**echo_inputs(example, "text", "tokens"), "entities": entities, **tags}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Tagging:
        words = _read_words(example)
        tags = as_list(require(fields, "tags"), "tags")
        if len(tags) != len(words):
            raise InputError(f"its line has {len(tags)} tags for {len(words)} words")
        # The scores take only the tags. A word without tokens is outside in any scheme.
        read = (tag if tag == OUTSIDE else self._read_tag(tag) for tag in tags)
        return Tagging((), tuple(words), tuple(read))

    def target(self, example: Mapping[str, Any]) -> list[str]:
        if holds_ids(example):
            given = self._own_tokens(example)[2]
            tags = require(example, "tags") if given is None else given
            return [self._read_tag(tag) for tag in tags if not _is_ignored(tag)]
        words, tags = _read_words(example), require(example, "tags")
        if isinstance(tags, str) or not hasattr(tags, "__len__") or len(tags) != len(words):
            raise InputError(f"'tags' must list one tag for each of its {len(words)} words")
        read: list[str] = []
        try:
            for tag in tags:
                read.append(self._read_tag(tag))
        except InputError as error:
            word = f"{words[len(read)]!r:.40}"
            # A file with a line for each word lists those lines under "tag_sources".
            if sources := example.get("tag_sources"):
                raise at_source(error, f"{sources[len(read)]}: {word}") from error
            raise type(error)(f"{word} (word {len(read) + 1}): {error}") from error
        return read

    def _read_tag(self, tag: Any) -> str:
        """The tag with its kind spelt as the model spells it."""
        if type(tag) is ClassId and self.labels.goes_by_name(tag, self._knows):
            tag = tag.name
        if isinstance(tag, str):
            if tag in self._own_tags:
                return tag
            if tag not in self.labels and self._knows(tag):
                prefix, kind = split_tag(tag)
                return f"{prefix}-{self._kinds[kind.casefold()]}"
        return self.labels.names[self.labels.find(tag)]

    def _knows(self, tag: str) -> bool:
        """Whether it is one of the model's tags, in any scheme."""
        kind = split_tag(tag)[1].casefold()
        return tag in self.labels or (
            self._joins_words and kind in self._kinds and as_number(tag) is None
        )

    def default_metrics(self) -> dict[str, Metric]:
        return {"entities": EntityScores()}

    def metric_inputs(self, results: Sequence[Tagging], targets: Sequence[Any]) -> tuple[Any, Any]:
        return [self._in_scheme(r.tags) for r in results], list(map(self._in_scheme, targets))

    def judge(self, example: Any, result: Tagging, target: Any) -> Verdict:
        expected, predicted = (find_entities(self._in_scheme(t)) for t in (target, result.tags))
        shown = [
            "; ".join(f"{' '.join(result.words[a:b])} ({kind})" for kind, a, b in entities)
            for entities in (expected, predicted)
        ]
        pairs = zip(target, result.tags, strict=True)
        kinds = [(split_tag(wanted)[1], split_tag(got)[1]) for wanted, got in pairs]
        error = len(set(expected) ^ set(predicted))
        return Verdict(" ".join(result.words), shown[0], shown[1], error, kinds)

    def same_prediction(self, first: Tagging, second: Tagging) -> bool:
        return first.tags == second.tags

    def as_example(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return {"tokens": example}
        return super().as_example(example)


def _read_words(example: Mapping[str, Any]) -> list[str]:
    words = require(example, "tokens")
    if not isinstance(words, list | tuple | np.ndarray) or not all(
        isinstance(word, str) for word in words
    ):
        raise InputError(f"'tokens' must be a list of strings, not {words!r:.80}")
    return list(map(str, words))  # numpy has its own kind


def _is_ignored(tag: Any) -> bool:
    return bool(tag == IGNORED)


def _starts(words: list[str]) -> tuple[int, ...]:
    """Where the words begin when they are joined by spaces."""
    return tuple(accumulate([len(word) + 1 for word in words], initial=0))[:-1]


def _place_words(text: str, words: list[str], offsets: list[tuple[int, int]]) -> _Words:
    """Each word's characters, and its first token. A tokenizer may drop a word altogether."""
    starts, token_starts = _starts(words), [start for start, _ in offsets]
    ends = (start + len(word) for start, word in zip(starts, words, strict=True))
    # A token may start at the space before its word.
    bounds = [0, *[bisect_left(token_starts, end) for end in ends]]
    firsts = tuple(a if a < b else _NO_TOKEN for a, b in pairwise(bounds))
    return text, tuple(words), starts, firsts


def _most_central(parts: Sequence[Any], windows: Sequence[range]) -> tuple[list[int], list[float]]:
    """Each token's tag and its probability, from the window in which it is most central."""
    seams = [0, *((a.stop + b.start) // 2 for a, b in pairwise(windows)), windows[-1].stop]
    tag_ids, scores = [], []
    for (tags, own), covers, (start, stop) in zip(parts, windows, pairwise(seams), strict=True):
        tag_ids += tags[start - covers.start : stop - covers.start]
        scores += own[start - covers.start : stop - covers.start]
    return tag_ids, scores

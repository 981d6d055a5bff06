"""Token tagging, such as named entities."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fastnn_client._values.errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.entities import OUTSIDE, EntityScores, find_entities, split_tag
from fastnn_client.processors._shared.base import Verdict
from fastnn_client.processors._shared.batches import Row, find_output
from fastnn_client.processors._shared.cells import (
    as_list,
    clean_text,
    exact_text,
    written_list,
)
from fastnn_client.processors._shared.example_errors import echo_inputs, require, require_text
from fastnn_client.processors._shared.export_recipe import ExportRecipe
from fastnn_client.processors._shared.file_columns import (
    TEXT_NAMES,
    CellReader,
    FileColumns,
)
from fastnn_client.processors._shared.labels import Labels, as_number
from fastnn_client.processors._shared.text import TextProcessor, Tokens, check_overlap, trim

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


@dataclass(frozen=True)
class _Words:
    text: str
    spans: list[tuple[int, int]]
    first_tokens: list[int]
    position: int  # where the text's tokens begin in a row


class TokenClassificationProcessor(TextProcessor[Tagging]):
    """Tags the words of a `text`, or pre-split `tokens`, of any length.

    An example is a mapping with one of those keys, a string or a list of words. To be scored it
    has `tokens` and `tags`, as names in any scheme from IO to IOBES, or as the model's ids.

    Args:
        tokenizer: A fast tokenizer.
        labels: The names of the model's tags, by id.
        max_length: The tokens in a window. Left out, the model's limit.
        overlap: The tokens that neighbouring windows share: 128, or a third of a short window.
    """

    task = "token-classification"
    file_columns = FileColumns(
        inputs={"text": f"tokens words {TEXT_NAMES}"},
        label="tags ner_tags ner labels label",
        layouts=("conll",),
    )
    export_recipe = ExportRecipe(
        auto_class="AutoModelForTokenClassification", heads=("ForTokenClassification",)
    )

    def __init__(
        self,
        tokenizer: Any,
        *,
        labels: Sequence[str] | Mapping[int, str],
        max_length: int | None = None,
        overlap: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length=max_length)
        self.labels = Labels(labels)
        self.overlap = check_overlap(overlap, self.max_length)
        kinds = [split_tag(name)[1] for name in self.labels.names]
        self._kinds = {kind.casefold(): kind for kind in kinds}
        # Tags without any scheme, such as parts of speech, never join words.
        self._joins_words = OUTSIDE in kinds or tuple(kinds) != self.labels.names
        self._splits_punctuation = type(self._backend.model).__name__ == "WordPiece"

    @classmethod
    def _settings(
        cls, checkpoint: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {"labels": config.id2label}

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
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

    def encode(self, example: Mapping[str, Any]) -> list[Row]:
        given = None if example.get("tokens") is None else _read_words(example)
        text = require_text(example, "text") if given is None else " ".join(given)
        tokens = self._tokenize(text)
        found = self._find_words(text, tokens) if given is None else _place_words(given, tokens)
        words = _Words(text, *found, position=tokens.parts[0].start)
        room = self.max_length - tokens.special
        windows = self._windows(len(tokens.parts[0]), room, self.overlap)
        return [self._row(tokens, covers, context=(words, covers)) for covers in windows]

    def _find_words(self, text: str, tokens: Tokens) -> tuple[list[tuple[int, int]], list[int]]:
        part = tokens.parts[0]
        word_ids = tokens.encoding.word_ids[part.start : part.stop]
        spans: list[tuple[int, int]] = []
        first_tokens, previous = [], None
        for token, edges in enumerate(tokens.offsets(0).tolist()):
            start, end = trim(text, *edges)
            if start == end:
                continue
            if spans and (
                start < spans[-1][1]  # one character in several tokens
                or (word_ids[token] == previous and self._continues_word(text, start))
            ):
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
                first_tokens.append(token)
            previous = word_ids[token]
        return spans, first_tokens

    def _continues_word(self, text: str, start: int) -> bool:
        # SentencePiece's words run from space to space, which would put the comma into "Paris,".
        return self._splits_punctuation or all(
            unicodedata.category(character)[0] in "LMN"
            and not unicodedata.name(character, "").startswith("CJK")
            for character in text[start - 1 : start + 1]
        )

    def decode(self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]) -> Tagging:
        words: _Words = rows[0].context[0]
        tag_ids, scores = self._tag_tokens(outputs, rows)
        names = self.labels.names
        tags = [OUTSIDE if i == _NO_TOKEN else names[tag_ids[i]] for i in words.first_tokens]
        entities = []
        for kind, first, last in find_entities(self._in_scheme(tags)):
            start, end = words.spans[first][0], words.spans[last - 1][1]
            score = sum(scores[i] for i in words.first_tokens[first:last]) / (last - first)
            entities.append(Entity(words.text[start:end], kind, start, end, score))
        written = tuple(words.text[start:end] for start, end in words.spans)
        return Tagging(tuple(entities), written, tuple(tags))

    def _tag_tokens(
        self, outputs: Sequence[Mapping[str, Any]], rows: Sequence[Row]
    ) -> tuple[list[int], list[float]]:
        """Each token's tag and its probability, from the window in which it is most central."""
        windows = [row.context[1] for row in rows]
        seams = [0, *((a.stop + b.start) // 2 for a, b in pairwise(windows)), windows[-1].stop]
        pieces = []
        for output, row, (start, stop) in zip(outputs, rows, pairwise(seams), strict=True):
            own = self._per_token(find_output(output, "logits", or_only=True), row, rank=2)
            self.labels.check_count(own.shape[1])
            words, covers = row.context
            shift = words.position - covers.start
            pieces.append(own[start + shift : stop + shift])
        logits = np.concatenate(pieces)
        scores = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        return logits.argmax(1).tolist(), scores.tolist()

    def _in_scheme(self, tags: Sequence[str]) -> list[str]:
        return [tag if self._joins_words or tag == OUTSIDE else f"S-{tag}" for tag in tags]

    def prediction_fields(self, example: Any, result: Tagging) -> dict[str, Any]:
        entities = [asdict(entity) for entity in result.entities]
        tags = {"tags": result.tags} if "tokens" in example else {}
        return {**echo_inputs(example, "text", "tokens"), "entities": entities, **tags}

    def target(self, example: Mapping[str, Any]) -> list[str]:
        words, tags = _read_words(example), require(example, "tags")
        if isinstance(tags, str) or not hasattr(tags, "__len__") or len(tags) != len(words):
            raise InputError(f"'tags' must list one tag for each of its {len(words)} words")
        read = []
        for position, (word, tag) in enumerate(zip(words, tags, strict=True)):
            try:
                read.append(self._read_tag(tag))
            except InputError as error:
                # A file with a line for each word lists those lines under "tag_sources".
                sources = example.get("tag_sources")
                where = f"at {sources[position]}" if sources else f"word {position + 1}"
                raise type(error)(f"{word!r:.40} ({where}): {error}") from error
        return read

    def _read_tag(self, tag: Any) -> str:
        """The tag with its kind spelt as the model spells it."""
        if isinstance(tag, str) and as_number(tag) is None and tag not in self.labels:
            prefix, kind = split_tag(tag)
            if kind.casefold() in self._kinds and self._joins_words:
                return f"{prefix}-{self._kinds[kind.casefold()]}"
        return self.labels.names[self.labels.find(tag)]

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
    return list(words)


def _place_words(words: list[str], tokens: Tokens) -> tuple[list[tuple[int, int]], list[int]]:
    """Each word's characters, and its first token. A tokenizer may drop a word altogether."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    owners = np.searchsorted([end for _, end in spans], tokens.offsets(0)[:, 0], side="right")
    first = {word: token for token, word in reversed(list(enumerate(owners.tolist())))}
    return spans, [first.get(word, _NO_TOKEN) for word in range(len(words))]

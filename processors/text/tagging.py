"""Token tagging, such as named entities."""

from __future__ import annotations

import os
import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnn_client._errors import InputError
from fastnn_client.metrics import Metric
from fastnn_client.metrics.classification import IGNORED
from fastnn_client.metrics.entities import OUTSIDE, EntityScores, find_entities, split_tag
from fastnn_client.processors.base import Described, Verdict
from fastnn_client.processors.cells import as_list, clean_text, exact_text, written_list
from fastnn_client.processors.examples import (
    at_source,
    echo_inputs,
    require,
    require_text,
)
from fastnn_client.processors.file_columns import TEXT_NAMES, CellReader, FileColumns
from fastnn_client.processors.heads import ExportRecipe
from fastnn_client.processors.labels import CheckpointLabels, ClassId, Labels, as_number
from fastnn_client.processors.rows import Row, find_output, outputs_named
from fastnn_client.processors.text.base import TextProcessor, check_overlap, trim
from fastnn_client.processors.text.token_ids import (
    BESIDE_IDS,
    by_kind,
    holds_ids,
    read_token_columns,
    token_cells,
)
from fastnn_client.processors.text.tokenizing import encode_texts
from fastnn_client.processors.text.word_cache import WordCache

if TYPE_CHECKING:
    from typing_extensions import Self

_NO_TOKEN = -1

# What lies between two spaces: its ids, and each word with its start and its first token.
_Chunk = tuple[list[int], Sequence[tuple[str, int, int]]]


@dataclass(frozen=True, init=False)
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

    def __init__(self, text: str, label: str, start: int, end: int, score: float) -> None:
        # A frozen dataclass's own __init__ takes twice as long.
        vars(self).update(text=text, label=label, start=start, end=end, score=score)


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


class _Words(NamedTuple):
    text: str
    words: Sequence[str]
    starts: Sequence[int]
    first_tokens: list[int]


_Tokenized = tuple[list[int], _Words]  # a text's ids, without special tokens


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
    file_columns = FileColumns(
        inputs={"text": f"tokens words {TEXT_NAMES}"},
        label="tags ner_tags ner labels label",
        instead={"input_ids": "input_ids"},
        extras=BESIDE_IDS,
        keep_spaces=True,  # offsets index the text as the file has it
        layouts=("conll",),
    )
    _matches_class_names = True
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
        pad_widths: Sequence[int] = (),
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, pad_widths=pad_widths)
        self._chunks: WordCache[_Chunk] = WordCache()
        self._keeps_words = not any(token.isalnum() for token in tokenizer.get_added_vocab())
        self.overlap = check_overlap(overlap, self.max_length)
        self._splits_punctuation = type(self._backend.model).__name__ == "WordPiece"
        self._use_labels(Labels(labels))

    def _use_labels(self, labels: Labels) -> None:
        self.labels = labels
        kinds = [split_tag(name)[1] for name in labels.names]
        self._kinds = {kind.casefold(): kind for kind in kinds}
        # Tags without any scheme, such as parts of speech, never join words.
        self._joins_words = OUTSIDE in kinds or tuple(kinds) != labels.names
        self._own_tags = {name for name in labels.names if as_number(name) is None}

    @classmethod
    def _settings(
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

    def for_model(self, client: Described) -> Self:
        self._refuse_raw_text_model(client)
        fitted = super().for_model(client)
        fitted._use_labels(self.labels.for_model(client))
        return fitted

    def encode_batch(self, examples: Sequence[Mapping[str, Any]]) -> list[list[Row]]:
        room = self.max_length - self._templates[1].special
        texts, contexts, counts = [], [], []
        for ids, words in by_kind(examples, self._read_ids, self._tokenize):
            fits = len(ids) <= room
            windows = (
                [range(len(ids))] if fits else list(self._windows(len(ids), room, self.overlap))
            )
            counts.append(len(windows))
            for covers in windows:
                texts.append([ids[covers.start : covers.stop]])
                contexts.append((words, covers))
        rows = self._rows(texts)
        for row, context in zip(rows, contexts, strict=True):
            row.context = context
        remaining = iter(rows)
        return [list(islice(remaining, count)) for count in counts]

    def _tokenize(self, examples: Sequence[Mapping[str, Any]]) -> list[_Tokenized]:
        split = [None if one.get("tokens") is None else _read_words(one) for one in examples]
        texts = [
            require_text(example, "text") if given is None else " ".join(given)
            for example, given in zip(examples, split, strict=True)
        ]
        if self._words is not None:
            return self._tokenize_by_word(texts, split)
        encodings = encode_texts(self._backend, texts, offsets=True)
        return [
            (
                one.ids,
                self._find_words(text, one) if given is None else _place_words(text, given, one),
            )
            for text, given, one in zip(texts, split, encodings, strict=True)
        ]

    def _tokenize_by_word(
        self, texts: Sequence[str], split: Sequence[list[str] | None]
    ) -> list[_Tokenized]:
        pairs = list(zip(texts, split, strict=True))
        chunked = [text.split(" ") if given is None else given for text, given in pairs]
        known, tokenized = self._chunks.lookup(chunked, self._read_chunks), []
        for (text, given), chunks in zip(pairs, chunked, strict=True):
            ids: list[int] = []
            words, starts, firsts, at = [], [], [], 0
            for chunk in chunks:
                own, inside = known[chunk]
                if given is not None:
                    words.append(chunk)
                    starts.append(at)
                    firsts.append(len(ids) if own else _NO_TOKEN)
                else:
                    for word, start, first in inside:
                        words.append(word)
                        starts.append(at + start)
                        firsts.append(len(ids) + first)
                ids += own
                at += len(chunk) + 1
            tokenized.append((ids, _Words(text, words, starts, firsts)))
        return tokenized

    def _read_chunks(self, chunks: list[str]) -> list[_Chunk]:
        # Letters and digits are one word, which saves asking the tokenizer for offsets.
        plain = [one for one in chunks if one.isascii() and one.isalnum() and self._keeps_words]
        read: dict[str, _Chunk] = {
            chunk: (encoding.ids, ((chunk, 0, 0),))
            for chunk, encoding in zip(plain, encode_texts(self._backend, plain), strict=True)
        }
        rest = [one for one in chunks if one not in read]
        for chunk, one in zip(rest, encode_texts(self._backend, rest, offsets=True), strict=True):
            _, words, starts, firsts = self._find_words(chunk, one)
            read[chunk] = one.ids, tuple(zip(words, starts, firsts, strict=True))
        return [read[chunk] for chunk in chunks]

    def _read_ids(self, examples: Sequence[Mapping[str, Any]]) -> list[_Tokenized]:
        """A word starts at each token that has a tag or, without tags, at every token."""
        found = []
        for example in examples:
            ids, tags = self._own_tokens(example)
            firsts = [i for i in range(len(ids)) if tags is None or not _is_ignored(tags[i])]
            pieces = (ids[start:stop] for start, stop in pairwise([*firsts, len(ids)]))
            words = [self._backend.decode(piece, False).strip() for piece in pieces]
            found.append((ids, _Words(" ".join(words), words, _starts(words), firsts)))
        return found

    def _own_tokens(self, example: Mapping[str, Any]) -> tuple[list[int], list[Any] | None]:
        """A tokenized example's ids and tags, without its padding and special tokens."""
        columns = read_token_columns([example], ["attention_mask"])
        ids = columns["input_ids"][0].tolist()
        kept = np.flatnonzero(columns.get("attention_mask", [np.ones(len(ids))])[0]).tolist()
        template = self._templates[1]
        start = template.start_of(0, [[]])
        inner = kept[start : len(kept) - template.special + start]
        if template.fill([[ids[i] for i in inner]]) != [ids[i] for i in kept]:
            raise InputError("its 'input_ids' lack the special tokens of the model's tokenizer")
        tags = example.get("tags", example.get("labels"))
        if tags is not None and not (hasattr(tags, "__len__") and len(tags) == len(ids)):
            raise InputError(f"it needs a tag, or {IGNORED}, for each of its {len(ids)} tokens")
        return [ids[i] for i in inner], None if tags is None else [tags[i] for i in inner]

    def _find_words(self, text: str, encoding: Any) -> _Words:
        spans: list[tuple[int, int]] = []
        first_tokens, previous, reached, word_ids = [], None, 0, encoding.word_ids
        for token, edges in enumerate(encoding.offsets):
            start, end = edges
            if start == end or text[start].isspace() or text[end - 1].isspace():
                start, end = trim(text, start, end)
                if start == end:
                    continue
            if spans and (
                start < reached  # one character in several tokens
                or (word_ids[token] == previous and self._continues_word(text, start))
            ):
                reached = max(end, reached)
                spans[-1] = (spans[-1][0], reached)
            else:
                reached = end
                spans.append((start, end))
                first_tokens.append(token)
            previous = word_ids[token]
        return _Words(text, [text[a:b] for a, b in spans], [a for a, _ in spans], first_tokens)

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
        """The likeliest tag of each token of the text, and its probability."""
        output = find_output(outputs, "logits", or_only=True)
        logits, places = self._per_token(output, rows, rank=2)
        self.labels.check_count(logits.shape[2])
        by_tag = np.ascontiguousarray(logits.transpose(2, 0, 1))  # numpy is slow on a short axis
        scores = 1 / np.exp(by_tag - by_tag.max(0)).sum(0)
        start = self._templates[1].start_of(0, [[]])
        columns = logits.argmax(2).tolist(), scores.tolist(), places
        return [
            (tags[place.start + start :], own[place.start + start :])
            for tags, own, place in zip(*columns, strict=True)
        ]

    def join_rows(self, parts: Sequence[Any], rows: Sequence[Row]) -> Tagging:
        text, words, starts, first_tokens = rows[0].context[0]
        tag_ids, scores = parts[0] if len(parts) == 1 else _most_central(parts, rows)
        names = self.labels.names
        tags = [OUTSIDE if i == _NO_TOKEN else names[tag_ids[i]] for i in first_tokens]
        entities = []
        for kind, first, last in find_entities(self._in_scheme(tags)):
            start, end = starts[first], starts[last - 1] + len(words[last - 1])
            score = sum(map(scores.__getitem__, first_tokens[first:last])) / (last - first)
            entities.append(Entity(text[start:end], kind, start, end, score))
        return Tagging(tuple(entities), tuple(words), tuple(tags))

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
            given = self._own_tokens(example)[1]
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


def _starts(words: list[str]) -> list[int]:
    """Where the words begin when they are joined by spaces."""
    return list(accumulate([len(word) + 1 for word in words], initial=0))[:-1]


def _place_words(text: str, words: list[str], encoding: Any) -> _Words:
    """Each word's characters, and its first token. A tokenizer may drop a word altogether."""
    starts, token_starts = _starts(words), [start for start, _ in encoding.offsets]
    ends = (start + len(word) for start, word in zip(starts, words, strict=True))
    # A token may start at the space before its word.
    bounds = [0, *[bisect_left(token_starts, end) for end in ends]]
    return _Words(text, words, starts, [a if a < b else _NO_TOKEN for a, b in pairwise(bounds)])


def _most_central(parts: Sequence[Any], rows: Sequence[Row]) -> tuple[list[int], list[float]]:
    """Each token's tag and its probability, from the window in which it is most central."""
    windows = [row.context[1] for row in rows]
    seams = [0, *((a.stop + b.start) // 2 for a, b in pairwise(windows)), windows[-1].stop]
    tag_ids, scores = [], []
    for (tags, own), covers, (start, stop) in zip(parts, windows, pairwise(seams), strict=True):
        tag_ids += tags[start - covers.start : stop - covers.start]
        scores += own[start - covers.start : stop - covers.start]
    return tag_ids, scores

"""CoNLL columns: a token a line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fastnn_client._files.columns import column_flag, known_names, name_key
from fastnn_client._files.lines import Line, filled, read_lines, sample
from fastnn_client._files.options import ReadOptions
from fastnn_client._files.records import Example, with_kept
from fastnn_client._values import limits
from fastnn_client._values.errors import InputError
from fastnn_client.processors._shared.cells import clean_text

_TAG = re.compile(r"O|[BIESLU][-_]\S+", re.IGNORECASE)
_COUNT = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U also has 1-2 and 8.1
_NAMES = {"token", "word", "tag", "nertag", "pos", "chunk"}


@dataclass(frozen=True)
class _Shape:
    tabs: bool
    width: int
    rows: list[list[str]]  # those of that width
    regular: float  # their share

    @classmethod
    def of(cls, lines: list[Line]) -> "_Shape":
        texts = [text for _, text in filled(lines) if not text.startswith(("#", "-DOCSTART-"))]
        # Where a token may hold a space, only tabs give every line the same width.
        shapes = [cls._cut(texts, tabs) for tabs in (False, True)]
        return max(shapes, key=lambda shape: (shape.regular * (shape.width > 1), not shape.tabs))

    @classmethod
    def _cut(cls, texts: list[str], tabs: bool) -> "_Shape":
        rows = [_cells(text, tabs) for text in texts]
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width), default=0)
        regular = [row for row in rows if len(row) == width]
        return cls(tabs, width, regular, len(regular) / max(len(rows), 1))

    def tag_column(self) -> int | None:
        """The last column of tags. In the IO scheme they may be bare names, between the Os."""
        for place in range(self.width - 1, 0, -1):
            cells = [row[place] for row in self.rows]
            if sum(bool(_TAG.fullmatch(cell)) for cell in cells) > 0.3 * len(cells):
                return place
        return None


def looks_like_conll(lines: list[Line]) -> bool:
    shape = _Shape.of(lines)
    if shape.width == 1:  # tokens alone, which only the empty lines tell from plain text
        breaks = sum(not text.strip() for _, text in lines[:-1])
        return shape.regular == 1 and 0 < breaks < len(shape.rows) / 2
    place = shape.tag_column()
    if shape.regular < 0.7 or place is None or any("," in row[place] for row in shape.rows):
        return False
    # A table of sentences has words before its tags, and tags before its last tag.
    return shape.width <= 4 or shape.regular > 0.9


def read_conll(options: ReadOptions) -> Iterator[Example]:
    options.require_layout("conll", "holds CoNLL columns, which are")
    shape = _Shape.of(sample(read_lines(options)))
    if not shape.rows:
        return
    has_header = options.header
    if has_header is None:
        names = _NAMES | known_names(options.wanted, {})
        has_header = shape.width > 1 and names.issuperset(map(name_key, shape.rows[0]))
        if has_header:
            options.note("took the first line for a header; --no-header-row reads it as a token")
    token_at, tag_at = _places(shape, has_header, options)
    reader = options.cell_reader()
    for sentence in _sentences(options, shape, has_header):
        example: Example = {"source": f"{options.path}:{sentence[0][0]}"}
        tokens = (cells[token_at] for _, cells in sentence)
        example["tokens"] = [clean_text(word, "token") if word.strip() else word for word in tokens]
        if tag_at is not None:
            example["tags"] = [reader.label(cells[tag_at]) for _, cells in sentence]
            example["tag_sources"] = [f"{options.path}:{number}" for number, _ in sentence]
        yield with_kept(example, options)


def _places(shape: _Shape, has_header: bool, options: ReadOptions) -> tuple[int, int | None]:
    firsts = [row[0] for row in shape.rows[has_header:]]
    counted = (
        shape.width > 2 and firsts[:1] in (["0"], ["1"]) and all(map(_COUNT.fullmatch, firsts))
    )
    if counted and "text" not in options.columns:
        options.note("the first column counts, so the second is read as tokens; see --text-column")
    places = {"text": int(counted), "label": shape.tag_column() or shape.width - 1}
    names = [name_key(name) for name in shape.rows[0]] if has_header else []
    for role, name in options.columns.items():
        if role in places and name_key(name) in names:
            places[role] = names.index(name_key(name))
        elif role in places and name.isdecimal() and 1 <= int(name) <= shape.width:
            places[role] = int(name) - 1
        else:
            raise InputError(
                f"{options.path} has {shape.width} CoNLL column(s), so {column_flag(role)} "
                f"cannot be {name!r}; the text and the label each take a number, from 1"
            )
    if places["label"] == places["text"] and options.labels:
        raise InputError(f"{options.path} has tokens but no tags")
    tagged = places["label"] != places["text"] and options.labels is not False
    return places["text"], places["label"] if tagged else None


def _sentences(
    options: ReadOptions, shape: _Shape, has_header: bool
) -> Iterator[list[tuple[int, list[str]]]]:
    sentence: list[tuple[int, list[str]]] = []
    size = 0
    for number, text in read_lines(options):
        if not text.strip() or text.startswith("-DOCSTART-"):
            if sentence:
                yield sentence
            sentence, size = [], 0
            continue
        cells = _cells(text, shape.tabs)
        if not sentence and _is_comment(cells, shape):
            continue
        if has_header:
            has_header = False
            continue
        if len(cells) != shape.width:
            raise InputError(
                f"{options.path}:{number}: the line has {len(cells)} column(s) where the file has "
                f"{shape.width}; a token that holds a space needs tabs between the columns"
            )
        if not all(cell.strip() for cell in cells[1:]):
            raise InputError(f"{options.path}:{number}: a column is empty")
        size += len(text)
        if size > limits.LINE_BYTES:
            raise InputError(
                f"{options.path}:{sentence[0][0] if sentence else number}: the sentence is longer "
                f"than the limit of {limits.LINE_BYTES:,} bytes; an empty line ends one"
            )
        sentence.append((number, cells))
    if sentence:
        yield sentence


def _is_comment(cells: list[str], shape: _Shape) -> bool:
    """Tell `# sent_id = 1` from a sentence that starts with `#` or with a hashtag."""
    if cells[0] != "#" and not cells[0].startswith("# "):
        return False
    place = shape.tag_column()
    return len(cells) != shape.width or not (place is None or _TAG.fullmatch(cells[place]))


def _cells(text: str, tabs: bool) -> list[str]:
    text = text.strip(" \t\r\n")
    return [cell.strip(" ") for cell in text.split("\t")] if tabs else re.split(r"[ \t]+", text)

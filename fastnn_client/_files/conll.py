"""CoNLL columns: a token a line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from fastnn_client._files.columns import Roles, known_names, name_key
from fastnn_client._files.lines import Line, Row, read_lines, sample
from fastnn_client._files.options import ReadOptions, errors_at
from fastnn_client._files.records import Example, with_kept
from fastnn_client._protocol import limits
from fastnn_client.processors.cells import clean_text
from fastnn_client.processors.examples import Place

_TAG = re.compile(r"O|[BIESLU][-_]\S+", re.IGNORECASE)
_COUNT = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U also has 1-2 and 8.1
_UNIVERSAL_WIDTH, _UNIVERSAL_TAG = 10, 3  # CoNLL-U's columns, and the place of UPOS
_NAMES = {"token", "word", "tag", "nertag", "pos", "chunk"}


class _Shape:
    """The first lines, cut at tabs or at any space."""

    def __init__(self, lines: list[Line], tabs: bool) -> None:
        self._gap = re.compile(r"(?<! ) *\t *" if tabs else r"[ \t]+")
        texts = (text for _, text in lines if not _is_gap(text) and not text.startswith("#"))
        widths = Counter(map(len, rows := list(map(self.cells, texts))))
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)
        self.rows = [row for row in rows if len(row) == self.width]
        self.regular = len(self.rows) / max(len(rows), 1)
        # The last column of tags, or 0. In the IO scheme they may be bare names, between the Os.
        tags = Counter(at for row in self.rows for at, c in enumerate(row) if _TAG.fullmatch(c))
        self.tag_at = max((at for at in tags if tags[at] > 0.3 * len(self.rows)), default=0)
        words = sum(row[0].isdecimal() and "_" in row for row in self.rows)
        self.universal = self.width == _UNIVERSAL_WIDTH and words > len(self.rows) / 2

    def cells(self, text: str) -> list[str]:
        return self._gap.split(text.strip(" \t\r\n"))

    def is_comment(self, cells: list[str]) -> bool:
        """Tell `# sent_id = 1` from a sentence that starts with `#` or with a hashtag."""
        if self.universal:
            return cells[0].startswith("#")
        return cells[0].split(" ")[0] == "#" and (
            len(cells) != self.width or bool(self.tag_at and not _TAG.fullmatch(cells[self.tag_at]))
        )


def _is_gap(text: str) -> bool:
    return not text.strip() or text.startswith("-DOCSTART-")


def _shape(lines: list[Line]) -> _Shape:
    # Where a token may hold a space, only tabs give every line the same width.
    shapes = _Shape(lines, tabs=False), _Shape(lines, tabs=True)
    if shapes[1].universal:
        return shapes[1]
    return max(shapes, key=lambda shape: shape.regular * (shape.width > 1))


def looks_like_conll(lines: list[Line]) -> bool:
    shape = _shape([(number, text[:1000]) for number, text in lines])
    if shape.width == 1:  # tokens alone, which only the empty lines tell from plain text
        breaks = sum(not text.strip() for _, text in lines[:-1])
        return shape.regular == 1 and 0 < breaks < len(shape.rows) / 2
    if shape.universal:
        return True
    tagged = bool(shape.tag_at) and not any("," in row[shape.tag_at] for row in shape.rows)
    # A table of sentences has words before its tags, and tags before its last tag.
    return tagged and (shape.regular >= 0.7 if shape.width <= 4 else shape.regular > 0.9)


def read_conll(options: ReadOptions) -> Iterator[Example]:
    options.require_layout("conll", "holds CoNLL columns, which are")
    if not (shape := _shape(sample(read_lines(options)))).rows:
        return
    has_header = bool(options.header_row)
    all_names = set(map(name_key, shape.rows[0])) <= _NAMES | known_names(options)
    if options.header_row is None and shape.width > 1 and all_names:
        options.note("took the first line for a header; --no-header-row reads it as a token")
        has_header = True
    token_at, tag_at = _places(shape, has_header, options)
    reader = options.cell_reader()
    for sentence in _sentences(options, shape, has_header):
        sources = [Place(f"{options.path}:{number}") for number, _ in sentence]
        tokens = (cells[token_at] for _, cells in sentence)
        example: Example = {"source": sources[0]}
        example["tokens"] = [clean_text(word, "token") if word.strip() else word for word in tokens]
        if tag_at != token_at and options.labels is not False:
            example["tags"] = [reader.label(cells[tag_at]) for _, cells in sentence]
            example["tag_sources"] = sources
        yield with_kept(example, options)


def _places(shape: _Shape, has_header: bool, options: ReadOptions) -> tuple[int, int]:
    firsts = [row[0] for row in shape.rows[has_header:]]
    counts = shape.width > 2 and firsts[:1] in (["0"], ["1"]) and all(map(_COUNT.fullmatch, firsts))
    if counts and not shape.universal and "text" not in options.columns:
        options.note("the first column counts, so the second is read as tokens; see --text-column")
    last = _UNIVERSAL_TAG if shape.universal else shape.width - 1
    places = {"text": int(counts or shape.universal), "label": shape.tag_at or last}
    names = shape.rows[0] if has_header else [str(at + 1) for at in range(shape.width)]
    with errors_at(f"{options.path}, read as CoNLL"):
        places |= Roles(names, options).places
    if len(places) > 2:
        raise options.error("of CoNLL columns, only the text and the label can be named")
    if places["label"] == places["text"] and options.labels:
        raise options.error("it has tokens but no tags")
    return places["text"], places["label"]


def _sentences(options: ReadOptions, shape: _Shape, has_header: bool) -> Iterator[list[Row]]:
    for gap, lines in groupby(read_lines(options), lambda line: _is_gap(line[1])):
        sentence: list[Row] = []
        size, limit = 0, limits.LINE_BYTES
        for number, text in () if gap else lines:
            cells = shape.cells(text)
            if not sentence and (has_header or shape.is_comment(cells)):
                has_header = has_header and shape.is_comment(cells)
                continue
            if shape.universal and not cells[0].isdecimal() and _COUNT.fullmatch(cells[0]):
                continue  # a range such as 2-3 repeats its words, and 8.1 is not in the text
            if len(cells) != shape.width:
                problem = f"the line has {len(cells)} column(s) where the file has {shape.width}"
                raise options.error(f"{problem}; a token with a space needs tabs around it", number)
            if not all(cell.strip() for cell in cells[1:]):
                raise options.error("a column is empty", number)
            sentence.append((number, cells))
            if (size := size + len(text)) > limit:
                problem = f"the sentence is longer than the limit of {limit:,} bytes"
                raise options.error(f"{problem}; an empty line ends one", sentence[0][0])
        if sentence:
            yield sentence

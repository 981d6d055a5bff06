"""What a column holds, judged from its first cells."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fastnn_client.processors.cells import fold

FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_NAME = re.compile(r"[\w\-/#():]{1,30}( [\w\-/#()]{1,30}){0,2}")
_CODE = re.compile(r"(?=[!-~]*$).*[\d_/]")  # such as q17, NO_QUERY or a URL
_WORD = re.compile(r"[^\W\d_][^\s\d_/=:,;]*")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")  # Thai, Lao, kana and Han
_SENTENCE_END = re.compile("[.!?\u3002\uff01\uff1f]$")


def is_number(cell: str) -> bool:
    return len(cell) < 40 and _NUMBER.fullmatch(cell) is not None


def is_name(cell: str) -> bool:
    """Whether the cell could be a column's name or a label, rather than a sentence."""
    return _NAME.fullmatch(cell) is not None and not is_number(cell)


def is_text(cell: Any) -> bool:
    """Whether the cell holds anything to read, as opposed to a number, a flag or a code."""
    text = str(cell).strip() if cell and isinstance(cell, str | list | dict) else ""
    return bool(text) and not _CODE.match(text) and text.lower() not in FLAGS


def is_phrase(cell: Any) -> bool:
    return is_text(cell) and (len(str(cell).split()) > 1 or bool(_UNSPACED.search(str(cell))))


def _is_prose(cell: str) -> bool:
    """Names, dates and categories have capitals, digits or commas where prose has plain words."""
    words = list(filter(_WORD.fullmatch, cell.split()))
    plain = sum(not word[0].isupper() for word in words) + len(_UNSPACED.findall(cell)) // 3
    ends = bool(_SENTENCE_END.search(cell))
    return plain + 2 * ends >= 3 + bool(re.search(r"\d", cell)) or (len(words) > 7 and plain > 0)


class Column:
    """The filled cells among a column's first."""

    def __init__(self, cells: Iterable[Any]) -> None:
        texts = [str(cell)[-200:] if isinstance(cell, str | int | float) else "" for cell in cells]
        self.cells = filled = [fold(text) for text in texts if text]
        self.counts, half = Counter(filled), len(filled) / 2
        self.numeric = sum(map(is_number, filled)) > half
        self.categorical = sum(map(is_name, filled)) > half and len(self.counts) <= 1.5 * half
        self.typed = self.numeric or self.categorical
        others = [cell for cell in filled if cell not in FLAGS]
        self.flags = len(others) < half and not any(map(is_number, others))  # 0/1, or a slip
        self.prose = sum(map(_is_prose, texts)) > len(texts) / 2
        self.text = any(map(is_text, filled))

    def holds_input(self, suffixes: frozenset[str]) -> bool:
        """Whether it names files with these endings or, given none, could be a model's text."""
        files = sum(cell.endswith(tuple(suffixes)) for cell in self.cells)
        words = 0 if self.typed else sum(" " in cell or not is_name(cell) for cell in self.cells)
        return (files if suffixes else words) > len(self.cells) / 2

    def could_hold(self, cell: str) -> bool:
        if self.numeric:
            return is_number(cell)
        return fold(cell) in self.counts if self.categorical else bool(cell)

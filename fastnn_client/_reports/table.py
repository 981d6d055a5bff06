"""Tables of text, laid out for a terminal or as Markdown."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

_WIDEST_RULE = 100
_PARTS_OF_SPELLING = "\u200b\u200c\u200d"  # the zero-width space and joiners

# What a code host would turn into a link or a mention, however it is escaped.
_LINK = r"(?:[\w.+-]{0,64}@|#(?=\d)|\b(?:[a-z]{2,8}://|www\.))[\w./:@#+-]+"
_MARKUP = r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"
_NOT_PLAIN = re.compile(f"({_LINK})|{_MARKUP}", re.IGNORECASE)


class Table(NamedTuple):
    """Rows of plain text, and lines under them. A table with neither is not shown."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows or self.note)


def printable(text: str) -> str:
    """The text as one line that is safe for a terminal: its control codes become `?`."""
    return "".join(
        c if c.isprintable() or c in _PARTS_OF_SPELLING else " " if c.isspace() else "?"
        for c in text
    )


def render_text(heading: str, tables: Iterable[Table]) -> str:
    shown = list(filter(None, tables))
    # Lists of names and values line up with each other.
    names = max((len(row[0]) for t in shown if not t.header for row in t.rows), default=0)
    blocks = [[heading]] if heading else []
    for table in shown:
        rows = [table.header, *table.rows] if table.header and table.rows else table.rows
        widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
        if not table.header:
            widths[:1] = [names]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        blocks.append([*filter(None, [table.title]), *lines, *table.note.splitlines()])
    rule = "-" * min(max((len(line) for b in blocks for line in b), default=0), _WIDEST_RULE)
    lines = [line for block in blocks for line in (rule, *block)]
    return "\n".join(map(printable, lines[1:]))


def render_markdown(heading: str, tables: Iterable[Table]) -> str:
    blocks = [f"## {_escaped(heading)}"]
    for table in filter(None, tables):
        blocks.append(table.title and f"### {_escaped(table.title)}")
        if table.rows:
            header = table.header or [""] * len(table.rows[0])
            lines = [f"| {' | '.join(map(_escaped, row))} |" for row in (header, *table.rows)]
            lines.insert(1, "|" + "---|" * len(header))
            blocks.append("\n".join(lines))
        blocks += map(_escaped, table.note.splitlines())
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    line = printable(" ".join(text.split()))
    return _NOT_PLAIN.sub(lambda odd: f"`{odd[1]}`" if odd[1] else f"&#{ord(odd[0])};", line)

"""Which column holds what."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from fastnn_client._errors import InputError
from fastnn_client._files.column_kinds import Column, is_phrase, is_text
from fastnn_client._files.options import ReadOptions, column_flag
from fastnn_client.processors.cells import fold
from fastnn_client.processors.file_columns import ID_NAMES

_SECOND_TEXT = "text_pair sentence2 sentence_b text2 text_b question2 hypothesis"
_PAIRS = (
    "text+text_pair sentence1+sentence2 sentence_a+sentence_b text1+text2 text_a+text_b "
    "question1+question2 premise+hypothesis query+passage query+document question+sentence "
    "question+passage"
)
_SEARCHED = "text sentence document content body context paragraph"  # each pairs with a query

# By these names, a column that has no role may be part of the input, even if it is one word long.
_INPUT_NAMES = "query question prompt instruction input context choices options"
# These may also name a category, so only several words count.
_PROSE_NAMES = (
    "title subject headline summary abstract description text sentence review tweet content body "
    "document message passage paragraph premise hypothesis claim answer response system"
)
# A column whose name ends in one of these is about the text, however wordy it is.
_METADATA = re.compile(
    r"(^|[\W_])(id|date|time|url|link|name|author|location|address|license|category|categories|"
    r"genre|topic|department|type|tags|keywords|lemmas|labels?(.text)?|split|lang(uage)?|"
    r"class|intent|index|unnamed: \d+)$"
)
_NAME_ALL = "if each label has a 0/1 column, name them all, as in --label-column a,b,c"


def name_key(name: str) -> str:
    """The form in which column names are compared, so `Sentence 1` is `sentence1`."""
    return re.sub(r"[\s_\-]+", "", fold(name))


def known_names(options: ReadOptions) -> set[str]:
    """The keys of all the names that mark a row as the header."""
    names = " ".join(options.wanted.roles.values()).split()
    names += [*options.columns.values(), *options.label_columns]
    if "text_pair" in options.wanted.roles:
        names += _PAIRS.replace("+", " ").split()
    return {name_key(name) for name in names if not name.isdecimal()}


def position(names: Sequence[str], name: str, flag: str) -> int:
    """The place of the column that the user named, or gave by its number from 1."""
    keys = [name_key(name) for name in names]
    if names.count(name) == 1:
        return names.index(name)
    if keys.count(name_key(name)) == 1:
        return keys.index(name_key(name))
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    problem = "several columns are" if name_key(name) in keys else "no column is"
    raise InputError(f"{problem} called {name!r} ({flag}); {_listed(names)}")


def _listed(names: Sequence[str]) -> str:
    return f"its columns are {', '.join(repr(name[:40]) for name in names[:30]) or 'none'}"


class Roles:
    """The columns that are read. It starts with those that the user named.

    Attributes:
        places: The place of each role's column.
        flags: The places of the 0/1 columns that together are the label.
        left_out: For each column that may be part of the input, a test of whether a cell is.
        label_doubt: Why the label may not be the whole label, if so.
    """

    def __init__(self, names: Sequence[str], options: ReadOptions) -> None:
        self.names, self._options, named = names, options, dict(options.columns)
        self._keys = list(map(name_key, names))
        self.flags: list[int] = []
        self.left_out: dict[int, Callable[[Any], bool]] = {}
        self.label_doubt = ""
        several = options.label_columns
        if several and not (len(several) > 1 and named["label"] in names):  # a name with a comma
            self.flags = [position(names, name, "--label-column") for name in several]
            del named["label"]
        self.places = {role: position(names, own, column_flag(role)) for role, own in named.items()}
        if len({*self.places.values(), *self.flags}) < len(self.places) + len(self.flags):
            raise InputError("one column was named for two purposes")

    @cached_property
    def kept(self) -> dict[str, int]:
        """The place of each column to carry along."""
        return {name: position(self.names, name, "--keep") for name in self._options.keep}

    def free(self) -> list[int]:
        taken = {*self.places.values(), *self.flags}
        return [at for at in range(len(self.names)) if at not in taken]

    def find_by_name(self, column: Callable[[int], Column]) -> "Roles":
        """Fill the other roles by their usual names. `column` tells what one holds."""
        options, wanted = self._options, self._options.wanted
        if options.any_columns:
            return self
        clear = bool(self.places.keys() & wanted.instead.keys()) or self._find_inputs(column)
        self._look_for({"label": "" if self.flags else wanted.label, "id": ID_NAMES})
        self._look_for({name: name for name in wanted.extras})
        if not (clear or wanted.suffixes) and wanted.main in self.places.keys() - options.columns:
            self._find_left_out(column)
        if wanted.has_classes and options.labels is not False and not self.flags:
            self._find_flags(column)
        return self._required()

    def _find_inputs(self, column: Callable[[int], Column]) -> bool:
        """Gives whether the names leave no doubt that no other column is an input."""
        options, wanted, found = self._options, self._options.wanted, self.places
        paired = "text_pair" in wanted.inputs
        for first, second in (pair.split("+") for pair in _PAIRS.split()):
            if paired and "text" not in found:
                text, pair = self._named(first), found.get("text_pair", self._named(second))
                if text is not None and pair is not None:
                    found |= {"text": text, "text_pair": pair}
        self._look_for(wanted.inputs)
        needed = "text_pair" in wanted.missing(found, options.needs_label)
        if paired and (needed or "text" not in options.columns):
            self._look_for({"text_pair": _SECOND_TEXT})
        for role, usual in wanted.instead.items():
            if not found.keys() & {wanted.main, *wanted.instead}:
                self._look_for({role: usual})
        settled = "text" in options.columns or found.keys() & {"text_pair", *wanted.instead}
        if paired and not settled and self._find_query(column):
            return False
        return len(wanted.inputs) > 1 and wanted.inputs.keys() <= found.keys()

    def _find_query(self, column: Callable[[int], Column]) -> bool:
        """Pair a query with the text, unless its column holds only codes."""
        searched = (at for at in map(self._named, _SEARCHED.split()) if at is not None)
        text = self.places["text"] if "text" in self.places else next(searched, None)
        if text is not None and self._keys[text] in _SEARCHED.split():
            for query in map(self._named, ("query", "question")):
                if query is not None and column(query).text:
                    self.places |= {"text": query, "text_pair": text}
                    return True
        return False

    def _named(self, name: str) -> int | None:
        key = name_key(name)
        places = [at for at in self.free() if self._keys[at] == key]
        if len(places) > 1:
            raise InputError(f"{len(places)} columns are called {name!r}, so give one's number")
        return places[0] if places else None

    def _look_for(self, roles: Mapping[str, str]) -> None:
        for role, usual in roles.items():
            for name in usual.split():
                if role not in self.places and (place := self._named(name)) is not None:
                    self.places[role] = place

    def _find_left_out(self, column: Callable[[int], Column]) -> None:
        main = self._keys[self.places[self._options.wanted.main]]
        if main in ("tokens", "words"):  # any prose beside them is the same text, joined
            return
        for at in sorted(set(self.free()) - set(self.kept.values())):
            key = self._keys[at].removeprefix(main)  # as in review and review_title
            if key in _INPUT_NAMES.split():
                self.left_out[at] = is_text
            elif key in _PROSE_NAMES.split() or (not self._is_metadata(at) and column(at).prose):
                self.left_out[at] = is_phrase

    def _is_metadata(self, at: int) -> bool:
        return bool(_METADATA.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", self.names[at]).lower()))

    def guess(self, columns: Sequence[Column]) -> "Roles":
        """Fill the roles of a table without a header, as far as its content leaves no doubt."""
        options, wanted, found = self._options, self._options.wanted, self.places
        if self.flags:
            raise InputError("0/1 columns give their names as labels, so they need a header")
        free, named = [at for at in self.free() if columns[at].cells], len(found)
        if options.any_columns or len(wanted.missing((), labelled=False)) > 1:
            return self._required()
        if not found.keys() & {wanted.main, *wanted.instead}:
            roles = [it for it in (wanted.main, "text_pair") if it in wanted.inputs.keys() - found]
            inputs = [
                at for at in free if len(free) == 1 or columns[at].holds_input(wanted.suffixes)
            ]
            inputs = inputs or [at for at in free if not columns[at].typed]
            if not 0 < len(inputs) <= len(roles):
                return self._required()
            found |= dict(zip(roles, inputs, strict=False))
            free = [at for at in free if at not in inputs]
        unique = len(columns[0].counts) == len(columns[0].cells)
        if len(free) == 2 and free[0] == 0 and unique and "id" not in found:
            found["id"] = free.pop(0)
        if len(free) == 1 and wanted.label and "label" not in found:
            found["label"] = free[0]
        self._required()
        if len(found) > named and len(columns) > 1:
            guess = ", ".join(f"{wanted.role_name(role)}={at + 1}" for role, at in found.items())
            options.note(f"no header, so took the columns {guess}; see --column and --format text")
        return self

    def _find_flags(self, column: Callable[[int], Column]) -> None:
        """Look for a label that is spread over several 0/1 columns."""
        label = self.places.get("label")
        if label is not None and (self._keys[label].startswith("label") or not column(label).flags):
            return
        free = [at for at in self.free() if self.names[at]]
        flags = [at for at in free if column(at).flags]
        others = (column(at) for at in free if at not in flags and not self._is_metadata(at))
        could_be_label = (other.typed and len(other.counts) > 1 for other in others)
        if label is not None and flags:
            self.label_doubt = f"its label is the column {self.names[label]!r} alone; {_NAME_ALL}"
        elif len(flags) > 1 and not any(could_be_label):
            self.flags, names = flags, ", ".join(self.names[at] for at in flags)
            self._options.note(f"took the 0/1 columns {names} for labels; see --label-column")

    def _required(self) -> "Roles":
        wanted, needs_label = self._options.wanted, self._options.needs_label
        if missing := wanted.missing([*self.places, *["label"] * bool(self.flags)], needs_label):
            roles = " or ".join(map(wanted.role_name, missing))
            flags = " and ".join(map(column_flag, missing))
            problem = f"found no {roles} column, so name it with {flags}"
            advice = f"; {_NAME_ALL}" * (wanted.has_classes and missing == ["label"])
            raise InputError(f"{problem}; {_listed(self.names)}{advice}")
        return self

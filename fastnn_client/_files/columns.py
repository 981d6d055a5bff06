"""Which column holds what."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold
from fastnn_client.processors._shared.file_columns import FileColumns

_SECOND_TEXT = "text_pair sentence2 sentence_b text2 text_b question2 hypothesis"
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("query", "document"),
    ("question", "sentence"),
    ("question", "passage"),
)


def name_key(name: str) -> str:
    """The form in which column names are compared, so `Sentence 1` is `sentence1`."""
    return re.sub(r"[\s_\-]+", "", fold(name))


def column_flag(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def known_names(wanted: FileColumns, chosen: Mapping[str, str]) -> set[str]:
    """The keys of all the names that mark a row as the header."""
    names = " ".join(wanted.roles.values()).split()
    if "text_pair" in wanted.roles:
        names += [name for pair in _PAIRS for name in pair]
    return {name_key(name) for name in (*names, *chosen.values()) if not name.isdecimal()}


def find_columns(
    names: Sequence[str],
    wanted: FileColumns,
    chosen: Mapping[str, str],
    labels: bool | None,
    where: str,
    advice: str = "",
) -> dict[str, int]:
    """Give each role's position among `names`, or say which flag would."""
    try:
        return _find_columns(tuple(names), wanted, tuple(chosen.items()), labels)
    except InputError as error:
        listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
        raise InputError(f"{where}: {error}; its columns are {listed}{advice}") from None


@lru_cache(maxsize=64)  # JSON Lines asks again for every record
def _find_columns(
    names: tuple[str, ...],
    wanted: FileColumns,
    chosen: tuple[tuple[str, str], ...],
    labels: bool | None,
) -> dict[str, int]:
    keys = [name_key(name) for name in names]
    found = {role: _chosen_position(names, keys, role, name) for role, name in chosen}
    if len(set(found.values())) < len(found):
        raise InputError("one column was named for two purposes")

    def free(name: str) -> int | None:
        places = [place for place, key in enumerate(keys) if key == name_key(name)]
        places = [place for place in places if place not in found.values()]
        if len(places) > 1:
            raise InputError(f"{len(places)} columns are called {name!r}, so give one's number")
        return places[0] if places else None

    if "text_pair" in wanted.roles and "text" not in found:
        for first, second in _PAIRS:
            text, pair = free(first), found.get("text_pair", free(second))
            if text is not None and pair is not None:
                found |= {"text": text, "text_pair": pair}
                break
    for role, usual in wanted.roles.items():
        for name in usual.split():
            if role not in found and (place := free(name)) is not None:
                found[role] = place
    required = wanted.required(bool(labels))
    if "text_pair" in wanted.roles and ("text_pair" in required or "text" not in dict(chosen)):
        for name in _SECOND_TEXT.split():
            if "text_pair" not in found and (place := free(name)) is not None:
                found["text_pair"] = place
    if missing := [role for role in required if role not in found]:
        flags = " and ".join(map(column_flag, missing))
        raise InputError(f"found no {' or '.join(missing)} column, so name it with {flags}")
    if labels is False:
        found.pop("label", None)
    return found


def _chosen_position(names: Sequence[str], keys: list[str], role: str, name: str) -> int:
    if names.count(name) == 1:
        return names.index(name)
    if keys.count(name_key(name)) == 1:
        return keys.index(name_key(name))
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    problem = "several columns are" if name_key(name) in keys else "no column is"
    raise InputError(f"{problem} called {name!r} ({column_flag(role)})")

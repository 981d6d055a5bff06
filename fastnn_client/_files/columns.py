"""Which column holds what."""

import re
from collections.abc import Mapping, Sequence

from fastnn_client._errors import InputError
from fastnn_client._files.options import ReadOptions, column_flag
from fastnn_client.processors.cells import fold
from fastnn_client.processors.file_columns import ID_NAMES

Roles = dict[str, int]  # the place of each role's column

_SECOND_TEXT = "text_pair sentence2 sentence_b text2 text_b question2 hypothesis"
_PAIRS = (
    "text+text_pair sentence1+sentence2 sentence_a+sentence_b text1+text2 text_a+text_b "
    "question1+question2 premise+hypothesis query+passage query+document question+sentence "
    "question+passage"
)


def name_key(name: str) -> str:
    """The form in which column names are compared, so `Sentence 1` is `sentence1`."""
    return re.sub(r"[\s_\-]+", "", fold(name))


def known_names(options: ReadOptions) -> set[str]:
    """The keys of all the names that mark a row as the header."""
    names = [*" ".join(options.wanted.roles.values()).split(), *options.columns.values()]
    if "text_pair" in options.wanted.roles:
        names += _PAIRS.replace("+", " ").split()
    return {name_key(name) for name in names if not name.isdecimal()}


def find_columns(names: Sequence[str], options: ReadOptions) -> Roles:
    """Give each role's position among `names`, or say which flag would."""
    wanted, keys, found = options.wanted, list(map(name_key, names)), chosen_columns(names, options)
    if options.any_columns:
        return found

    def free(name: str) -> int | None:
        key, taken = name_key(name), found.values()
        places = [at for at, own in enumerate(keys) if own == key and at not in taken]
        if len(places) > 1:
            raise InputError(f"{len(places)} columns are called {name!r}, so give one's number")
        return places[0] if places else None

    def look_for(roles: Mapping[str, str]) -> None:
        for role, usual in roles.items():
            for name in usual.split():
                if role not in found and (place := free(name)) is not None:
                    found[role] = place

    if not found.keys() & wanted.instead.keys():
        paired = "text_pair" in wanted.inputs
        for first, second in (pair.split("+") for pair in _PAIRS.split()):
            if paired and "text" not in found:
                text, pair = free(first), found.get("text_pair", free(second))
                if text is not None and pair is not None:
                    found |= {"text": text, "text_pair": pair}
        look_for(wanted.inputs)
        needed = "text_pair" in wanted.missing(found, options.needs_label)
        if paired and (needed or "text" not in options.columns):
            look_for({"text_pair": _SECOND_TEXT})
        for role, usual in wanted.instead.items():
            if not found.keys() & {wanted.main, *wanted.instead}:
                look_for({role: usual})
    look_for({"label": wanted.label, "id": ID_NAMES} | {name: name for name in wanted.extras})
    return require_roles(found, names, options)


def require_roles(found: Roles, names: Sequence[str], options: ReadOptions) -> Roles:
    if missing := options.wanted.missing(found, options.needs_label):
        roles = " or ".join(map(options.wanted.role_name, missing))
        flags = " and ".join(map(column_flag, missing))
        raise InputError(f"found no {roles} column, so name it with {flags}; {_listed(names)}")
    return found


def chosen_columns(names: Sequence[str], options: ReadOptions) -> Roles:
    found = {role: position(names, own, column_flag(role)) for role, own in options.columns.items()}
    if len(set(found.values())) < len(found):
        raise InputError("one column was named for two purposes")
    return found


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

"""`--option NAME=VALUE` as the arguments of a processor's constructor."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from fastnn_client._errors import InputError


def read_options(texts: Mapping[str, str], kind: type[Any]) -> dict[str, Any]:
    """Each value as JSON where the argument takes that, and else as the text that it is."""
    try:
        parameters = list(inspect.signature(kind.__init__, eval_str=True).parameters.values())[1:]
    except NameError:  # an annotation that was imported for type checkers alone
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    takes_any = kind.__init__ is not object.__init__ and any(
        one.kind is one.VAR_KEYWORD for one in parameters
    )
    named = (one for one in parameters if one.kind in (one.KEYWORD_ONLY, one.POSITIONAL_OR_KEYWORD))
    known = {one.name: one.annotation for one in named}
    options = {}
    for given, text in texts.items():
        name = given.replace("-", "_")
        if name not in known and not takes_any:
            listed = ", ".join(one for one in known if known[one] is not Any) or "none"
            raise InputError(f"--option {name}: {kind.__name__} takes {listed}")
        parsed: Any = {"true": True, "false": False}.get(text.strip().lower(), text)
        with suppress(ValueError):
            parsed = json.loads(text)
        wanted = known.get(name, Any)
        fitting = [value for value in (parsed, text) if _fits(value, wanted)]
        if not fitting:
            raise InputError(f"--option {name} takes {_described(wanted)}, not {parsed!r}")
        options[name] = fitting[0]
    return options


def _alternatives(wanted: Any) -> tuple[Any, ...]:
    return get_args(wanted) if get_origin(wanted) in (Union, UnionType) else (wanted,)


def _fits(value: Any, wanted: Any) -> bool:
    for one in _alternatives(wanted):
        kind = get_origin(one) or one
        if kind is Literal:
            fits = value in get_args(one)
        elif kind in (Sequence, list, tuple):
            fits = isinstance(value, list)
        elif kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
            fits = True
        else:
            fits = isinstance(value, float | int if kind is float else kind)
        if fits:
            return True
    return False


def _described(wanted: Any) -> str:
    if any(get_origin(one) in (Sequence, list, tuple) for one in _alternatives(wanted)):
        return 'a JSON list, such as ["no","yes"] or [32,64]'
    return str(getattr(wanted, "__name__", wanted))

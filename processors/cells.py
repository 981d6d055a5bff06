"""Checks single values, and reads those that a table can only hold as text."""

import json
import math
import re
import unicodedata
from typing import Any

from fastnn_client._errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,'"]+)""")


class Blank(str):
    """An empty cell that may pass for a text, as nothing is scored against it."""


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def exact_text(value: object, what: str) -> str:
    """A text as it stands, for those that character offsets point into."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        value = str(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        if isinstance(value, Blank):
            return str(value)
        raise InputError(f"the {what} is empty; fill it in, or take the example out")
    if not isinstance(value, str):
        raise InputError(f"the {what} should be text, not {shown(value)}")
    if not value.isascii() and _SURROGATE.search(value):
        raise InputError(f"the {what} holds half of a surrogate pair, which is no character")
    return value


def clean_text(value: object, what: str) -> str:
    return unicodedata.normalize("NFC", exact_text(value, what).strip())


def number(value: object, what: str) -> float:
    text = value
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip().replace("\N{MINUS SIGN}", "-")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise InputError(
                f"the comma in the {what} {value!r} may mark decimals or thousands; use a point"
            )
        text = text.replace(",", ".").replace("_", " ")
    try:
        if isinstance(text, str | int | float) and math.isfinite(result := float(text)):
            return result
    except (ValueError, OverflowError):
        pass
    raise InputError(f"the {what} should be a finite number, not {shown(value)}")


def as_list(value: object, what: str) -> list[Any]:
    if isinstance(value, str) and (items := written_list(value)) is not None:
        return items
    if not isinstance(value, list):
        raise InputError(f"the {what} should be a list, not {shown(value)}")
    return value


def written_list(text: str) -> list[Any] | None:
    """Read a list as JSON, Python or numpy print it. Give `None` for other text."""
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        items = _ITEM.findall(text[1:-1])
    if any(bare and not re.fullmatch(r"[-+.\de]+", bare) for _, _, bare in items):
        return None
    return [re.sub(r"""\\(['"\\])""", r"\1", "".join(item)) for item in items]


def objects(parent: dict[str, Any], key: str, where: str) -> list[dict[str, Any]]:
    """The list of JSON objects under `key`."""
    items = parent.get(key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{where}: {key!r} should be a list of objects, not {shown(items)}")
    return items


def fold(text: str) -> str:
    """Drop the differences of case, width and outer space that people do not see."""
    return unicodedata.normalize("NFKC", text).strip().casefold()

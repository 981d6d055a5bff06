"""The form in which names and labels are compared."""

import unicodedata


def fold(text: str) -> str:
    """Drop the differences of case, width and outer space that people do not see."""
    return unicodedata.normalize("NFKC", text).strip().casefold()

"""Matching the labels in a dataset to a model's."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from fastnn_client._values.errors import InputError
from fastnn_client._values.folding import fold
from fastnn_client.processors._shared.example_errors import UnknownLabel

_MOST_LISTED = 20


class Labels:
    """A model's label names, by id."""

    def __init__(self, names: Sequence[str] | Mapping[int, str]) -> None:
        if isinstance(names, Mapping):
            by_id = {int(key): name for key, name in names.items()}
            names = [by_id.get(i, f"LABEL_{i}") for i in range(max(by_id, default=-1) + 1)]
        self.names = tuple(map(str, names))
        self._ids: dict[str, list[int]] = {}
        for label_id, name in enumerate(self.names):
            self._ids.setdefault(fold(name), []).append(label_id)
        self._named_by_numbers = all(name.isdigit() for name in self._ids)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._ids

    def check_count(self, logits: int) -> None:
        """Refuse a model that scores another number of labels."""
        if logits != len(self):
            raise InputError(
                f"the processor has {len(self)} labels, but the model scores {logits}: "
                "are they from the same checkpoint?"
            )

    def find(self, label: Any) -> int:
        """The id of a label given as a name in any case, as an id, or as an id in text.

        A name wins over an id, so a model whose labels are "1" to "5" takes them as written.
        """
        label = label.item() if getattr(label, "ndim", None) == 0 else label
        if isinstance(label, str):
            matches = self._ids.get(fold(label), [])
            if len(matches) > 1:
                matches = [i for i in matches if self.names[i] == label.strip()] or matches
            if len(matches) > 1:
                raise InputError(f"the label {label!r} names the ids {matches}: give the id")
            if matches:
                return matches[0]
        number = as_number(label)
        if number is not None and number.is_integer():
            label_id = int(number)
            named = self._ids.get(str(label_id), [label_id])[0]
            if isinstance(label, str) and self._named_by_numbers:
                # "0" among the names "1" to "5" is a mistake, and no id.
                label_id = named if str(label_id) in self._ids else -1
            elif named != label_id:
                raise InputError(
                    f"the label {label!r} could be an id or the name of label {named}: "
                    "give names as strings"
                )
            if 0 <= label_id < len(self):
                return label_id
        listed = ", ".join(self.names[:_MOST_LISTED]) + (", ..." * (len(self) > _MOST_LISTED))
        raise UnknownLabel(
            f"unknown label {label!r:.80}; the model's are {listed} (ids 0 to {len(self) - 1})"
        )


def require_score(label: Any) -> float:
    """A label that must be a finite number."""
    number = as_number(label)
    if number is None or not math.isfinite(number):
        raise InputError(f"the label must be a number, not {label!r:.80}")
    return number


def as_number(value: Any) -> float | None:
    """A number, also from text or a tensor of one element, or else None."""
    if isinstance(value, str | numbers.Real) or getattr(value, "ndim", None) == 0:
        try:
            return float(value)
        except (ValueError, OverflowError):
            return None
    return None

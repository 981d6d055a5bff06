"""Matching the labels in a dataset to a model's."""

import logging
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastnn_client import InputError, ServedModel
from fastnn_client.processors.cells import fold
from fastnn_client.processors.examples import LABEL_KEYS, UnknownLabel

_log = logging.getLogger(__name__)

_MOST_LISTED = 20
_MOST_REMEMBERED = 10_000
_SHORTEST_FORM = 3  # of a name that stands for a longer one
_TRUTH_VALUES = {"false": 0, "true": 1}


class ClassId(int):
    """A dataset's id for a class, with the dataset's names. The model's id may be another."""

    classes: tuple[str, ...]

    def __new__(cls, number: int, classes: tuple[str, ...] = ()) -> "ClassId":
        made = super().__new__(cls, number)
        made.classes = classes
        return made

    @property
    def name(self) -> str:
        return self.classes[self]


class CheckpointLabels(dict[int, str]):
    """Names that a checkpoint gave, and not the user. A served version's own replace them."""


class Labels:
    """A model's label names, by id."""

    def __init__(self, names: Sequence[str] | Mapping[int, str]) -> None:
        self._from_checkpoint = isinstance(names, CheckpointLabels)
        if isinstance(names, Mapping):
            by_id = {int(key): name for key, name in names.items()}
            names = [by_id.get(i, f"LABEL_{i}") for i in range(max(by_id, default=-1) + 1)]
        self.names = tuple(map(str, names))
        self._ids: dict[str, list[int]] = {}
        for label_id, name in enumerate(self.names):
            self._ids.setdefault(fold(name), []).append(label_id)
        self._named_by_numbers = all(name.isdigit() for name in self._ids)
        self.are_placeholders = all(name == f"LABEL_{i}" for i, name in enumerate(self.names))
        self._found: dict[str | int, int] = {}
        self._by_name: dict[tuple[str, ...], bool] = {}

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._ids

    def for_model(self, model: ServedModel) -> "Labels":
        """These labels, or the served version's where a checkpoint gave others."""
        served = model.record.labels if self._from_checkpoint else None
        if served is None or served == self.names:
            return self
        if not self.are_placeholders:
            _log.warning(
                "The checkpoint has the labels %s, but model %r was exported with %s. Its own "
                "are used.",
                *(_listed(self.names), model.name, _listed(served)),
            )
        return Labels(CheckpointLabels(enumerate(served)))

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
        if type(label) is ClassId:
            same = label < len(self) and label.name == self.names[label]
            if same or not self.goes_by_name(label):
                return self._checked(int(label), label)
            label = label.name
        if type(label) not in (str, int):
            return self._look_up(label)
        if (label_id := self._found.get(label)) is None:
            label_id = self._look_up(label)
            if len(self._found) < _MOST_REMEMBERED:
                self._found[label] = label_id
        return label_id

    def goes_by_name(self, label: ClassId, knows: Callable[[str], bool] | None = None) -> bool:
        """Whether its dataset's classes are matched to the model's labels by name, and not by id.

        Args:
            label: Any label of the dataset.
            knows: Whether a name is the model's, where a task takes other spellings too.
        """
        if (decided := self._by_name.get(label.classes)) is None:
            decided = self._match_by_name(label.classes, knows or self.__contains__)
            self._by_name[label.classes] = decided
        return decided

    def _match_by_name(self, classes: Sequence[str], knows: Callable[[str], bool]) -> bool:
        if all(map(knows, classes)) or self.are_placeholders:
            return all(map(knows, classes))
        # IMDb's "neg" and "pos" for a model's "NEGATIVE" and "POSITIVE", say.
        alike = [self._ids_like(name) for name in classes]
        return alike != [[label_id] for label_id in range(len(self))]

    def _ids_like(self, name: str) -> list[int]:
        """The ids of a name, or else of its longer and shorter forms."""
        own = fold(name)
        return self._ids.get(own) or [
            label_id
            for other, ids in self._ids.items()
            if min(len(own), len(other)) >= _SHORTEST_FORM
            and (other.startswith(own) or own.startswith(other))
            for label_id in ids
        ]

    def _look_up(self, label: Any) -> int:
        label = label.item() if getattr(label, "ndim", None) == 0 else label
        if isinstance(label, bool) and str(label) in self:
            label = str(label)
        if isinstance(label, str):
            matches = self._ids.get(fold(label), [])
            if len(matches) > 1:
                matches = [i for i in matches if self.names[i] == label.strip()] or matches
            if len(matches) > 1:
                raise InputError(f"the label {label!r} names the ids {matches}: give the id")
            if matches:
                return matches[0]
            if fold(label) in _TRUTH_VALUES:
                return self._checked(_TRUTH_VALUES[fold(label)], label)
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
            return self._checked(label_id, label)
        return self._checked(-1, label)

    def _checked(self, label_id: int, label: Any) -> int:
        if not 0 <= label_id < len(self):
            raise UnknownLabel(
                f"unknown label {label!r:.80}; the model's are {_listed(self.names)} "
                f"(ids 0 to {len(self) - 1})"
            )
        return label_id


def has_named_label(example: Any) -> bool:
    """Whether the example gives its label by name, and not as a bare id."""
    fields = example if isinstance(example, Mapping) else {}
    label = next((fields[key] for key in (*LABEL_KEYS, "tags") if key in fields), None)
    label = label[0] if isinstance(label, list | tuple) and label else label
    return isinstance(label, ClassId) or (isinstance(label, str) and as_number(label) is None)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + ", ..." * (len(items) > _MOST_LISTED)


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

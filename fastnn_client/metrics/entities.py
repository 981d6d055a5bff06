"""Entities in a sequence of tags, and their F1."""

from collections.abc import Sequence

from fastnn_client._values.errors import InputError
from fastnn_client.metrics.classification import f1_score

OUTSIDE = "O"

# BILOU's and BMES's letters mean what IOBES's do.
_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S", "M": "I"}


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's prefix (B, I, E, S or O) and its kind. A bare kind counts as inside one."""
    tag = tag.strip()
    if tag.upper() == OUTSIDE:
        return OUTSIDE, OUTSIDE
    if tag[1:2] in ("-", "_") and tag[0].upper() in _PREFIXES:
        return _PREFIXES[tag[0].upper()], tag[2:].strip()
    return ("B" if tag == "B" else "I"), (tag if tag not in ("B", "I") else "_")


def find_entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's kind, first word and past-the-last word.

    As in CoNLL's scorer, `I-` also begins an entity, so IO, IOB1, IOB2 and IOBES all read alike.
    """
    entities: list[tuple[str, int, int]] = []
    open_kind = None
    for position, (prefix, kind) in enumerate(map(split_tag, tags)):
        if prefix in "IE" and kind == open_kind:
            entities[-1] = (kind, entities[-1][1], position + 1)
        elif prefix != OUTSIDE:
            entities.append((kind, position, position + 1))
        open_kind = kind if prefix in "BI" else None
    return entities


class EntityScores:
    """`f1`, `precision` and `recall` over whole entities, as seqeval gives them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every update."""
        self._right = self._predicted = self._expected = 0

    def update(
        self, predictions: Sequence[Sequence[str]], targets: Sequence[Sequence[str]]
    ) -> None:
        """Take the predicted and the expected tags of each sentence."""
        for tags, expected_tags in zip(predictions, targets, strict=True):
            if len(tags) != len(expected_tags):
                raise InputError(f"{len(tags)} tags were predicted, {len(expected_tags)} expected")
            predicted, expected = set(find_entities(tags)), set(find_entities(expected_tags))
            self._right += len(predicted & expected)
            self._predicted += len(predicted)
            self._expected += len(expected)

    def compute(self) -> dict[str, float]:
        """The scores so far."""
        return {
            "f1": 100 * f1_score(self._right, self._predicted, self._expected),
            "precision": 100 * self._right / max(self._predicted, 1),
            "recall": 100 * self._right / max(self._expected, 1),
        }

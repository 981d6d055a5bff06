"""Entities in a sequence of tags, and their F1."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from fastnn_client._errors import InputError
from fastnn_client.metrics.base import ClassScores, Score, SummedMetric
from fastnn_client.metrics.classification import class_scores, match_scores
from fastnn_client.metrics.intervals import Estimate, Floats

OUTSIDE = "O"

# BILOU's and BMES's letters mean what IOBES's do.
_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S", "M": "I"}


@lru_cache(maxsize=4096)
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
    for position, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_kind = None
            continue
        prefix, kind = split_tag(tag)
        if prefix in "IE" and kind == open_kind:
            entities[-1] = (kind, entities[-1][1], position + 1)
        elif prefix != OUTSIDE:
            entities.append((kind, position, position + 1))
        open_kind = kind if prefix in "BI" else None
    return entities


class EntityScores(SummedMetric):
    """`f1`, `precision` and `recall` over whole entities, as seqeval gives them."""

    scores: ClassVar[Mapping[str, Score]] = {"f1": Score(), "precision": Score(), "recall": Score()}

    def reset(self) -> None:
        super().reset()
        self._kinds: list[Counter[str]] = [Counter(), Counter(), Counter()]

    def statistics(
        self, predictions: Sequence[Sequence[str]], targets: Sequence[Sequence[str]]
    ) -> list[list[int]]:
        """Each sentence's right, predicted and expected entities, from its two lists of tags."""
        rows = []
        for tags, expected_tags in zip(predictions, targets, strict=True):
            if len(tags) != len(expected_tags):
                raise InputError(f"{len(tags)} tags were predicted, {len(expected_tags)} expected")
            predicted, expected = set(find_entities(tags)), set(find_entities(expected_tags))
            found = predicted & expected, predicted, expected
            for kinds, entities in zip(self._kinds, found, strict=True):
                for kind, _, _ in entities:
                    kinds[kind] += 1
            rows.append([len(entities) for entities in found])
        return rows

    def scores_from(self, totals: Floats) -> dict[str, float]:
        return match_scores(*totals.tolist())

    def estimates(self) -> dict[str, Estimate]:
        entities = max(self._kinds[-1].total(), 1)
        return {name: replace(one, trials=entities) for name, one in super().estimates().items()}

    def per_class(self) -> list[ClassScores]:
        names = sorted(set().union(*self._kinds))
        return [class_scores(name, *(kinds[name] for kinds in self._kinds)) for name in names]

"""Accuracy and macro F1."""

from collections import Counter

import torch

from fastnn_client._values.errors import InputError

IGNORED = -100  # torch's and transformers' label for a position that does not count


def f1_score(right: int, predicted: int, expected: int) -> float:
    """F1 from 0 to 1, given how many items were right, predicted and expected."""
    return 2 * right / (predicted + expected) if right else 0.0


class ClassificationScores:
    """`accuracy`, and `f1` averaged over the labels that were expected or predicted.

    It counts in integers, so the scores do not depend on the order or the size of batches.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every update."""
        self._right: Counter[int] = Counter()
        self._predicted: Counter[int] = Counter()
        self._expected: Counter[int] = Counter()

    def update(self, scores: torch.Tensor, targets: torch.Tensor) -> None:
        """Take scores with the classes on the last axis, and the ids expected."""
        if scores.shape[:-1] != targets.shape:
            raise InputError(
                f"scores of shape {list(scores.shape)} do not fit targets of {list(targets.shape)}"
            )
        if scores.isnan().any():
            raise InputError("the model gave NaN")
        counted = targets != IGNORED
        predicted, expected = scores.argmax(-1)[counted], targets[counted]
        unknown = expected[(expected < 0) | (expected >= scores.shape[-1])]
        if len(unknown):
            last = scores.shape[-1] - 1
            raise InputError(f"unknown label {unknown[0].item()}; the model's ids are 0 to {last}")
        self._predicted.update(predicted.tolist())
        self._expected.update(expected.tolist())
        self._right.update(expected[predicted == expected].tolist())

    def compute(self) -> dict[str, float]:
        """The scores so far."""
        if not self._expected:
            raise InputError(f"every label is {IGNORED}, so there is nothing to score")
        labels = sorted(self._expected | self._predicted)
        each = [f1_score(self._right[i], self._predicted[i], self._expected[i]) for i in labels]
        return {
            "accuracy": 100 * self._right.total() / self._expected.total(),
            "f1": 100 * sum(each) / len(each),
        }


class MultiLabelScores:
    """`accuracy` as the share of examples with every label right, and macro `f1`."""

    def __init__(self, threshold: float = 0.5) -> None:
        self._threshold = threshold
        self.reset()

    def reset(self) -> None:
        """Forget every update."""
        self._examples = self._all_right = 0
        self._counts = torch.zeros(3, 1, dtype=torch.int64)

    def update(self, scores: torch.Tensor, targets: torch.Tensor) -> None:
        """Take probabilities, and targets of 0 and 1 in the same shape."""
        predicted, expected = scores > self._threshold, targets.bool()
        self._examples += len(scores)
        self._all_right += int((predicted == expected).all(-1).sum())
        self._counts = self._counts + torch.stack([predicted & expected, predicted, expected]).sum(
            1
        )

    def compute(self) -> dict[str, float]:
        """The scores so far."""
        each = [f1_score(*counts) for counts in self._counts.T.tolist() if any(counts)]
        return {
            "accuracy": 100 * self._all_right / self._examples,
            "f1": 100 * sum(each) / len(each) if each else 0.0,
        }

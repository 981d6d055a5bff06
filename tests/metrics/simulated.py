"""Made-up models and data. Each function draws `n` examples, and gives a metric's two inputs.

With one seed, `model=0` and `model=1` are two equally good models on the same examples.
"""

import numpy as np
import torch

from fastnn_client._runs.metric_set import MetricSet


def score(metric, predictions, targets):
    """In two updates, so that accumulating is tested too."""
    for part in (slice(1), slice(1, None)):
        metric.update(predictions[part], targets[part])
    return metric.compute()


def scored(metric, *inputs):
    """What `evaluate` makes of a metric. Thousands of simulated runs cannot wait for a server."""
    metrics = MetricSet(None, {"scores": metric()})
    metrics.update(*inputs)
    return metrics


def generators(seed, model):
    return np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1 + model])


def luck(data, own, shape):
    """Uniform numbers, half of which the two models share, as both find some examples hard."""
    return np.where(data.random(shape) < 0.5, data.random(shape), own.random(shape))


def classes(n, seed, model=0, accuracy=0.8, count=3):
    data, own = generators(seed, model)
    weights = 1 / np.arange(2, count + 2) ** 0.5
    labels = data.choice(count, n, p=weights / weights.sum())
    wrong = (labels + own.integers(1, count, n)) % count
    predicted = np.where(luck(data, own, n) < accuracy, labels, wrong)
    return torch.eye(count)[predicted], torch.tensor(labels)


def label_sets(n, seed, model=0):
    data, own = generators(seed, model)
    labels = data.random((n, 4)) < [0.5, 0.4, 0.3, 0.2]
    return torch.tensor(labels ^ (luck(data, own, (n, 4)) < 0.1)).float(), torch.tensor(labels)


def tags(n, seed, model=0):
    data, own = generators(seed, model)
    expected = data.choice(["O", "B-X", "B-Y"], (n, 6), p=[0.6, 0.25, 0.15])
    hard = data.random((n, 1)) * 0.5  # errors come together in a sentence
    predicted = np.where(luck(data, own, (n, 6)) < hard, own.choice(["O", "B-X"], (n, 6)), expected)
    return predicted.tolist(), expected.tolist()


def answers(n, seed, model=0):
    data, own = generators(seed, model)
    choices = np.array(["red fox", "red", "big red fox", "dog"])
    given = choices[np.searchsorted([0.7, 0.8, 0.88], luck(data, own, n))]
    return given.tolist(), [["red fox"]] * n


def similarities(n, seed, model=0, noise=0.6):
    data, own = generators(seed, model)
    truth = data.normal(size=n)
    return torch.tensor(truth + noise * own.normal(size=n)), torch.tensor((2 * truth).round())


def amounts(n, seed, model=0, outputs=1, noise=0.6):
    data, own = generators(seed, model)
    truth = data.normal(size=(n, outputs))
    return torch.tensor(truth + noise * own.normal(size=truth.shape)), torch.tensor(truth)


def rankings(n, seed, model=0):
    data, own = generators(seed, model)
    grades = data.choice(4, (n, 150), p=[0.96, 0.02, 0.01, 0.01])
    found = np.argsort(-grades * data.random((n, 1)) - own.normal(size=grades.shape))
    return found.tolist(), [dict(enumerate(own)) for own in grades.tolist()]


def boxes(n, seed, model=0, count=3):
    data, own = generators(seed, model)
    corners = data.uniform(0, 300, (n, 4, 2))
    true = np.concatenate([corners, corners + data.uniform(40, 90, (n, 4, 2))], -1)
    labels, present = data.integers(count, size=(n, 4)), data.random((n, 4)) < 0.6
    found = true + own.normal(size=(n, 4, 4)) * data.uniform(1, 8, (n, 1, 1))
    scores, given = own.random((n, 4)) + 0.4 * present, luck(data, own, (n, 4)) < 0.85

    def images(kept, **columns):
        return [{k: torch.from_numpy(v[i][kept[i]]) for k, v in columns.items()} for i in range(n)]

    crowds, areas = data.random((n, 4)) < 0.05, np.ones((n, 4))
    return (
        images(given, boxes=found, labels=labels, scores=scores),
        images(present, boxes=true, labels=labels, iscrowd=crowds.astype(int), area=areas),
    )


def sentences(n, seed, model=0, errors=0.15):
    """Texts with some words replaced, more of them in some texts than in others."""
    data, own = generators(seed, model)
    vocabulary = np.array(["one", "two", "three", "four", "five", "six", "seven", "eleven"])
    words, lengths = data.choice(vocabulary, (n, 12)), data.integers(4, 13, n)
    wrong = luck(data, own, (n, 12)) < data.exponential(errors, (n, 1))
    said = np.where(wrong, own.choice(vocabulary, (n, 12)), words)
    return [
        [" ".join(w[:k]) for w, k in zip(x.tolist(), lengths, strict=True)] for x in (said, words)
    ]


def translations(n, seed, model=0):
    said, references = sentences(n, seed, model)
    return said, [[reference] for reference in references]


def likelihoods(n, seed, model=0):
    data, own = generators(seed, model)
    tokens = data.integers(10, 200, n)
    logprobs = -own.gamma(tokens, data.normal(3.4, 0.4, n))
    scored, sizes = np.c_[logprobs, tokens], np.c_[tokens * data.uniform(0.7, 0.8, n), 4 * tokens]
    return scored.tolist(), sizes.round().tolist()

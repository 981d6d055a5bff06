"""Each metric against an independent reference."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from torchmetrics.functional.text import squad

from fastnn_client import InputError
from fastnn_client.metrics.classification import ClassificationScores, MultiLabelScores
from fastnn_client.metrics.entities import EntityScores
from fastnn_client.metrics.spearman import Spearman
from fastnn_client.metrics.squad import SquadScores


def score(metric, predictions, targets):
    """In two updates, so that accumulating is tested too."""
    for part in (slice(1), slice(1, None)):
        metric.update(predictions[part], targets[part])
    return metric.compute()


@pytest.mark.parametrize(
    ("data", "predictions", "exact_match", "f1"),
    [
        ("dev-v1.1", "predictions-v1.1-bert-ensemble", 86.2062, 92.1956),
        ("dev-v2.0", "predictions-v2.0-bert-single", 78.7417, 81.7753),
    ],
)
def test_squad_gives_its_own_scorers_answers(shared_data, data, predictions, exact_match, f1):
    articles, answers = (
        json.loads((shared_data / "squad" / f"{name}.json").read_bytes())
        for name in (data, predictions)
    )
    questions = [q for a in articles["data"] for p in a["paragraphs"] for q in p["qas"]]
    targets = [[answer["text"] for answer in q["answers"]] for q in questions]
    scores = score(SquadScores(), [answers[q["id"]] for q in questions], targets)
    assert scores == pytest.approx({"exact_match": exact_match, "f1": f1}, abs=5e-5)


phrases = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "dog's", "é"])).map(" ".join)


@given(phrases, st.lists(phrases.map("cat {}".format), min_size=1))
def test_squad_equals_torchmetrics(prediction, answers):
    target = {"id": "1", "answers": {"text": answers}}
    expected = squad({"id": "1", "prediction_text": prediction}, target)
    scores = score(SquadScores(), [prediction], [answers])
    assert scores == pytest.approx({name: float(x) for name, x in expected.items()}, abs=1e-4)


def test_a_question_without_an_answer_wants_an_empty_one():
    assert score(SquadScores(), ["", "x", ""], [[], [], ["x"]])["f1"] == pytest.approx(100 / 3)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_accuracy_and_macro_f1_equal_scikit_learns(pairs):
    predicted, expected = torch.tensor(pairs).T
    assert score(ClassificationScores(), torch.eye(5)[predicted], expected) == pytest.approx(
        {
            "accuracy": 100 * sklearn.accuracy_score(expected, predicted),
            "f1": 100 * sklearn.f1_score(expected, predicted, average="macro"),
        }
    )


def test_ignored_targets_do_not_count_and_unknown_ones_are_refused():
    assert score(ClassificationScores(), torch.eye(2), torch.tensor([0, -100]))["accuracy"] == 100
    with pytest.raises(InputError, match="unknown label 2"):
        score(ClassificationScores(), torch.eye(2), torch.tensor([0, 2]))


def test_multi_label_scores_equal_scikit_learns():
    scores, noise = torch.rand(2, 50, 4, generator=torch.Generator().manual_seed(0))
    expected = (scores + noise > 1).int()
    assert score(MultiLabelScores(), scores, expected) == pytest.approx(
        {
            "accuracy": 100 * sklearn.accuracy_score(expected, scores > 0.5),
            "f1": 100 * sklearn.f1_score(expected, scores > 0.5, average="macro"),
        }
    )


tags = st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "XY")])


@given(st.lists(st.lists(st.tuples(tags, tags), min_size=1), min_size=1))
def test_entity_scores_equal_seqevals(sentences):
    predicted, expected = ([[pair[i] for pair in pairs] for pairs in sentences] for i in (0, 1))
    assert score(EntityScores(), predicted, expected) == pytest.approx(
        {
            name: 100 * getattr(seqeval, f"{name}_score")(expected, predicted, zero_division=0)
            for name in ("f1", "precision", "recall")
        }
    )


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(-9, 9, width=32))))
def test_spearman_equals_scipys_with_ties(pairs):
    first, second = torch.tensor([(0, 0), (1, 1), *pairs]).T
    expected = 100 * spearmanr(first, second).statistic
    assert score(Spearman(), first, second)["spearman"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("labels", [[1.0, 1.0], [1.0, float("nan")]])
def test_an_undefined_correlation_is_an_error(labels):
    with pytest.raises(InputError, match="undefined"):
        score(Spearman(), torch.tensor([1.0, 2.0]), torch.tensor(labels))

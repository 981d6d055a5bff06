import shutil

import pytest
import torch
import torchmetrics
from scipy.stats import spearmanr
from sklearn import metrics as sklearn
from text import tiny_checkpoints as tiny
from torch.utils.data import DataLoader, TensorDataset

from fastnn_client import InputError, ServerError, evaluate
from fastnn_client.processors import (
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    TokenizedProcessor,
)

TOKENIZER = tiny.wordpiece_tokenizer()
TEXTS = [tiny.sentence(1 + 13 * i % 60, i) for i in range(101)]
LABELS = torch.arange(101) % 3
ENCODED = TOKENIZER(TEXTS, padding=True, truncation=True, return_tensors="pt")
EXAMPLES = [
    {"text": text, "label": tiny.SENTIMENTS[i % 3].upper(), "source": f"a.csv:{i}"}
    for i, text in enumerate(TEXTS)
]


@pytest.fixture(scope="module")
def client(served):
    with served.client("sentiment") as client:
        yield client


@pytest.fixture(scope="module")
def processor(client):
    return TextClassificationProcessor.from_client(client)


@pytest.fixture(scope="module")
def scores(served):
    return served.modules["sentiment"](**ENCODED).logits.softmax(-1).detach()


@pytest.fixture(scope="module")
def expected(scores):
    return pytest.approx(
        {
            "accuracy": 100 * sklearn.accuracy_score(LABELS, scores.argmax(-1)),
            "f1": 100 * sklearn.f1_score(LABELS, scores.argmax(-1), average="macro"),
        }
    )


def test_the_report_holds_the_scores_and_how_they_came_about(client, processor, scores, expected):
    report = evaluate(client, iter(EXAMPLES), processor)
    assert report.metrics == expected
    assert (report.examples, report.task) == (101, "text-classification")
    assert (report.model_name, report.model_version, report.protocol) == ("sentiment", "1", "grpc")
    assert 0 < report.truncated == sum(len(TOKENIZER.tokenize(text)) > 62 for text in TEXTS)
    assert report.confusion.labels == tuple(tiny.SENTIMENTS)
    matrix = sklearn.confusion_matrix(LABELS, scores.argmax(-1))
    assert list(map(list, report.confusion.counts)) == matrix.tolist()
    worst = scores[range(101), LABELS].argsort()[:3].tolist()
    assert [(m.source, m.input) for m in report.worst_errors[:3]] == [
        (f"a.csv:{i}", TEXTS[i]) for i in worst
    ]
    assert 0 < report.latency.p50_ms <= report.latency.max_ms <= 1000 * report.seconds
    assert sum(report.latency.counts) == report.latency.requests > 1


def test_every_way_to_give_the_data_scores_alike(client, processor, expected):
    rows = [{**{k: v[i] for k, v in ENCODED.items()}, "labels": LABELS[i]} for i in range(101)]
    pairs = [(row, int(row["labels"])) for row in rows]
    positional = TensorDataset(*(ENCODED[i.name] for i in client.spec.inputs), LABELS)
    unpadded = {**TOKENIZER(TEXTS), "label": LABELS}
    for arguments in [
        (DataLoader(rows, 50),),
        (DataLoader(pairs, 8, shuffle=True),),
        (DataLoader(positional, 10),),
        (DataLoader(pairs, None),),
        (processor.process_batch(EXAMPLES),),
        (unpadded, TokenizedProcessor.from_client(client)),
    ]:
        report = evaluate(client, *arguments)
        assert (report.metrics, report.examples) == (expected, 101)
        assert sum(map(sum, report.confusion.counts)) == 101


class Counting:
    seen = 0

    def update(self, predictions, targets):
        self.seen += len(targets)

    def compute(self):
        return {"rows": self.seen}


def test_your_metrics_keep_their_names_and_scale_and_start_afresh(client, processor, scores):
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    accuracy.update(LABELS, LABELS)
    recalls = torchmetrics.Recall("multiclass", num_classes=3, average=None)
    metrics = {"acc": accuracy, "recalls": recalls, "my": Counting()}
    assert evaluate(client, EXAMPLES, processor, metrics=metrics).metrics == {
        "acc": pytest.approx(sklearn.accuracy_score(LABELS, scores.argmax(-1))),
        "recalls": pytest.approx([*sklearn.recall_score(LABELS, scores.argmax(-1), average=None)]),
        "my_rows": 101,
    }
    collection = torchmetrics.MetricCollection({"acc": accuracy, "recalls": recalls})
    assert [*evaluate(client, EXAMPLES, processor, metrics=collection).metrics] == [
        "acc",
        "recalls",
    ]


def test_several_outputs_are_listed_until_one_is_chosen(served):
    ends = served.modules["answers"](**ENCODED).end_logits.argmax(-1)
    batches = [{**ENCODED, "labels": ends}]
    with served.client("answers", output_names={"ends": "end_logits"}) as client:
        with pytest.raises(InputError, match="start_logits, ends"):
            evaluate(client, batches)
        assert evaluate(client, batches, output="ends").metrics["accuracy"] == 100


def test_question_answering_is_scored_as_squad(served):
    examples = [{"question": "who", "context": tiny.sentence(90, i)} for i in range(4)]
    with served.client("answers", "http") as client:
        processor = QuestionAnsweringProcessor.from_client(client)
        answers = tiny.run_locally(processor, served.modules["answers"], examples)
        for example, text in zip(examples, ["no", *(a.text for a in answers[1:])], strict=True):
            example["answers"] = [text]
        report = evaluate(client, examples, processor)
    assert report.metrics == {"exact_match": 75, "f1": 75}
    assert [(m.source, m.expected) for m in report.worst_errors] == [("example 0", "no")]


def test_regression_is_scored_by_spearman(served):
    lengths, labels = [3, 1, 4, 1, 5, 9, 2], [2.0, 7.0, 1.0, 8.0, 2.0, 8.0, 1.0]
    examples = [{"text": "good " * n, "label": x} for n, x in zip(lengths, labels, strict=True)]
    rows = [{**TOKENIZER(e["text"]), "label": e["label"]} for e in examples]
    expected = pytest.approx(100 * spearmanr(lengths, labels).statistic)
    with served.client("picky") as client:
        processor = TextClassificationProcessor(TOKENIZER, labels=["score"])
        assert evaluate(client, examples, processor).metrics["spearman"] == expected
        assert evaluate(client, rows, TokenizedProcessor()).metrics["spearman"] == expected


def test_a_source_may_reuse_its_buffers(client, expected):
    def refilled():
        buffers = {name: value[:1].clone() for name, value in whole.items()}
        for start in range(101):
            for name, buffer in buffers.items():
                buffer.copy_(whole[name][start])
            yield buffers

    whole = {**ENCODED, "labels": LABELS}
    assert evaluate(client, refilled()).metrics == expected
    examples = ({name: value[0] for name, value in batch.items()} for batch in refilled())
    assert evaluate(client, examples, TokenizedProcessor()).metrics == expected


def test_a_failed_batch_fails_the_run(served):
    def batch(token):
        return (torch.full((2, 12), token), torch.ones(2, 12)), torch.tensor([1.0, 2.0])

    with served.client("picky") as client, pytest.raises(ServerError, match="batch 2.*unknown"):
        evaluate(client, [batch(5), batch(5), batch(1), batch(5)])


def test_a_batch_that_does_not_bind_is_the_one_named(served):
    batches = [(torch.zeros(2, width), torch.tensor([0, 1])) for width in (4, 4, 4, 5, 4)]
    with served.client("linear") as client, pytest.raises(InputError, match="^batch 3") as caught:
        evaluate(client, batches, concurrency=4)
    assert str(caught.value).count("batch 3") == 1


def test_bad_data_is_refused_with_its_place(client, processor):
    with pytest.raises(InputError, match=r"^a.csv:9: unknown label 'mixed'"):
        evaluate(client, [*EXAMPLES[:9], {**EXAMPLES[9], "label": "mixed"}], processor)
    with pytest.raises(InputError, match=r"^example 0: it has no 'label'"):
        evaluate(client, TEXTS, processor)
    with pytest.raises(InputError, match="no examples"):
        evaluate(client, [], processor)
    with pytest.raises(InputError, match="with a processor"):
        evaluate(client, EXAMPLES)
    with pytest.raises(InputError, match="5 targets"):
        evaluate(client, [(ENCODED, LABELS[:5])])
    with pytest.raises(InputError, match="no default metric"):
        evaluate(client, [(ENCODED, torch.rand(101, 2))])
    with pytest.raises(InputError, match="update and compute"):
        evaluate(client, EXAMPLES, processor, metrics={"acc": torchmetrics.Accuracy})


def test_the_version_stays_fixed_when_a_newer_one_is_loaded(served):
    folder, inputs = served.folder / "repository" / "versions", torch.zeros(8, 1)

    def batches(client):
        for number in range(12):
            if number == 6:
                shutil.copytree(folder / "1", folder / "2")
                client.server.load("versions")
            yield inputs, [1] * 8

    with served.client("linear") as other:
        with served.client("versions") as client:
            report = evaluate(client, batches(other))
        with served.client("versions") as client:
            newer = client.request(inputs)
    assert (newer.model_version, newer.logits.argmax(1).tolist()) == ("2", [2] * 8)
    assert (report.model_version, report.metrics["accuracy"]) == ("1", 100)

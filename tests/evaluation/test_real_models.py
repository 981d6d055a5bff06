"""Published checkpoints through Triton, beside independent references."""

import csv
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import transformers
from cli.serving import client_of
from seqeval.metrics import f1_score

from fastnn_client import evaluate, predict, read_examples
from fastnn_client.processors import (
    EmbeddingProcessor,
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    TokenClassificationProcessor,
)

pytestmark = pytest.mark.full

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"


def similarity_pairs(shared_data):
    with (shared_data / "stsb" / "stsb-en-dev.csv").open(newline="", encoding="utf-8") as file:
        return [dict(zip(("text", "text_pair", "label"), r, strict=True)) for r in csv.reader(file)]


def test_distilbert_answers_from_a_context_of_several_windows():
    filler = "The committee met again and discussed the budget at length. " * 60
    context = f"{filler}The lighthouse was built in 1874 by Marta Olsen. {filler}"
    with client_of("distilbert-squad") as client:
        processor = QuestionAnsweringProcessor.from_client(client)
        (answer,) = predict(client, [("Who built the lighthouse?", context)], processor)
    assert (answer.text, answer.start) == ("Marta Olsen", context.index("Marta"))


def test_sentiment_equals_the_pipelines(shared_data):
    texts = [pair["text"] for pair in similarity_pairs(shared_data)[::10]]
    with client_of(SENTIMENT) as client:
        results = predict(client, texts, TextClassificationProcessor.from_client(client))
    expected = transformers.pipeline("text-classification", SENTIMENT, device="cpu")(texts)
    assert [result.label for result in results] == [each["label"] for each in expected]
    assert [r.score for r in results] == pytest.approx([e["score"] for e in expected], abs=1e-3)


def test_entities_equal_the_pipelines_and_their_f1_seqevals(shared_data):
    every = read_examples(shared_data / "wikigold" / "wikigold.conll.txt", "token-classification")
    examples = list(islice(every, 0, None, 15))
    texts = [" ".join(example["tokens"]) for example in examples]
    with client_of(NER) as client:
        processor = TokenClassificationProcessor.from_client(client)
        of_texts, of_words = (predict(client, given, processor) for given in (texts, examples))
        report = evaluate(client, examples, processor)
    pipeline = transformers.pipeline("ner", NER, aggregation_strategy="first", device="cpu")
    assert [[(e.label, e.start, e.end) for e in result.entities] for result in of_texts] == [
        [(e["entity_group"], e["start"], e["end"]) for e in found] for found in pipeline(texts)
    ]
    expected = f1_score([e["tags"] for e in examples], [list(result.tags) for result in of_words])
    assert report.metrics["f1"] == pytest.approx(100 * expected)
    assert expected > 0.5


def test_minilm_scores_its_known_spearman(shared_data):
    with client_of("sentence-transformers/all-MiniLM-L6-v2") as client:
        processor = EmbeddingProcessor.from_client(client)
        report = evaluate(client, similarity_pairs(shared_data), processor)
    assert report.metrics["spearman"] == pytest.approx(86.72, abs=0.01)


def test_the_distillation_example_teaches_its_student():
    script = Path(__file__).parents[2] / "examples" / "distil.py"
    printed = subprocess.run(
        [sys.executable, script], check=True, stdout=subprocess.PIPE, text=True
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed.stdout)]
    assert losses[-1] < losses[0] / 2

from itertools import count, islice

import pytest
import torch
from text import tiny_checkpoints as tiny

from fastnn_client import InputError, ServerError, iter_predictions, predict
from fastnn_client.processors import (
    QuestionAnsweringProcessor,
    TextClassificationProcessor,
    TokenizedProcessor,
)

TEXTS = [tiny.sentence(1 + 13 * i % 50, i) for i in range(150)]
QUESTIONS = [("who works", tiny.sentence(3 + 37 * i % 150, i)) for i in range(25)]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_results_come_in_the_examples_order(served, protocol):
    with served.client("sentiment", protocol) as client:
        processor = TextClassificationProcessor.from_client(client)
        results = predict(client, iter(TEXTS), processor)
    batch = tiny.wordpiece_tokenizer()(TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = served.modules["sentiment"](**batch).logits.softmax(-1)
    scores = torch.tensor([result.scores for result in results])
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


def test_windows_in_different_requests_are_brought_together(served):
    with served.client("answers") as client:
        processor = QuestionAnsweringProcessor.from_client(client)
        answers = predict(client, QUESTIONS, processor, batch_tokens=200)
        by_hand = [
            answer
            for batch in processor.process_batch(QUESTIONS)
            for answer in processor.process_output_batch(client.request(batch), batch)
        ]
    expected = tiny.run_locally(processor, served.modules["answers"], QUESTIONS, mini_batch_size=1)
    for got in answers, by_hand:
        assert [(a.start, a.end) for a in got] == [(a.start, a.end) for a in expected]


def test_from_client_refuses_another_task_and_an_unknown_origin(served):
    with served.client("answers") as client, pytest.raises(InputError, match="question-answering"):
        TextClassificationProcessor.from_client(client)
    with served.client("picky") as client, pytest.raises(InputError, match="--checkpoint"):
        TextClassificationProcessor.from_client(client)


def test_fixed_sizes_are_filled_and_labels_stay_here(served):
    rows = [{"input_ids": [5] * length, "labels": 0} for length in (3, 12, 1, 40, 7)]
    with served.client("picky") as client:
        results = predict(client, rows, TokenizedProcessor())
    assert [result.tokens.item() for result in results] == [3, 12, 1, 12, 7]


def test_a_subclass_may_decode_whole_batches(served):
    class Counts(TokenizedProcessor):
        def decode_batch(self, outputs, rows):
            return outputs["tokens"].flatten().tolist()

    with served.client("picky") as client:
        assert predict(client, [[5, 5, 5], [5], [5, 5]], Counts()) == [3, 1, 2]


def test_a_failed_request_names_its_examples(served):
    rows = [{"input_ids": [5] * n, "source": f"a.jsonl:{n}"} for n in range(1, 11)]
    rows[4]["input_ids"][0] = 1
    message = "the request for a.jsonl:5; a.jsonl:6 failed.*unknown token"
    with served.client("picky") as client, pytest.raises(ServerError, match=message):
        predict(client, rows, TokenizedProcessor())


@pytest.mark.parametrize("count", [70, 3000])  # a longer run encodes ahead
def test_a_bad_example_costs_none_of_the_results_before_it(served, count):
    seen, good = [], [f"good {number}" for number in range(count)]
    with (
        served.client("sentiment") as client,
        pytest.raises(InputError, match=f"^example {count}: "),
    ):
        processor = TextClassificationProcessor.from_client(client)
        for example, _ in iter_predictions(client, [*good, 5, *good, 6], processor):
            seen.append(example)
    assert seen == good


def test_an_endless_source_is_read_only_so_far_ahead(served):
    read, ahead = count(), []
    with served.client("sentiment") as client:
        processor = TextClassificationProcessor.from_client(client)
        source = ({"text": "good", "id": number} for number in read)
        pairs = iter_predictions(client, source, processor, progress=False)
        for position, (example, _) in enumerate(islice(pairs, 5000)):
            if position % 1000 == 0:
                ahead.append(next(read) - example["id"])
        pairs.close()
    assert ahead[0] < 1000
    assert max(ahead) < 2500


def test_a_pipe_gets_no_progress_bar(served, capsys):
    with served.client("sentiment") as client:
        processor = TextClassificationProcessor.from_client(client)
        assert predict(client, [], processor, progress=False) == []
        capsys.readouterr()
        predict(client, TEXTS[:5], processor, progress=False)
        assert capsys.readouterr() == ("", "")
        predict(client, TEXTS[:5], processor)
        assert capsys.readouterr() == ("", "")

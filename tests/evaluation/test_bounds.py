"""What keeps requests and memory in proportion."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastnn_client import predict
from fastnn_client.processors import Processor, TokenizedProcessor


class Windows(Processor):
    """An example is its rows' ids. A result is what the model `cramped` saw of each row."""

    pad_values = {"input_ids": 0, "attention_mask": 0}  # noqa: RUF012

    def encode(self, example):
        return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in example]

    def decode(self, outputs, rows):
        return [own["seen"].tolist() for own in outputs]


@pytest.fixture(scope="module")
def client(served):
    with served.client("cramped") as client:
        yield client


def rows_answered(client):
    """So far, and the one with which this asks."""
    return int(client.request({"input_ids": [[2]], "attention_mask": [[1]]}).seen[0, 4])


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=3), max_size=120))
def test_every_row_is_sent_once_and_within_the_budget(client, lengths):
    class Few(Windows):
        batch_rows = 5

    examples = [
        [np.full(length, 2 + 3 * number + row) for row, length in enumerate(own)]
        for number, own in enumerate(lengths)
    ]
    before = rows_answered(client)
    results = predict(client, examples, Few(), batch_tokens=256, progress=False)
    assert rows_answered(client) - before == sum(map(len, examples)) + 1
    for example, result in zip(examples, results, strict=True):
        for ids, (first_id, tokens, rows, *_) in zip(example, result, strict=True):
            assert first_id == ids[0]
            assert rows <= 5
            assert rows == 1 or tokens <= 256


@pytest.mark.parametrize(("row_bytes", "most_held"), [(8, 2048), (2**20, 128)])
def test_reading_is_spread_between_batches_and_bounded(client, row_bytes, most_held):
    lengths, pixels = np.random.default_rng(0).integers(4, 140, 4000), np.zeros(row_bytes, "u1")
    read = sent = read_before = padded = 0

    class Heavy(Windows):
        def encode(self, example):
            return [{**row, "pixels": pixels} for row in super().encode(example)]

        def collate(self, rows):
            nonlocal sent, read_before, padded
            assert read - read_before <= (64 if sent < 256 else 48)
            assert read - sent <= most_held
            for row in rows:
                del row["pixels"]
            batch = super().collate(rows)
            read_before, sent = read, sent + len(rows)
            padded += batch["input_ids"].numel()
            return batch

    def examples():
        nonlocal read
        for length in lengths:
            read += 1
            yield [np.full(length, 2)]

    predict(client, examples(), Heavy(), batch_tokens=360, progress=False)
    assert sent == len(lengths)
    assert padded < lengths.sum() * (1.03 if row_bytes == 8 else 1.2)


def test_only_a_users_batch_rows_is_a_limit(client):
    class Small(TokenizedProcessor):
        batch_rows = 3

    def most_rows(processor):
        results = predict(client, [[2, 3]] * 600, processor, batch_tokens=400, progress=False)
        return max(int(result.seen[2]) for result in results)

    changed = TokenizedProcessor()
    changed.batch_rows = 5
    assert list(map(most_rows, [TokenizedProcessor(), Small(), changed])) == [200, 3, 5]

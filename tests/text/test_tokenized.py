import datasets
import pytest
import torch
import transformers
from text import tiny_checkpoints as tiny
from text.serverless import served_model

from fastnn_client import InputError
from fastnn_client.processors import TokenizedProcessor

TEXTS = [tiny.sentence(1 + 5 * i % 7, i) for i in range(7)]
TOKENIZER = tiny.wordpiece_tokenizer()
ROWS = [{**TOKENIZER(text), "label": i % 3, "text": text} for i, text in enumerate(TEXTS)]


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        return TOKENIZER(TEXTS[index % 7], return_tensors="pt"), torch.tensor(index % 3)


SOURCES = {
    "dicts": lambda: ROWS,
    "datasets": lambda: datasets.Dataset.from_list(ROWS),
    "datasets as torch": lambda: datasets.Dataset.from_list(ROWS).with_format("torch"),
    "streaming": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=2),
    "torch": Pairs,
    "encoding": lambda: transformers.BatchEncoding(
        {**TOKENIZER(TEXTS), "labels": [0, 1, 2] * 2 + [0]}
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_collators_batches(source, workers):
    loader = TokenizedProcessor().process_batch(SOURCES[source](), 4, num_workers=workers)
    collate = transformers.DataCollatorWithPadding(TOKENIZER)
    rows = [{key: value for key, value in row.items() if key != "text"} for row in ROWS]
    for batch, expected in zip(loader, (rows[:4], rows[4:]), strict=True):
        torch.testing.assert_close(dict(batch), dict(collate(expected)))


@pytest.mark.parametrize("side", ["left", "right"])
def test_token_labels_are_padded_with_the_ignored_id(side):
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [8])]
    processor = TokenizedProcessor(1, padding_side=side)
    (batch,) = processor.process_batch(rows)
    order = slice(None, None, 1 if side == "right" else -1)
    assert {name: value[1].tolist()[order] for name, value in batch.items()} == {
        "input_ids": [8, 1, 1],
        "attention_mask": [1, 0, 0],
        "labels": [8, -100, -100],
    }
    outputs = {"states": batch["input_ids"][..., None], "logits": torch.zeros(2, 3)}
    result = processor.process_output_batch(outputs, batch)[1]
    assert (result.states.tolist(), result.logits.shape) == ([[8]], (3,))


def test_a_long_row_is_cut_before_its_separator():
    processor = TokenizedProcessor(max_length=3, pad_values={"position_ids": 0})
    row = processor.process([{"input_ids": [2, 7, 8, 9, 3], "position_ids": range(5)}])[0]
    assert {name: value.tolist() for name, value in row.items()} == {
        "input_ids": [2, 7, 3],
        "attention_mask": [1, 1, 1],
        "position_ids": [0, 1, 4],
    }
    assert row.truncated


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"text": "good"}], "no 'input_ids'; it has: text"),
        (["good"], "list of integers"),
        *(([{"input_ids": [1, odd]}], "list of integers") for odd in (2.5, "2", None, 2**70)),
        ([{"input_ids": [[1, 2], [3, 4]]}], "list of integers"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], "2 tokens"),
        (
            [{"input_ids": [1], "label": 1}, {"input_ids": [1]}],
            "example 1 has the keys .* but example 0 has .*labels",
        ),
        ({"input_ids": [[1], [2]], "labels": [0]}, "differ in length"),
    ],
)
def test_bad_rows_are_named(examples, message):
    with pytest.raises(InputError, match=message):
        list(TokenizedProcessor().process_batch(examples))


IDS = [5, 6, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("architecture", "labels", "shifted"),
    [
        (None, IDS, True),
        (None, [-100, *IDS[1:]], True),
        (None, [*IDS[1:], -100], False),  # shifted already
        (None, [-100, 6, *[-100] * 4], False),  # a masked model's token that was left as it is
        ("LlamaForCausalLM", [*[-100] * 5, 10], True),
        ("LlamaForCausalLM", [*IDS[1:], -100], False),
        ("Gemma3ForConditionalGeneration", IDS, True),
        ("BertForMaskedLM", IDS, False),
    ],
)
def test_labels_are_shifted_only_for_a_causal_model(architecture, labels, shifted):
    config = architecture and {"architectures": [architecture]}
    processor = TokenizedProcessor().for_model(served_model(["input_ids INT64 -1 -1"], [], config))
    example, logits = {"input_ids": IDS, "labels": labels}, torch.rand(6, 11)
    results = tiny.run_locally(processor, lambda **_: {"logits": logits[None]}, [example])
    scores, targets = processor.metric_inputs(results, [processor.target(example)])
    assert torch.equal(scores.reshape(-1, 11), logits[:-1] if shifted else logits)
    assert targets.flatten().tolist() == (labels[1:] if shifted else labels)


def test_a_causal_models_loss_is_that_of_transformers(tmp_path):
    model = tiny.save_decoder(tmp_path, "GPT2LMHeadModel", TOKENIZER, 0)
    processor = TokenizedProcessor.from_pretrained(tmp_path)
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in ROWS]
    (batch,) = processor.process_batch(rows)
    outputs = model(**batch)
    results = processor.process_output_batch({"logits": outputs.logits}, batch)
    scores, targets = processor.metric_inputs(results, list(map(processor.target, rows)))
    torch.testing.assert_close(
        torch.nn.functional.cross_entropy(scores[0], targets[0]), outputs.loss
    )

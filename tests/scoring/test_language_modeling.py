import json
import math
import re

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.utils import get_rolling_token_windows
from scoring.tiny_scorers import POSITIONS, bigram_logits, causal_tokenizer
from text.serverless import served_model
from text.tiny_checkpoints import run_locally, save_checkpoint, sentence

from fastnn_client import InputError, evaluate, export_model, predict, read_examples
from fastnn_client.processors import LanguageModelingProcessor, Likelihood

TEXTS = [sentence(words, words) for words in (1, 3, 8, 20, 70)] + [" naïve  東京 \n"]
TOKENIZER = causal_tokenizer()
EXPORT = served_model(
    ["input_ids INT64 -1 -1", "attention_mask INT64 -1 -1"],
    ["token_logprobs FP32 -1 -1", "token_is_greedy BOOL -1 -1"],
)


@pytest.fixture(scope="module")
def processor(causal):
    return LanguageModelingProcessor.from_pretrained(causal)


@pytest.fixture(scope="module")
def model(causal):
    return transformers.AutoModelForCausalLM.from_pretrained(causal)


def ids_of(text):
    return TOKENIZER.encode(text)


@torch.no_grad()
def reference(model, text):
    """The log-probability by lm-eval's windows and torch's cross entropy."""
    total = 0.0
    for inputs, targets in get_rolling_token_windows(ids_of(text), 0, POSITIONS, 1):
        logits = model(torch.tensor([inputs])).logits[0, -len(targets) :]
        total -= torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
    return float(total)


@pytest.mark.parametrize(("name", "protocol"), [("causal", "http"), ("logits", "grpc")])
def test_scores_are_those_of_the_local_model(connect, processor, model, name, protocol):
    report = evaluate(connect(name, protocol), TEXTS, processor, progress=False)
    loss = -sum(reference(model, text) for text in TEXTS)
    words = sum(len(re.split(r"\s+", text)) for text in TEXTS)
    assert report.metrics == pytest.approx(
        {
            "perplexity": math.exp(loss / sum(len(ids_of(text)) for text in TEXTS)),
            "word_perplexity": math.exp(loss / words),
            "bits_per_byte": loss / len("".join(TEXTS).encode()) / math.log(2),
        },
        rel=1e-4,
    )


def test_the_export_returns_two_numbers_a_token(connect, model):
    ids = torch.tensor([[0, 40, 41, 42]])
    ids[0, 2] = model(ids[:, :2]).logits[0, -1].argmax()
    outputs = connect("causal").request({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    expected = model(ids).logits[0].log_softmax(1)[range(3), ids[0, 1:]].tolist()
    assert outputs["token_logprobs"][0].tolist() == pytest.approx([0, *expected], abs=1e-4)
    assert outputs["token_is_greedy"].tolist() == [[True, False, True, False]]


def test_the_export_as_a_module_gives_the_local_loss(connect, model):
    ids = torch.tensor([[0, 40, 41, 42], [0, 50, 51, 1]])
    batch = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    labels, served = ids.masked_fill(ids == 1, -100), connect("causal").as_module()
    expected = model(**batch, labels=labels).loss.item()
    assert served(**batch, labels=labels).loss.item() == pytest.approx(expected, rel=1e-5)
    assert "loss" not in served(**batch, labels=ids.flip(0))


def test_a_prediction_line_can_be_scored_again(processor):
    for result in (Likelihood(-12.3456789012, 3, True), Likelihood(0.0, 0, True)):
        line = json.dumps(processor.prediction_fields({"text": "a"}, result), allow_nan=False)
        assert processor.read_prediction({}, json.loads(line)) == result


def test_a_local_model_takes_the_batches(processor, model):
    results = run_locally(processor, model, TEXTS)
    expected = [reference(model, text) for text in TEXTS]
    assert [result.logprob for result in results] == pytest.approx(expected, rel=1e-4)


@settings(max_examples=60)
@given(st.integers(0, 40), st.integers(4, 12), st.integers(0, 3))
def test_windows_are_the_harness_s(tokens, length, overlap):
    processor = LanguageModelingProcessor(TOKENIZER, max_length=length, overlap=overlap)
    processor, ids, ours = processor.for_model(EXPORT), list(range(2, 2 + tokens)), []
    (batch,) = processor.process_batch([{"input_ids": ids}])
    for number, mask in enumerate(batch["attention_mask"].bool()):
        # Each token of this window gets a bit of its own, so the sum shows which were scored.
        logprobs = torch.zeros(batch["input_ids"].shape)
        logprobs[number] = -(2.0 ** torch.arange(len(mask)))
        outputs = {"token_logprobs": logprobs, "token_is_greedy": logprobs < 0}
        (result,) = processor.process_output_batch(outputs, batch)
        window, bits = batch["input_ids"][number, mask].tolist(), round(-result.logprob)
        ours.append((window[:-1], [token for n, token in enumerate(window) if bits >> n & 1]))
    assert ours == (list(get_rolling_token_windows(ids, 0, length, overlap + 1)) or [([0], [])])


def test_a_tokenized_dataset_scores_as_its_texts_do(connect, processor):
    tokenizer = causal_tokenizer(adds_start=True)
    tokenizer.pad_token, tokenizer.padding_side = "</s>", "left"
    dataset = Dataset.from_dict(dict(tokenizer(TEXTS, padding=True)))
    client = connect("causal")
    tokens, texts = (evaluate(client, x, processor, progress=False) for x in (dataset, TEXTS))
    assert tokens.metrics == pytest.approx(texts.metrics, rel=1e-5)


def test_files_keep_their_spaces_and_need_no_label(connect, tmp_path):
    client = connect("causal")
    processor = LanguageModelingProcessor.from_client(client)
    expected = evaluate(client, TEXTS, processor, progress=False).metrics
    for key, values in (("text", TEXTS), ("input_ids", map(ids_of, TEXTS))):
        path = tmp_path / f"{key}.jsonl"
        path.write_text("".join(json.dumps({key: value}) + "\n" for value in values))
        examples = read_examples(path, "language-modeling")
        assert evaluate(client, examples, processor, progress=False).metrics == pytest.approx(
            expected, rel=1e-5
        )


def test_empty_texts_count_for_nothing(connect, processor):
    client = connect("causal")
    with_empty, without = (
        evaluate(client, texts, processor, progress=False) for texts in (["", "a b"], ["a b"])
    )
    assert with_empty.metrics == pytest.approx(without.metrics, rel=1e-5)
    with pytest.raises(InputError, match="every text is empty"):
        evaluate(client, [""], processor, progress=False)


def test_a_batch_of_logits_is_limited_by_its_bytes(connect):
    fitted = LanguageModelingProcessor(TOKENIZER).for_model(connect("logits"))
    assert 255 * 2**20 < fitted.max_batch_tokens * len(TOKENIZER) * 4 <= 256 * 2**20


@pytest.mark.parametrize(
    ("name", "texts"), [("tensorrt_llm", TEXTS), ("tensorrt_llm_bls", TEXTS[:3])]
)
def test_tensorrt_llm_is_scored_from_its_context_logits(connect, processor, name, texts):
    table = torch.from_numpy(bigram_logits(300)).log_softmax(1)
    expected = [float(table[[0, *ids[:-1]], ids].sum()) for ids in map(ids_of, texts)]
    results = predict(connect(name), texts, processor, progress=False)
    assert [result.logprob for result in results] == pytest.approx(expected, rel=1e-5)


def test_a_server_that_would_see_other_tokens_is_refused(connect, processor):
    client = connect("tensorrt_llm_bls")
    with pytest.raises(InputError, match="example 0.*inner model"):
        predict(client, [TEXTS[4]], processor, progress=False)
    with pytest.raises(InputError, match="has it this tokenizer"):  # the server adds a start token
        predict(client, [TEXTS[1]], LanguageModelingProcessor(TOKENIZER), progress=False)


def test_logits_that_were_not_gathered_are_refused(connect, processor):
    fitted = processor.for_model(connect("tensorrt_llm"))
    (batch,) = fitted.process_batch(["the river"])
    for shape in ((1, 1, 1), (*batch["input_ids"].shape, 300)):
        with pytest.raises(InputError, match="zeros.*gather_context_logits"):
            fitted.process_output_batch({"context_logits": torch.zeros(shape)}, batch)


def test_the_vllm_backend_is_refused(connect, processor):
    with pytest.raises(InputError, match="vLLM backend.*cannot score"):
        evaluate(connect("vllm"), TEXTS, processor, progress=False)
    with pytest.raises(InputError, match="vLLM backend"):
        LanguageModelingProcessor.from_client(connect("vllm"))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"input_ids": [5, -100]}, "holds -100"),
        ({"input_ids": [5, 300]}, "holds 300"),
        ({"input_ids": np.ones((2, 2), int)}, "flat list"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "differ in length"),
        ({"sentence": "a"}, "no 'text'"),
        ("\ud800", "surrogate"),
    ],
)
def test_a_bad_example_is_named(processor, example, message):
    with pytest.raises(InputError, match=f"example 1: .*{message}"):
        list(processor.process_batch(["fine", example]))


def test_an_encoder_is_not_taken_for_a_causal_model(tmp_path):
    save_checkpoint(tmp_path / "bert", "BertForMaskedLM")
    with pytest.raises(InputError, match="sees the tokens"):
        export_model(tmp_path / "bert", tmp_path / "out", task="language-modeling")
    with pytest.raises(InputError, match="sees the tokens"):
        LanguageModelingProcessor.from_pretrained(tmp_path / "bert")


@pytest.mark.full
@pytest.mark.parametrize(("family", "format"), [("Llama", "onnx"), ("Qwen2", "torchscript")])
def test_other_architectures_export(tmp_path, family, format):
    """The exporter compares its file with the model, at other sizes too."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(
        num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    folder = export_model(model, tmp_path, task="language-modeling", format=format)
    assert (folder / "config.pbtxt").read_text().count("dims: [-1]") == 4

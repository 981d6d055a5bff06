"""The bundled llm and vlm. The default run gives llm's code a tiny random checkpoint."""

import base64
import json
import re
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from serving.picture_server import picture_server
from serving.reference_client import eventually, is_working, stream, stream_http
from serving.repositories import QUICKLY, copy_bundled
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tritonclient.utils import InferenceServerException

from fastnn_client import FastNNClient, FastNNError, LocalTriton

PROMPT = "Once upon a time"
COUNTS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


def byte_tokenizer(**options):
    """One token for each byte, so that characters are split between tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def tiny_checkpoint(folder):
    byte_tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=100_000,
        initializer_range=0.2,
        eos_token_id=None,
    )
    hf.LlamaForCausalLM(config).save_pretrained(folder)


class Llm:
    def __init__(self, server, name, checkpoint):
        self.server, self.name = server, name
        self.tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint)
        self.model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self.ids = self.tokenizer(PROMPT, return_tensors="pt").input_ids

    def request(self, **options):
        flags = dict.fromkeys(("stream", *COUNTS), True)
        return {"text_input": PROMPT, "sampling_parameters": json.dumps(options), **flags}

    def chunks(self, **options):
        return stream(self.server, self.name, self.request(**options))

    def text(self, max_tokens=12, **options):
        chunks = self.chunks(max_tokens=max_tokens, **options)
        return "".join(chunk["text_output"][0].decode() for chunk in chunks)

    def reference(self, tokens=12, **options):
        ids = self.model.generate(
            self.ids, max_new_tokens=tokens, **{"do_sample": False, **options}
        )
        return self.tokenizer.decode(ids[0, self.ids.shape[1] :], skip_special_tokens=True)


def save_talker(folder):
    """After `a` it says: b <turn> c <end> d d d. Its settings name no end token."""
    words = ["a", "b", "c", "d", "<turn>", "<end>"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "d"))
    special = {"eos_token": "<end>", "additional_special_tokens": ["<turn>"]}
    special["chat_template"] = "{{ messages[0].content }}"
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    sizes = {"hidden_size": 6, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=6, eos_token_id=None, **sizes))
    with torch.no_grad():
        for weight in model.model.layers.parameters():
            weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(6))
        model.lm_head.weight.copy_(torch.eye(6)[[1, 4, 5, 3, 2, 3]].T)
    model.generation_config.update(max_new_tokens=7, stop_strings=["never said"])
    model.save_pretrained(folder)


def save_summariser(folder):
    byte_tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=256, **sizes))
    model.generation_config.update(
        num_beams=4, num_return_sequences=2, no_repeat_ngram_size=2, max_length=12, do_sample=True
    )
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    for name, save in (
        ("tiny", tiny_checkpoint),
        ("talker", save_talker),
        ("beams", save_summariser),
    ):
        save(root / name)
        copy_bundled("llm", root / "models" / name, root / name)
    with LocalTriton(root / "models", **QUICKLY) as server:
        yield server, root


@pytest.fixture(scope="module", params=["tiny", pytest.param("llm", marks=pytest.mark.full)])
def llm(request, tiny):
    if request.param == "tiny":
        yield Llm(tiny[0], "tiny", tiny[1] / "tiny")
        return
    with LocalTriton(models=["llm"]) as server:
        yield Llm(server, "llm", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    ("prompt", "stop", "words", "reason"),
    [
        ("a", None, "b c", "stop"),
        ("a", "<turn>", "b", "stop"),
        ("a", "b <turn>", "", "stop"),
        ("a", "<turn> d", "b c", "stop"),
        ("d", None, "d d d d d d d", "length"),
    ],
)
def test_the_tokenizers_end_token_and_special_stops_end_a_text(tiny, prompt, stop, words, reason):
    with FastNNClient(tiny[0].grpc_url, "talker") as client:
        answer = client.generate(prompt, stop=stop)
        assert ("".join(answer).split(), answer.finish_reason) == (words.split(), reason)


def test_a_local_checkpoint_chats_with_its_own_template(tiny):
    with FastNNClient(tiny[0].grpc_url, "talker") as client:
        assert "".join(client.generate([{"role": "user", "content": "a"}])).split() == ["b", "c"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["OwnForCausalLM"]}, "is a OwnForCausalLM, which transformers does not"),
        ({"num_hidden_layers": 3}, "lacks the weights model.layers.2"),
    ],
)
def test_a_checkpoint_that_would_run_as_another_model_is_refused(change, message, tmp_path):
    tiny_checkpoint(tmp_path / "c")
    config = tmp_path / "c/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(FastNNError, match=message):
        LocalTriton(copy_bundled("llm", tmp_path / "models/llm", tmp_path / "c").parent).start()


def test_min_tokens_holds_back_the_end(tiny):
    with FastNNClient(tiny[0].grpc_url, "talker") as client:
        answer = client.generate("c", max_tokens=3, parameters={"min_tokens": 3})
        assert "".join(answer) and answer.completion_tokens == 3
        assert not "".join(client.generate("c"))


def test_a_checkpoints_beams_apply_unless_greedy_is_asked_for_and_it_never_samples(tiny):
    server, root = tiny
    tokenizer = hf.AutoTokenizer.from_pretrained(root / "beams")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(root / "beams")
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    beams, greedy = (
        tokenizer.decode(model.generate(ids, do_sample=False, **options)[0, 1:])
        for options in ({}, {"num_beams": 1, "num_return_sequences": 1})
    )
    with FastNNClient(server.grpc_url, "beams") as client:
        assert "".join(client.generate(PROMPT)) == beams != greedy
        assert "".join(client.generate(PROMPT, temperature=0)) == greedy
        assert "".join(client.generate(PROMPT, stop=beams[5:7])) == beams.partition(beams[5:7])[0]


def test_greedy_text_equals_transformers_own_over_both_protocols(llm):
    expected = llm.reference(40)
    chunks = list(llm.chunks(max_tokens=40, temperature=0))
    assert "".join(chunk["text_output"][0].decode() for chunk in chunks) == expected
    assert len(chunks) > 10
    reasons = [chunk["finish_reason"][0] for chunk in chunks]
    assert reasons == [b"None"] * (len(chunks) - 1) + [b"length"]
    assert sum(chunk["num_output_tokens"][0] for chunk in chunks) == 40
    assert chunks[-1]["num_input_tokens"].tolist() == [llm.ids.shape[1]]
    events = stream_http(llm.server, llm.name, llm.request(max_tokens=40))
    assert "".join(event["text_output"] for event in events) == expected


@pytest.mark.parametrize("url", ["grpc_url", "http_url"])
def test_generate_gives_transformers_own_text(llm, url):
    with FastNNClient(getattr(llm.server, url), llm.name) as client:
        answer = client.generate(PROMPT, max_tokens=20)
        assert "".join(answer) == answer.text == llm.reference(20)
    assert (answer.finish_reason, answer.total_tokens) == ("length", llm.ids.shape[1] + 20)


def test_without_stream_there_is_one_response_that_repeats_the_prompt(llm):
    body = {"text_input": PROMPT, "parameters": {"max_tokens": 12}}
    [event] = stream_http(llm.server, llm.name, body)
    assert event["text_output"] == PROMPT + llm.reference()
    assert "finish_reason" not in event
    [event] = stream_http(llm.server, llm.name, {**body, "exclude_input_in_output": True})
    assert event["text_output"] == llm.reference()


def test_sampling_options_equal_transformers_own(llm):
    options = {"temperature": 1.7, "top_k": 9, "top_p": 0.7}
    torch.manual_seed(5)
    assert llm.text(seed=5, **options) == llm.reference(do_sample=True, **options)
    assert llm.text(seed=6, **options) != llm.text(seed=5, **options)
    assert llm.text(temperature=5) != llm.text(temperature=5)


def test_the_frequency_penalty_grows_with_each_use(llm):
    def penalise(ids, scores):
        for token in ids[0, llm.ids.shape[1] :]:
            scores[0, token] += 2
        return scores

    expected = llm.reference(20, logits_processor=[penalise])
    assert llm.text(20, frequency_penalty=-2) == expected != llm.reference(20)


def test_a_stop_text_ends_the_text_before_it_even_across_tokens(llm):
    whole = llm.reference(30)
    stop = whole[len(whole) // 2 :][:6]
    chunks = list(llm.chunks(max_tokens=30, stop=["never said", stop]))
    assert "".join(c["text_output"][0].decode() for c in chunks) == whole[: whole.index(stop)]
    assert chunks[-1]["finish_reason"][0] == b"stop"
    assert llm.text(30, stop=whole[-2:] + "never said") == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sampling_parameters": '{"max_token": 3}'}, "unknown sampling parameters"),
        ({"sampling_parameters": '{"max_tokens": 0}'}, "max_tokens must be"),
        ({"sampling_parameters": '{"top_p": "high"}'}, "top_p must be"),
        ({"sampling_parameters": '{"temperature": NaN}'}, "temperature must be"),
        ({"sampling_parameters": '{"stop": [""]}'}, "stop must be"),
        ({"sampling_parameters": "[1"}, "JSON object"),
        ({"text_input": ""}, "has 0 tokens"),
        ({"text_input": "a b " * 30_000}, "the model takes 1 to"),
        ({"text_input": b"\xff"}, "not UTF-8"),
        ({"image": "AAAA"}, "takes no image"),
        ({"exclude_input_in_output": False}, "while stream is true"),
    ],
)
def test_a_bad_request_is_named(llm, change, message):
    with pytest.raises(InferenceServerException, match=message):
        list(stream(llm.server, llm.name, llm.request() | change))


@pytest.mark.parametrize("read", [stream, stream_http])
def test_a_second_client_does_not_wait_and_leaving_stops_the_model(llm, read):
    # The penalty keeps the model repeating itself, and so from ending the text.
    endless = llm.request(max_tokens=90_000, frequency_penalty=-2)
    with closing(read(llm.server, llm.name, endless)) as first:
        next(first)
        assert llm.text(5) == llm.reference(5)
        assert is_working(llm.server)
    eventually(lambda: not is_working(llm.server), seconds=10)


@pytest.mark.full
@pytest.mark.parametrize("url", ["grpc_url", "http_url"])
def test_a_break_stops_the_model_within_a_few_tokens(llm, url):
    def cancellations():
        return re.findall(r"cancelled after (\d+) tokens", llm.server.log_path.read_text())

    earlier = len(cancellations())
    with FastNNClient(getattr(llm.server, url), llm.name) as client:
        answer = client.generate(PROMPT, max_tokens=500)
        for _ in answer:
            if answer.completion_tokens >= 3:
                break
        eventually(lambda: len(cancellations()) > earlier)
    wasted = int(cancellations()[-1]) - answer.completion_tokens
    # The tiny model makes a token in less time than a cancellation takes to travel.
    assert wasted < (7 if llm.name == "llm" else 490)


@pytest.fixture(scope="module")
def vlm():
    with LocalTriton(models=["vlm"], allow_image_urls=True) as server:
        yield server


def ask(server, image, prompt="USER: <image>\nQuestion:What animal is this? Answer:", **options):
    types = {"temperature": np.float32, "frequency_penalty": np.float32, "seed": np.uint64}
    values = {name: types.get(name, np.int32)(value) for name, value in options.items()}
    chunks = list(stream(server, "vlm", {"prompt": prompt, "image": image, **values}))
    last = {name: array[0] for name, array in chunks[-1].items()}
    return "".join(chunk["text"][0].decode() for chunk in chunks), last


@pytest.mark.full
def test_the_vlm_sees_a_cat_as_bytes_as_base64_and_at_a_url(vlm, shared_data):
    picture = (shared_data / "images/chelsea.png").read_bytes()
    text, last = ask(vlm, picture, max_tokens=30)
    assert "cat" in text.lower()
    assert last["finish_reason"] == b"stop"
    assert 0 < last["completion_tokens"] == last["total_tokens"] - last["prompt_tokens"] < 30
    body = {"prompt": "What animal is this?", "image": base64.b64encode(picture).decode()}
    assert "".join(event["text"] for event in stream_http(vlm, "vlm", body)) == text
    with picture_server(picture) as (url, _):
        short, last = ask(vlm, f"{url}/picture", max_tokens=2)
    assert text.startswith(short)
    assert (last["finish_reason"], last["completion_tokens"]) == (b"length", 2)


@pytest.mark.full
def test_the_vlm_honours_its_options_as_transformers_does(vlm, shared_data):
    checkpoint, path = "HuggingFaceTB/SmolVLM-256M-Instruct", shared_data / "images/coffee.png"
    processor = hf.AutoProcessor.from_pretrained(checkpoint, do_image_splitting=False)
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    prompt = "<|im_start|>User:<image>Describe this.<end_of_utterance>\nAssistant:"
    inputs = processor(text=prompt, images=[Image.open(path)], return_tensors="pt")
    start = inputs.input_ids.shape[1]

    def penalise(ids, scores):
        for token in ids[0, start:]:
            scores[0, token] += 2
        return scores

    torch.manual_seed(3)
    sampling = {"temperature": 1.5, "top_k": 5}
    ids = model.generate(
        **inputs, **sampling, do_sample=True, max_new_tokens=24, logits_processor=[penalise]
    )
    text, last = ask(
        vlm, path.read_bytes(), prompt, **sampling, seed=3, max_tokens=24, frequency_penalty=-2
    )
    assert text == processor.decode(ids[0, start:], skip_special_tokens=True)
    assert last["prompt_tokens"] == start


@pytest.mark.full
def test_the_vlm_refuses_a_second_image_mark(vlm):
    with pytest.raises(InferenceServerException, match="2 <image> marks"):
        ask(vlm, b"", "<image><image>")

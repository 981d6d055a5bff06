"""Each published signature, called in the natural way, on a model that says what it was sent."""

import base64
import io
import json
import select
import socket
import socketserver
import threading
import wave
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from client.internals import template_digest, whole_sequence
from client.scripted import DECOUPLED, chunked
from client.signatures import COUNT_FLAGS, VLLM_FLAGS, serve_signatures
from PIL import Image

from fastnn_client import (
    AudioChunk,
    FastNNClient,
    FastNNError,
    InputError,
    InvalidRequest,
    ProtocolError,
    TransportError,
    write_wav,
)

PROMPT = "naïve 🙂🙂🙂🙂 日本語"
URL = "https://example.com/cat.png"  # only ever sent as text
SAMPLING = {"max_tokens": 9, "temperature": 0.5, "top_k": 3, "seed": 7}
ALL_SAMPLING = SAMPLING | {"top_p": 0.75, "frequency_penalty": 0.25}
VOICE = np.sin(np.arange(3000, dtype=np.float32) / 9) / 2
REFERENCE = {"reference_wav": VOICE, "reference_text": "As I said."}


@pytest.fixture(scope="module")
def parrots(tmp_path_factory):
    with serve_signatures(tmp_path_factory.mktemp("signatures")) as server:
        yield server


def received(pieces):
    """The inputs that the model got, each as its one value or a flat list."""
    flat = {name: np.ravel(value).tolist() for name, value in json.loads("".join(pieces)).items()}
    return {name: values if len(values) > 1 else values[0] for name, values in flat.items()}


TENSORRT = dict.fromkeys(["stream", "exclude_input_in_output", *COUNT_FLAGS], True)
TENSORRT |= {"text_input": PROMPT, "stop_words": ["a", "b"], **ALL_SAMPLING}
LLM_API = {f"sampling_param_{name}": value for name, value in SAMPLING.items()} | {
    "text_input": PROMPT,
    "sampling_param_exclude_input_from_output": True,
    "return_finish_reason": True,
}
STOP = {"stop": ["a", "b"]}
# By model: the options of the call, the inputs that must arrive, and whether text comes in pieces.
TEXT_CALLS = {
    "vllm": (
        {"max_tokens": 9, "stop": "END", "image": b"\xff\0"},
        {"text_input": PROMPT, "sampling_parameters": '{"max_tokens": 9, "stop": ["END"]}'}
        | {"image": "/wA=", **dict.fromkeys(VLLM_FLAGS, True)},
        True,
    ),
    "ensemble": (ALL_SAMPLING | STOP, TENSORRT, True),
    "old_ensemble": (
        {"max_tokens": 2, "seed": 2**62},
        {"text_input": PROMPT, "max_tokens": 2, "random_seed": 2**62, "stream": False}
        | {"bad_words": "", "stop_words": ""},
        False,
    ),
    "early_ensemble": (
        {"max_tokens": 2},
        {"text_input": PROMPT, "max_tokens": 2, "stream": True, "bad_words": "", "stop_words": ""},
        True,
    ),
    "bls": (ALL_SAMPLING | STOP | {"image": URL}, TENSORRT | {"image_url_input": URL}, True),
    "llm_api": (SAMPLING, LLM_API | {"streaming": False}, False),
    "streaming_llm_api": (SAMPLING, LLM_API | {"streaming": True}, True),
    "llava": (SAMPLING | {"image": URL}, SAMPLING | {"prompt": PROMPT, "image": URL}, False),
    "iterative": ({"max_tokens": 3}, {"text_input": PROMPT, "max_tokens": 3}, False),
}


@pytest.mark.parametrize("model", TEXT_CALLS)
def test_a_published_language_model(connect, parrots, model):
    options, expected, streams = TEXT_CALLS[model]
    pieces = list(connect(parrots, model).generate(PROMPT, **options))
    assert received(pieces) == expected
    assert (len(pieces) > 10) == streams


@pytest.mark.parametrize(
    ("model", "inputs", "rate", "chunks"),
    [
        ("spark", REFERENCE, 16_000, 4),
        ("cosyvoice", REFERENCE, 24_000, 3),
        ("cosyvoice", None, 24_000, 3),
        ("f5", REFERENCE, 24_000, 1),
    ],
)
def test_a_published_speech_model(connect, parrots, model, inputs, rate, chunks):
    spoken = list(connect(parrots, model).speak("Hello", inputs=inputs))
    assert [chunk.sample_rate for chunk in spoken] == [rate] * chunks
    expected = (VOICE if inputs else np.arange(2500) / 5000) + 0.05
    np.testing.assert_allclose(torch.cat([chunk.samples for chunk in spoken]), expected, atol=1e-6)


def hear(samples):
    return {"WAV": np.zeros((1, 4), np.float32), "WAV_LENS": samples}


def heard(outputs):
    return int(outputs["TRANSCRIPTS"].item())


def test_a_published_streaming_recogniser(connect, parrots):
    client = connect(parrots, "streaming_asr")
    for ends in (True, False, True):  # it has one slot, so each sequence must have ended
        with client.sequence() as steps:
            assert heard(steps.request(hear(4), timeout=20)) == 4
            assert heard(steps.request(hear(3), end=ends)) == 7
    with pytest.raises(FastNNError, match=r"use client.sequence\(\)"):
        client.request(hear(1))


def test_a_sequence_whose_id_is_a_string(connect, parrots):
    with connect(parrots, "named_listener").sequence() as steps:
        assert [heard(steps.request(hear(2))) for _ in range(2)] == [2, 4]


def test_a_refused_first_step_frees_its_slot(connect, parrots):
    client = connect(parrots, "listener")
    with client.sequence() as steps, pytest.raises(InvalidRequest, match="refused"):
        steps.request(hear(1), parameters={"refuse": True})
    with client.sequence() as steps:
        with pytest.raises(InvalidRequest, match="refused"):
            steps.request(hear(1), parameters={"refuse": True}, timeout=20)
        assert heard(steps.request(hear(2), end=True, timeout=20)) == 2


def test_a_step_of_a_decoupled_model_streams(connect, parrots):
    client = connect(parrots, "decoupled_listener")
    if connect.protocol == "http":
        with client.sequence() as steps, pytest.raises(InputError, match="sequence_id: use gRPC"):
            list(steps.stream(hear(2)))
        return
    with client.sequence() as steps:
        assert [list(map(heard, steps.stream(hear(n)))) for n in (2, 0, 1)] == [[1, 2], [], [3]]
        assert heard(steps.request(hear(1))) == 4
        unread = steps.stream(hear(2))
        assert heard(next(unread)) == 5
        with pytest.raises(InputError, match="one request at a time"):
            steps.request(hear(1))
        unread.close()
        with pytest.raises(InputError, match="unknown state"):
            steps.request(hear(1))
    with client.sequence() as steps:
        assert list(map(heard, steps.stream(hear(2), end=True, timeout=20))) == [1, 2]
        with pytest.raises(InputError, match="has ended"):
            list(steps.stream(hear(1)))
    with connect(parrots, "listener").sequence() as steps:
        assert list(map(heard, steps.stream(hear(2)))) == [2]


def test_a_batch_that_is_answered_a_row_at_a_time(connect, parrots):
    batch, expected = {"x": [[1, 2], [3, 4]]}, [[[1, 2]], [[3, 4]]]
    assert [out.row.tolist() for out in connect(parrots, "row_by_row").stream(batch)] == expected
    unplaced = connect(parrots, "unplaced_rows")
    if connect.protocol == "grpc":
        assert [out.row.tolist() for out in unplaced.stream(batch)] == expected
    else:
        with pytest.raises(InputError, match="one row at a time, or use gRPC"):
            list(unplaced.stream(batch))
    assert [out.row.tolist() for out in unplaced.stream({"x": [[1, 2]]})] == expected[:1]


@pytest.mark.parametrize("name", ["timeout", "priority"])
def test_a_parameter_that_http_streams_ignore_is_refused(parrots, name):
    with pytest.raises(InputError, match=f"ignore its {name}: use gRPC"):
        FastNNClient(parrots.http_url, "vllm").generate("Hi", parameters={name: 1})
    got = received(FastNNClient(parrots.grpc_url, "vllm").generate("Hi", parameters={name: 0}))
    assert got["sampling_parameters"] == "{}"


def test_counts_and_times(connect, parrots):
    answer = connect(parrots, "vllm").generate(PROMPT)
    first = next(answer)
    assert (answer.text, answer.finish_reason) == (first, None)
    assert ("".join([first, *answer]), answer.finish_reason) == (answer.text, "length")
    size = len(answer.text.encode())  # the parrot counts a token for each byte
    assert (answer.prompt_tokens, answer.completion_tokens) == (5, size)
    assert answer.total_tokens == size + 5
    assert 0 < answer.time_to_first_piece <= size / answer.tokens_per_second
    (llava,) = connect(parrots, "llava").generate_many([""], image=URL)
    assert (llava.finish_reason, llava.completion_tokens, llava.total_tokens) == ("stop", 4, 15)
    (bare,) = connect(parrots, "iterative").generate_many([""])
    assert (bare.finish_reason, bare.total_tokens, bare.tokens_per_second) == (None,) * 3


def test_the_text_of_an_unread_generation_is_never_empty(connect, parrots):
    client = connect(parrots, "vllm")
    answer = client.generate(PROMPT)
    if connect.loop is None:
        assert received(answer.text)["text_input"] == PROMPT
        assert "".join(answer) == answer.text
    else:
        with pytest.raises(FastNNError, match="async for"):
            _ = answer.text
    closed = client.generate(PROMPT)
    closed.close()
    with pytest.raises(FastNNError, match="read"):
        _ = closed.text


@pytest.mark.parametrize(
    "way",
    [
        {"parameters": {"lora_name": "mine"}},
        {"inputs": {"sampling_parameters": '{"lora_name": "mine"}'}},
        {"inputs": {"sampling_parameters": {"lora_name": "mine", "max_tokens": 9}}},
        {"inputs": {"sampling_parameters": np.array([b'{"lora_name": "mine"}'])}},
    ],
)
def test_vllm_options_merge(connect, parrots, way):
    got = received(connect(parrots, "vllm").generate("Hi", max_tokens=9, **way))
    assert json.loads(got["sampling_parameters"]) == {"max_tokens": 9, "lora_name": "mine"}


def test_vllm_takes_structured_outputs_as_text_and_hides_why_it_refuses(parrots, scripted_http):
    options = {"sampling_parameters": {"structured_outputs": {"choice": ["yes"]}}}
    got = received(FastNNClient(parrots.grpc_url, "vllm").generate("Hi", inputs=options))
    assert json.loads(got["sampling_parameters"]) == {"structured_outputs": '{"choice": ["yes"]}'}

    event = b"""data: {"error": "'NoneType' object has no attribute 'lora_name'"}\n\n"""
    with pytest.raises(FastNNError, match="vLLM refused an option"):
        FastNNClient(scripted_http.play(chunked(event), config=DECOUPLED), "m").request([[1]])


@pytest.mark.parametrize("model", ["llm_api", "streaming_llm_api"])
def test_the_client_stops_the_llm_api_model(connect, parrots, model):
    client = connect(parrots, model)
    whole = "".join(client.generate("one, two. END three"))
    answer = client.generate("one, two. END three", stop=["three", "two. END", "two!"])
    assert ("".join(answer), answer.finish_reason) == (whole.partition("two")[0], "stop")
    assert "".join(client.generate("one, two. END three", stop="}!")) == whole


def test_a_parameter_goes_to_the_input_that_takes_it(parrots):
    more = {"lora_name": "mine", "presence_penalty": 0.5}
    got = received(FastNNClient(parrots.grpc_url, "llm_api").generate("Hi", parameters=more))
    assert (got["lora_name"], got["sampling_param_presence_penalty"]) == ("mine", 0.5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("vllm", {"parameters": {"max_tokens": 5}}, "max_tokens is given twice"),
        ("vllm", {"inputs": {"sampling_parameters": '{"max_tokens": 5}'}}, "given twice"),
        ("vllm", {"inputs": {"sampling_parameters": "[1"}}, "one JSON object"),
        ("vllm", {"inputs": {"text_input": "other"}}, "text_input is given twice"),
        ("vllm", {"inputs": {"absent": 1}}, "has no input 'absent'"),
        ("vllm", {"image": URL}, "as base64, and the client fetches no URLs"),
        ("vllm", {"max_new_tokens": 1}, "no option 'max_new_tokens'"),
        ("vllm", {"top_k": 1.5}, "top_k must be a whole number"),
        ("ensemble", {"inputs": {"max_tokens": [[5]]}}, "max_tokens is given twice"),
        ("ensemble", {"max_tokens": None}, "no value for max_tokens"),
        ("ensemble", {"image": URL}, "cannot take image"),
        ("llm_api", {"parameters": {"max_tokens": 5}}, "given twice"),
        ("llm_api", {"parameters": {"min_p": 0.1}}, "cannot take min_p"),
        ("llava", {"top_p": 0.5}, "cannot take top_p"),
        ("llava", {"stop": "x"}, "cannot take stop"),
    ],
)
def test_no_option_is_lost(parrots, model, options, message):
    with pytest.raises(InputError, match=message):
        FastNNClient(parrots.grpc_url, model).generate("Hi", **{"max_tokens": 9} | options)


def test_the_caller_can_overrule_a_convention(parrots):
    def text(model, **options):
        return FastNNClient(parrots.grpc_url, model).generate("Hi", max_tokens=1, **options).text

    assert text("old_ensemble", echoes_prompt=False) == "Hi" + text("old_ensemble")
    assert len(text("bls", cumulative=False)) > 5 * len(text("bls"))
    assert received(text("ensemble", inputs={"stream": False}))["stream"] is False
    with pytest.raises(ProtocolError, match="does not begin with the text before"):
        text("ensemble", cumulative=True)


def test_cumulative_text_may_take_a_stop_string_back(scripted_http):
    def pieces(*texts):
        events = [b'data: {"text": "%s"}\n\n' % text for text in texts]
        url = scripted_http.play(chunked(*events, b""), metadata, DECOUPLED)
        return list(FastNNClient(url, "m").generate("", cumulative=True, stop="END"))

    prompt, stop, text = (
        {"name": name, "datatype": "BYTES", "shape": [1]} for name in ("prompt", "stop", "text")
    )
    metadata = {"inputs": [prompt, stop], "outputs": [text]}
    assert pieces(b"a E", b"a EN", b"a ") == ["a "]
    assert pieces(b"a E", b"a Eve E") == ["a ", "Eve ", "E"]


def test_images_travel_as_the_files_bytes(parrots, tmp_path):
    picture, path = Image.new("RGB", (3, 2), "red"), tmp_path / "red.jpg"
    picture.save(path)

    def sent(url, image, **options):
        return received(FastNNClient(url, "llava").generate("", image=image, **options))["image"]

    for image in (path, str(path), path.read_bytes()):
        assert sent(parrots.grpc_url, image) == {"hex": path.read_bytes().hex()}
    decoded = Image.open(io.BytesIO(bytes.fromhex(sent(parrots.grpc_url, picture)["hex"])))
    assert decoded.tobytes() == picture.tobytes()
    assert (
        base64.b64decode(sent(parrots.http_url, path, image_format="base64")) == path.read_bytes()
    )
    assert sent(parrots.http_url, "s3://bucket/cat", image_format="url") == "s3://bucket/cat"
    got = received(FastNNClient(parrots.http_url, "bls").generate("", image=path, max_tokens=1))
    prefix, data = got["image_url_input"].split(",")
    assert (prefix, base64.b64decode(data)) == ("data:image/jpeg;base64", path.read_bytes())
    with pytest.raises(InputError, match="use gRPC"):
        sent(parrots.http_url, path)
    with pytest.raises(InputError, match="cannot read the image"):
        sent(parrots.grpc_url, "absent.png")


def test_a_model_of_no_convention_is_told_its_names(connect, parrots):
    client = connect(parrots, "own", input_names={"rules": "system"}, output_names={"a": "reply"})
    with pytest.raises(InputError, match="set prompt_input= .*system, ask"):
        list(client.generate("Hi"))
    for output, key in (("reply", "system"), ("a", "rules")):
        pieces = client.generate("Hi", prompt_input="ask", text_output=output, inputs={key: "Be"})
        assert received(pieces) == {"ask": "Hi", "system": "Be"}


def chat_tokenizer(adds_start):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<s>": 0, "?": 1, "Hi": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if adds_start:
        words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}{{ messages[0].content }}"
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", chat_template=template)


@pytest.mark.parametrize("adds_start", [True, False])
def test_a_chat_prompt_gets_one_start_token(parrots, adds_start):
    tokenizer, messages = chat_tokenizer(adds_start), [{"role": "user", "content": "Hi"}]

    def sent(model="vllm", **options):
        client = FastNNClient(parrots.grpc_url, model)
        return received(client.generate(messages, tokenizer=tokenizer, **options))["text_input"]

    assert tokenizer.encode(sent()) == [0, 2]  # as the backend tokenizes it
    assert sent("old_ensemble", max_tokens=1) == sent()
    assert sent(adds_start_token=False) == "<s>Hi"


def test_a_server_cannot_have_a_local_template_sent_to_it(scripted_http, tmp_path, monkeypatch):
    def sent(tokenizer=None, **parameters):
        values = {name: {"string_value": str(value)} for name, value in parameters.items()}
        url = scripted_http.play(chunked(b""), metadata, DECOUPLED | {"parameters": values})
        messages = [{"role": "user", "content": "Hi"}]
        list(FastNNClient(url, "m").generate(messages, tokenizer=tokenizer))
        return json.loads(scripted_http.received)["text"]

    text = {"name": "text", "datatype": "BYTES", "shape": [1]}
    metadata, folder = {"inputs": [text], "outputs": [text]}, tmp_path / "acme" / "chat"
    chat_tokenizer(adds_start=False).save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    for name in (folder, "acme/chat"):  # the second looks like a Hub id
        for proof in ({}, {"fastnn_template_digest": "guess"}):
            with pytest.raises(InputError, match="pass it as tokenizer="):
                sent(fastnn_checkpoint=name, **proof)
    proof = {"fastnn_template_digest": template_digest(folder)}
    assert sent(folder) == sent(fastnn_checkpoint=folder, **proof) == ["<s>Hi"]

    on_the_hub = {"tokenizer_file": str(folder / "tokenizer.json")}
    reader = "transformers.models.auto.tokenization_auto.get_tokenizer_config"
    monkeypatch.setattr(reader, lambda _: on_the_hub)
    with pytest.raises(InputError, match="pass it as tokenizer="):
        sent(fastnn_checkpoint="acme/published")


def test_chat_messages_go_through_the_template(parrots):
    client, messages = FastNNClient(parrots.grpc_url, "vllm"), [{"role": "user", "content": "Hi"}]
    got = received(client.generate(messages, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert got["text_input"].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(InputError, match="pass tokenizer="):
        client.generate(messages)
    with pytest.raises(InputError, match="generate_many"):
        client.generate(["one", "two"])


@pytest.mark.full
def test_chat_messages_get_a_place_for_their_image(parrots):
    options = {"tokenizer": "HuggingFaceTB/SmolVLM-256M-Instruct", "image": b"1"}
    client, messages = FastNNClient(parrots.grpc_url, "vllm"), [{"role": "user", "content": "Hi"}]
    assert "User:<image>Hi<end" in received(client.generate(messages, **options))["text_input"]


def test_many_prompts_come_back_in_order(connect, parrots):
    prompts = [str(n) * (50 - 4 * n) for n in range(10)]
    done = list(connect(parrots, "vllm").generate_many(iter(prompts), concurrency=4, max_tokens=5))
    assert [json.loads(one.text)["text_input"][0] for one in done] == prompts
    assert {one.finish_reason for one in done} == {"length"}


@contextmanager
def breaking_proxy(url):
    """Yields its URL and a list. It breaks a connection in place of passing on the list's last."""
    scheme, port = url.split("://")[0], int(url.rpartition(":")[2])
    marks = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                other = {self.request: server, server: self.request}
                while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                    if source is server and marks and marks[-1] in data:
                        marks.pop()
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{scheme}://127.0.0.1:{proxy.server_address[1]}", marks
        proxy.shutdown()


def test_only_an_answer_that_nobody_has_seen_is_begun_again(connect, parrots):
    with breaking_proxy(connect.url(parrots)) as (url, marks):
        client = connect(url, "iterative")
        marks.append(b"needle")
        (done,) = client.generate_many(["needle"])
        assert (received(done.text), marks) == ({"text_input": "needle"}, [])
        marks.append(b"needle")
        with pytest.raises(TransportError):
            list(client.generate("needle"))


def test_a_whole_sequence_is_begun_again(parrots):
    with breaking_proxy(parrots.http_url) as (url, marks), FastNNClient(url, "listener") as client:
        marks.append(b"\x04\0\0\0" + b"1100")  # the second answer, after its length
        outputs = whole_sequence(client, [hear(1000), hear(100), hear(10)])
    assert (list(map(heard, outputs)), marks) == ([1000, 1100, 1110], [])


def test_speak_explains_a_model_that_cannot(connect, zoo):
    with pytest.raises(InputError, match="audio output.*middle_out or last_out"):
        list(connect(zoo, "mixed").speak("Hi"))


def test_overlapping_chunks_are_cross_faded(parrots):
    client = FastNNClient(parrots.grpc_url, "cosyvoice")
    inputs = {"reference_wav": [0.0] * 1000 + [1.0] * 1000}
    chunks = client.speak("", inputs=inputs, sample_rate=1000, overlap=0.005)
    expected = [0.0] * 995 + [0.0, 0.25, 0.5, 0.75, 1.0] + [1.0] * 995
    assert torch.cat([chunk.samples for chunk in chunks]).tolist() == expected
    with pytest.raises(InputError, match="no value for reference_wav"):
        FastNNClient(parrots.grpc_url, "spark").speak("Hi")


def test_a_wav_is_whole_after_every_chunk(tmp_path):
    path = tmp_path / "speech.wav"

    def frames():
        with wave.open(str(path)) as wav:
            assert (wav.getframerate(), wav.getnchannels()) == (8000, 1)
            return memoryview(wav.readframes(wav.getnframes())).cast("h").tolist()

    def chunks(last_rate):
        yield AudioChunk(torch.tensor([0.0, 0.5]), 8000)
        assert frames() == [0, 16384]
        yield AudioChunk(torch.tensor([-1.0, 1.5]), last_rate)

    assert write_wav(chunks(8000), path) == 4 / 8000
    assert frames() == [0, 16384, -32768, 32767]
    with pytest.raises(InputError, match="rate changed"):
        write_wav(chunks(16000), path)
    assert frames() == [0, 16384]

"""Each convention, against a model that has its signature and says back what it was sent."""

import base64
import io
import json
import wave

import pytest
import torch
from client.zoo import DECOUPLED, write_model
from PIL import Image

from fastnn_client import (
    AudioChunk,
    FastNNClient,
    InputError,
    LocalTriton,
    ProtocolError,
    write_wav,
)

PROMPT = "naïve 🙂🙂🙂🙂 日本語"
SAMPLING = {
    "max_tokens": 9,
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.75,
    "frequency_penalty": 0.25,
    "seed": 7,
}
FLAGS = [
    "stream",
    "exclude_input_in_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
]
SIGNATURES = {
    "vllm": (
        [
            "text_input BYTES 1",
            "image? BYTES -1",
            "sampling_parameters? BYTES 1",
            *(f"{flag}? BOOL 1" for flag in FLAGS),
        ],
        [
            "text_output BYTES -1",
            "finish_reason BYTES -1",
            "num_input_tokens UINT32 1",
            "num_output_tokens UINT32 -1",
        ],
        0,
    ),
    "trtllm": (
        [
            "text_input BYTES 1",
            "max_tokens INT32 1",
            "stream? BOOL 1",
            "temperature? FP32 1",
            "top_k? INT32 1",
            "top_p? FP32 1",
            "frequency_penalty? FP32 1",
            "seed? UINT64 1",
            "stop_words? BYTES -1",
        ],
        ["text_output BYTES -1"],
        8,
    ),
    "old_trtllm": (
        [
            "text_input BYTES -1",
            "max_tokens UINT32 -1",
            "bad_words BYTES -1",
            "stop_words BYTES -1",
            "stream? BOOL 1",
            "random_seed? UINT64 1",
        ],
        ["text_output BYTES -1"],
        8,
    ),
    "llava": (
        [
            "prompt BYTES 1",
            "image BYTES 1",
            "max_tokens? INT32 1",
            "temperature? FP32 1",
            "top_k? INT32 1",
            "frequency_penalty? FP32 1",
            "seed? UINT64 1",
        ],
        [
            "text BYTES 1",
            "finish_reason BYTES 1",
            "prompt_tokens INT32 1",
            "completion_tokens INT32 1",
            "total_tokens INT32 1",
        ],
        0,
    ),
}


@pytest.fixture(scope="module")
def parrots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrots")
    for name, signature in SIGNATURES.items():
        write_model(folder, name, "parrot", *signature, DECOUPLED)
    write_model(
        folder,
        "own",
        "parrot",
        ["system? BYTES 1", "question BYTES 1"],
        ["reply BYTES 1", "notes BYTES 1"],
    )
    with LocalTriton(folder, server_args=["--disable-auto-complete-config"]) as server:
        yield server


def received(pieces):
    return json.loads("".join(pieces))


def test_vllm(connect, parrots):
    answer = connect(parrots, "vllm").generate(PROMPT, stop="END", image=b"\xff\0", **SAMPLING)
    first = next(answer)
    assert (answer.text, answer.finish_reason) == (first, None)
    pieces = [first, *answer]
    got = received(pieces)
    assert json.loads(got.pop("sampling_parameters")[0]) == SAMPLING | {"stop": ["END"]}
    assert got == {"text_input": [PROMPT], "image": ["/wA="]} | {flag: [True] for flag in FLAGS}
    assert len(pieces) > 10
    assert (answer.text, answer.finish_reason) == ("".join(pieces), "length")
    count = len(answer.text.encode())  # the parrot counts a token for each byte
    assert (answer.prompt_tokens, answer.completion_tokens, answer.total_tokens) == (
        5,
        count,
        count + 5,
    )
    assert 0 < answer.time_to_first_piece <= count / answer.tokens_per_second


def test_tensorrt_llm(connect, parrots):
    client = connect(parrots, "trtllm")
    answer = client.generate(PROMPT, stop=["a", "b"], **SAMPLING)
    expected = {name: [[value]] for name, value in SAMPLING.items()}
    assert received(answer) == expected | {
        "text_input": [[PROMPT]],
        "stream": [[True]],
        "stop_words": [["a", "b"]],
    }
    assert (answer.finish_reason, answer.total_tokens, answer.tokens_per_second) == (None,) * 3
    with pytest.raises(InputError, match="no value for max_tokens"):
        list(client.generate(PROMPT))


def test_older_tensorrt_llm(connect, parrots):
    got = received(connect(parrots, "old_trtllm").generate("Hi", max_tokens=2, seed=2**63))
    assert (got["random_seed"], got["bad_words"], got["stop_words"]) == ([[2**63]], [[""]], [[""]])


def test_cumulative_text(connect, parrots):
    client, options = connect(parrots, "trtllm"), {"max_tokens": 1, "cumulative": True}
    pieces = client.generate(PROMPT, parameters={"accumulate": True}, **options)
    assert received(pieces)["text_input"] == [[PROMPT]]
    with pytest.raises(ProtocolError, match="does not begin with the text before"):
        list(client.generate(PROMPT, **options))


def test_llava(connect, parrots):
    client, url = connect(parrots, "llava"), "https://example.com/cat.png"
    options = {name: value for name, value in SAMPLING.items() if name != "top_p"}
    answer = client.generate(PROMPT, image=url, **options)
    assert received(answer) == {"prompt": [PROMPT], "image": [url]} | {
        n: [v] for n, v in options.items()
    }
    assert (
        answer.finish_reason,
        answer.prompt_tokens,
        answer.completion_tokens,
        answer.total_tokens,
    ) == ("stop", 11, 4, 15)
    for option in ({"top_p": 0.5}, {"stop": "x"}, {"max_new_tokens": 1}, {"top_k": 1.5}):
        with pytest.raises(InputError, match=next(iter(option))):
            list(client.generate(PROMPT, image=url, **option))


def test_images_travel_as_the_files_bytes(parrots, tmp_path):
    picture, path = Image.new("RGB", (3, 2), "red"), tmp_path / "red.jpg"
    picture.save(path)

    def sent(url, image, **options):
        return received(FastNNClient(url, "llava").generate("", image=image, **options))["image"][0]

    for image in (path, str(path), path.read_bytes()):
        assert sent(parrots.grpc_url, image) == {"hex": path.read_bytes().hex()}
    decoded = Image.open(io.BytesIO(bytes.fromhex(sent(parrots.grpc_url, picture)["hex"])))
    assert decoded.tobytes() == picture.tobytes()
    assert (
        base64.b64decode(sent(parrots.http_url, path, image_format="base64")) == path.read_bytes()
    )
    assert sent(parrots.http_url, "s3://bucket/cat", image_format="url") == "s3://bucket/cat"
    with pytest.raises(InputError, match="use gRPC"):
        sent(parrots.http_url, path)
    with pytest.raises(InputError, match="cannot read the image"):
        sent(parrots.grpc_url, "absent.png")


def test_a_model_of_no_convention_is_told_its_names(connect, parrots):
    client = connect(parrots, "own")
    with pytest.raises(InputError, match="set prompt_input= .*system, question"):
        list(client.generate("Hi"))
    pieces = client.generate(
        "Hi", prompt_input="question", text_output="reply", inputs={"system": "Be brief"}
    )
    assert received(pieces) == {"question": ["Hi"], "system": ["Be brief"]}


def test_chat_messages_go_through_the_template(parrots):
    from transformers import AutoTokenizer

    checkpoint, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Hi"}],
    )
    client = FastNNClient(parrots.grpc_url, "vllm")
    for tokenizer in (checkpoint, AutoTokenizer.from_pretrained(checkpoint)):
        (prompt,) = received(client.generate(messages, tokenizer=tokenizer))["text_input"]
        assert prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(InputError, match="pass tokenizer="):
        client.generate(messages)
    with pytest.raises(InputError, match="generate_many"):
        client.generate(["one", "two"])


def test_many_prompts_come_back_in_order(connect, parrots):
    prompts = [str(n) * (50 - 4 * n) for n in range(10)]
    done = list(connect(parrots, "vllm").generate_many(iter(prompts), concurrency=4, max_tokens=5))
    assert [json.loads(one.text)["text_input"][0] for one in done] == prompts
    assert {one.finish_reason for one in done} == {"length"}


def test_speak_explains_a_model_that_cannot(connect, zoo):
    with pytest.raises(InputError, match="audio output.*middle_out or last_out"):
        list(connect(zoo, "mixed").speak("Hi"))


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

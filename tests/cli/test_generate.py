import json
import os
import subprocess
import sys
import wave

import pytest


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_every_flag_reaches_the_model(fastnn, parrots, protocol):
    options = {"max_tokens": 9, "temperature": 0.5, "top_k": 3, "top_p": 0.75, "seed": 7}
    options["frequency_penalty"] = 0.25
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--stop=a", "--stop=b", "--parameter=lora_name=mine", "--parameter=min_p=0.1"]
    options |= {"stop": ["a", "b"], "lora_name": "mine", "min_p": 0.1}
    url = getattr(parrots, f"{protocol}_url")
    run = fastnn("generate", "Hi 🙂", "--url", url, "-m", "vllm", *flags)
    sent = json.loads(run.out)
    assert sent["text_input"] == ["Hi 🙂"]
    assert json.loads(sent["sampling_parameters"][0]) == options
    assert run.err.startswith("finish reason: length, 5 prompt tokens")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "What?", "--image", "absent.png"], "absent.png"),
        (["generate", "Hi", "--parameter", "lora_name"], "NAME=VALUE"),
        (["speak", " "], "no text"),
        (["speak", "Hi", "-o", "absent/a.wav"], "--output"),
    ],
)
def test_a_mistake_is_one_line(fastnn, arguments, message):
    assert message in fastnn(*arguments).failure()


def test_a_model_of_another_kind_is_named(fastnn, parrots):
    assert (
        "cannot tell the audio"
        in fastnn("speak", "Hi", "-m", "vllm", "-u", parrots.http_url).failure()
    )


@pytest.mark.full
def test_the_bundled_llm_chats(fastnn):
    run = fastnn("generate", "--chat", "What is the capital of France?", "--max-tokens", 12)
    assert "Paris" in run.out


@pytest.mark.full
def test_the_bundled_vlm_sees_a_cat(fastnn, shared_data):
    run = fastnn("generate", "What animal is this?", "--image", shared_data / "images/chelsea.png")
    assert "cat" in run.out.lower()


@pytest.mark.full
def test_speak_writes_a_wav(fastnn):
    assert fastnn("speak", "Good morning. It is raining.", "-o", "a.wav").code == 0
    with wave.open("a.wav") as wav:
        assert 1 < wav.getnframes() / wav.getframerate() < 5


def test_text_that_the_locale_lacks_is_escaped(parrots):
    command = [sys.executable, "-m", "fastnn_client", "generate", "café", "-u", parrots.http_url]
    command += ["-m", "vllm"]
    variables = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"caf\xe9" in subprocess.check_output(command, env=variables)

import re
from contextlib import closing
from difflib import SequenceMatcher

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.signal import resample_poly
from serving.reference_client import eventually, is_working, stream

from fastnn_client import FastNNClient, LocalTriton

pytestmark = pytest.mark.full

TEXT = "The morning train was late. We walked along the river. Then we had coffee in the garden."


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("piper", reason="needs the [tts] extra")
    with LocalTriton(models=["tts"]) as server:
        yield server


def test_whisper_gets_the_words_back_from_a_chunk_per_sentence(server):
    with FastNNClient(server.grpc_url, "tts") as client:
        chunks = list(client.speak(TEXT))
    assert [chunk.sample_rate for chunk in chunks] == [22050] * 3
    audio = resample_poly(np.concatenate([chunk.samples for chunk in chunks]), 16000, 22050)
    processor = hf.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        heard = processor.decode(
            model.generate(features, language="en")[0], skip_special_tokens=True
        )
    said, heard = (re.findall(r"[a-z]+", text.lower()) for text in (TEXT, heard))
    matched = sum(block.size for block in SequenceMatcher(None, said, heard).get_matching_blocks())
    assert matched >= len(said) - 2, heard  # the voice is random, and cannot be seeded


def test_the_first_chunk_comes_while_the_rest_is_unspoken_and_others_do_not_wait(server):
    with closing(stream(server, "tts", {"text": " ".join([TEXT] * 200)})) as long:
        next(long)
        assert len(list(stream(server, "tts", {"text": "Hello."}))) == 1
        assert is_working(server)
    eventually(lambda: not is_working(server), seconds=10)


def test_a_text_without_words_ends_with_no_chunk(server):
    assert list(stream(server, "tts", {"text": " "})) == []

import io

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from scoring.tiny_scorers import RATE, tones
from text.serverless import served_model

from fastnn_client import InputError
from fastnn_client.processors import SpeechRecognitionProcessor

TONE = tones([4])
SHERPA = served_model(["WAV FP32 -1 -1", "WAV_LENS INT32 -1 1"], ["TRANSCRIPTS BYTES -1 1"])


def chunks_of(example, **options):
    """The samples of each request for a clip."""
    rows = SpeechRecognitionProcessor(**options).for_model(SHERPA).process([example])
    return [np.asarray(row["WAV"])[: row["WAV_LENS"].item()] for row in rows]


def samples_of(audio, **keys):
    return np.concatenate(chunks_of({"audio": audio, **keys}))


def encoded(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    "audio",
    [
        encoded(TONE),
        encoded(TONE, format="FLAC", subtype="PCM_24"),
        encoded(np.stack([2 * TONE, 0 * TONE], 1), subtype="FLOAT"),
        {"bytes": encoded(TONE), "path": "elsewhere.wav"},
        {"array": TONE.tolist(), "sampling_rate": RATE},
        ((TONE * 2**15).astype(np.int16), RATE),
        (np.stack([2 * TONE, 0 * TONE]), RATE),
    ],
    ids=range(7),
)
def test_every_form_gives_the_same_samples(audio):
    np.testing.assert_allclose(samples_of(audio), TONE, atol=1e-4)


def test_resampling_in_blocks_is_resampling_whole():
    stereo = np.random.default_rng(0).normal(0, 0.1, (600_000, 2)).astype(np.float32)
    expected = soxr.resample(stereo.mean(1), 44_100, RATE)
    samples = samples_of(encoded(stereo, 44_100, subtype="FLOAT"))
    np.testing.assert_allclose(samples, expected, atol=1e-5)


def test_an_mp3_is_read_whole():
    samples = samples_of(encoded(tones([4] * 9), format="MP3"))
    assert np.corrcoef(samples, tones([4] * 9))[0, 1] > 0.99


def hours_by_its_header():
    flac = bytearray(encoded(TONE, format="FLAC"))
    flac[22:26] = (3 * 3600 * RATE).to_bytes(4, "big")
    return bytes(flac)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"RIFF", "cannot be read as audio"),
        (encoded(tones([4] * 9), format="FLAC")[:-9000], "damaged|cut short"),
        (encoded(TONE[:0]), "no samples"),
        (encoded(TONE * np.nan, subtype="FLOAT"), "NaN"),
        (encoded(TONE, 8), "rate is 8,"),
        (hours_by_its_header(), "lasts 3 hours"),
        ({"array": TONE}, "rate is None"),
        (TONE, "samples with their rate"),
        ((np.arange(9), RATE), "not int64"),
        ("nowhere.wav", "no audio file nowhere.wav"),
    ],
    ids=range(10),
)
def test_bad_audio_is_refused(audio, message):
    with pytest.raises(InputError, match=message):
        samples_of(audio)


def test_an_offset_past_the_end_is_refused():
    with pytest.raises(InputError, match="no part of its 0.7 seconds"):
        samples_of(encoded(TONE), offset=1)


@settings(max_examples=50)
@given(st.sampled_from(["WAV", "FLAC", "OGG"]), st.integers(0, 120), st.binary(max_size=4))
def test_a_damaged_header_is_read_or_refused(format, place, damage):
    content = bytearray(encoded(TONE[:800], format=format))
    content[place : place + len(damage)] = damage
    try:
        assert np.isfinite(samples_of(bytes(content))).all()
    except InputError as error:
        assert "audio" in str(error) or "rate" in str(error)


@settings(max_examples=50)
@given(st.integers(1, 3000), st.integers(10, 500))
def test_chunks_cover_a_clip_once(length, longest):
    clip = {"audio": (TONE[:length], 1000)}
    chunks = chunks_of(clip, sampling_rate=1000, chunk_seconds=longest / 1000)
    assert np.array_equal(np.concatenate(chunks), TONE[:length])
    assert all(0 < len(chunk) <= longest for chunk in chunks)

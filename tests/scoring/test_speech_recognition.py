import json

import datasets
import jiwer
import numpy as np
import pyarrow
import pytest
import soundfile
import torch
import transformers
from cli.serving import client_of
from scoring.tiny_scorers import RATE, tones
from text.serverless import scores_of
from text.tiny_checkpoints import run_locally

from fastnn_client import FastNNError, InputError, evaluate, predict, read_examples
from fastnn_client.processors import SpeechRecognitionProcessor, Transcript

PITCHES = [[4], [5, 9, 7], [12, 3, 3, 8, 6, 10]]


def clip(pitches, rate=RATE, **options):
    return {"audio": {"array": tones(pitches, rate, **options), "sampling_rate": rate}}


def said(pitches):
    return " ".join(f"f{pitch}" for pitch in pitches)


def transcribe(client, clips, **options):
    processor = SpeechRecognitionProcessor.from_client(client, **options)
    return [result.text for result in predict(client, clips, processor, progress=False)]


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * RATE)).astype(np.float32)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sherpa", {}),
        ("sherpa_step", {}),
        ("wenet_step", {}),
        ("wenet_streaming", {}),
    ],
)
def test_sherpa_and_wenet_offline_and_streaming(connect, name, options, protocol):
    clips = [*map(clip, PITCHES), clip([5], 44_100), clip([0])]
    texts = transcribe(connect(name, protocol), clips, **options)
    assert texts == [*map(said, PITCHES), "f5", ""]


def test_whisper_gets_its_prefix(connect):
    prefix = "<|startoftranscript|><|{}|><|transcribe|><|notimestamps|> f4"
    client = connect("whisper")
    assert transcribe(client, [clip([4])]) == [prefix.format("en")]
    assert transcribe(client, [clip([4])], language="de") == [prefix.format("de")]
    assert transcribe(client, [clip([4])], text_prefix="mine") == ["mine f4"]


def test_a_long_clip_is_transcribed_whole_and_no_word_is_cut(connect):
    pitches = np.random.default_rng(0).integers(3, 30, 70).tolist()
    assert transcribe(connect("sherpa"), [clip(pitches, seconds=0.93)]) == [said(pitches)]


def test_a_ctc_transcript_is_that_of_the_clip_alone(connect, ctc):
    model = transformers.AutoModelForCTC.from_pretrained(ctc)
    theirs = transformers.Wav2Vec2Processor.from_pretrained(ctc)
    samples = [noise(seconds, seed) for seed, seconds in enumerate((0.3, 2, 0.3, 1))]
    inputs = [theirs(audio=x, sampling_rate=RATE, return_tensors="pt") for x in samples]
    expected = [theirs.decode(model(**one).logits[0].argmax(1)) for one in inputs]
    clips = [(x, RATE) for x in samples]
    assert len(set(expected)) == 4
    assert transcribe(connect("ctc"), clips) == expected
    processor = SpeechRecognitionProcessor.from_pretrained(ctc)
    assert [result.text for result in run_locally(processor, model, clips)] == expected


def test_a_clip_shorter_than_a_frame_is_not_an_error(connect):
    assert len(transcribe(connect("ctc"), [(noise(0.005), RATE)])[0]) <= 5


def test_ctc_windows_keep_each_letter_once(ctc):
    def model(input_values):
        """Each frame's pitch is a letter, and silence the blank."""
        frames = input_values.unfold(1, 400, 320)
        pitch = (torch.fft.rfft(frames, 1600).abs().argmax(2) / 10).round().long()
        letters = torch.where(frames.std(2) > 1, pitch, 0)
        return {"logits": torch.nn.functional.one_hot(letters, 31).float()}

    pitches = np.random.default_rng(0).integers(5, 31, 40).tolist()
    processor = SpeechRecognitionProcessor.from_pretrained(ctc, chunk_seconds=5)
    assert {len(row["input_values"]) for row in processor.process([clip(pitches)])} == {5 * RATE}
    (result,) = run_locally(processor, model, [clip(pitches)])
    assert result == Transcript("".join(chr(ord("A") + pitch - 5) for pitch in pitches), 28.0)


@pytest.fixture
def folder(tmp_path):
    for number, (pitches, suffix) in enumerate(zip(PITCHES, ("wav", "flac", "ogg"), strict=True)):
        soundfile.write(tmp_path / f"{number}.{suffix}", tones(pitches, 22_050), 22_050)
    return tmp_path


def write_manifest(folder, rows):
    (folder / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_examples(folder / "clips.jsonl", "speech-recognition")


def test_a_manifest_is_scored_and_timed(connect, folder, caplog):
    rows = [
        {"audio_filepath": "0.wav", "text": "F4!", "duration": 0.1},
        {"audio_filepath": "1.flac", "text": "f5 f8 f7"},
        {"audio_filepath": "2.ogg", "text": "f8 f6", "offset": 2.1, "duration": 1.4},
        {"audio_filepath": "0.wav", "text": ""},
    ]
    processor = SpeechRecognitionProcessor(normalizer="basic")
    report = evaluate(connect("sherpa"), write_manifest(folder, rows), processor, progress=False)
    assert report.metrics == pytest.approx({"wer": 100 * 2 / 6, "cer": 100 * 3 / 15})
    assert "clips.jsonl:4 has an empty text" in caplog.text
    assert report.worst_errors[0].source.endswith("clips.jsonl:2")
    assert report.figures["audio_seconds"] == pytest.approx(4.9)
    assert report.figures["real_time_factor"] == pytest.approx(report.seconds / 4.9)


def test_a_folder_and_a_datasets_column_are_read(connect, folder):
    client, expected = connect("sherpa"), list(map(said, PITCHES))
    assert transcribe(client, folder) == expected
    assert transcribe(client, read_examples(folder, "speech-recognition")) == expected
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(folder.iterdir())]
    features = datasets.Features({"audio": datasets.Audio()})
    table = pyarrow.table({"audio": cells}).cast(features.arrow_schema)
    dataset = datasets.Dataset(table, datasets.DatasetInfo(features=features))
    assert transcribe(client, dataset) == expected
    assert transcribe(client, dataset.to_iterable_dataset()) == expected
    dataset.to_parquet(folder / "clips.parquet")
    dataset.save_to_disk(folder / "saved")
    for name in ("clips.parquet", "saved"):
        assert transcribe(client, read_examples(folder / name, "speech-recognition")) == expected


def test_a_bad_clip_is_named_by_file_and_line(connect, folder):
    (folder / "bad.wav").write_text("<html>not found</html>")
    examples = write_manifest(folder, [{"audio": name} for name in ("0.wav", "bad.wav")])
    with pytest.raises(InputError, match=r"clips.jsonl:2: .*bad.wav cannot be read as audio"):
        transcribe(connect("sherpa"), examples)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "mister gray is 21 now"),
        ({"language": "fr"}, "mr grey is twenty one now"),
        ({"normalizer": False}, "Mr. Grey is twenty-one, now!"),
        ({"normalizer": str.upper}, "MR. GREY IS TWENTY-ONE, NOW!"),
        ({"normalizer": "string:capwords"}, "Mr. Grey Is Twenty-one, Now!"),
    ],
)
def test_both_texts_are_normalised(options, expected):
    text = "Mr. Grey is  twenty-one, now!"
    inputs = SpeechRecognitionProcessor(**options).metric_inputs([Transcript(text, 1)], [text])
    assert inputs == ([expected], [expected])


@pytest.mark.parametrize(
    "options",
    [
        {"normalizer": "dutch"},
        {"normalizer": "no:such"},
        {"chunk_seconds": 0},
        {"sampling_rate": 16},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SpeechRecognitionProcessor(**options)


def test_a_prediction_line_can_be_scored_again():
    processor, result = SpeechRecognitionProcessor(), Transcript("", 1.5)
    fields = processor.prediction_fields({"audio": "a.wav"}, result)
    assert fields["audio"] == "a.wav"
    assert processor.read_prediction({}, fields) == result


def test_a_ctc_model_needs_its_checkpoint(connect):
    with pytest.raises(InputError, match="no input WAV.*checkpoint"):
        predict(connect("ctc"), [clip([4])], SpeechRecognitionProcessor())


def test_the_published_error_rate_of_a_system(shared_data):
    lines = (shared_data / "librispeech" / "hypotheses.jsonl").read_text().splitlines()
    hypotheses, texts = ([json.loads(x)[key] for x in lines] for key in ("hypothesis", "text"))
    results, examples = [Transcript(text, 1) for text in hypotheses], [{"text": t} for t in texts]
    scores = scores_of(SpeechRecognitionProcessor(normalizer=False), results, examples)
    assert scores["wer"] == pytest.approx(9.6078, abs=1e-4)
    assert scores["cer"] == pytest.approx(100 * jiwer.cer(texts, hypotheses))


@pytest.mark.full
def test_the_bundled_model_is_whisper(shared_data):
    paths = sorted((shared_data / "librispeech" / "audio").iterdir())[:3]
    samples = [soundfile.read(path, dtype="float32")[0] for path in paths]
    theirs = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = theirs(audio=samples[2], sampling_rate=RATE, return_tensors="pt").input_features
    expected = theirs.decode(model.generate(features, language="en")[0], skip_special_tokens=True)
    with client_of("asr") as client:
        texts = transcribe(client, paths)
        assert texts[2] == expected.strip()
        assert sum(map(len, samples)) > 30 * RATE
        (whole,) = transcribe(client, [(np.concatenate(samples), RATE)])
        assert jiwer.cer(" ".join(texts), whole) < 0.15
        with pytest.raises(FastNNError, match="in chunks"):
            client.request({"WAV": np.concatenate(samples)[None]})
        with pytest.raises(FastNNError, match="does not know the language"):
            transcribe(client, paths[:1], language="xx")


@pytest.mark.parametrize(
    ("saved", "prefix"),
    [
        ({}, "<|en|><|transcribe|>"),
        ({"language": "german"}, "<|de|><|transcribe|>"),
        ({"language": "<|fr|>", "task": "translate"}, "<|fr|><|translate|>"),
        ({"forced_decoder_ids": [[1, 7]], "lang_to_id": {"<|hi|>": 7}}, "<|hi|><|transcribe|>"),
    ],
)
def test_whispers_saved_language_and_task_are_followed(tmp_path, saved, prefix):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "whisper"}))
    (tmp_path / "generation_config.json").write_text(json.dumps(saved))
    assert prefix in SpeechRecognitionProcessor.from_pretrained(tmp_path).text_prefix
    chosen = SpeechRecognitionProcessor.from_pretrained(tmp_path, language="es")
    assert "<|es|>" in chosen.text_prefix


@pytest.mark.parametrize("language", ["hi", "en"])
def test_vowel_signs_count(language):
    processor = SpeechRecognitionProcessor(language=language)
    (metric,) = processor.default_metrics().values()
    metric.update(*processor.metric_inputs([Transcript("का ला", 1.0)], ["की ली"]))
    assert metric.compute()["wer"] == 100

"""The bundled asr, on a checkpoint that was saved with its own settings."""

import numpy as np
import pytest
import transformers as hf
from serving.reference_client import infer
from serving.repositories import copy_bundled

from fastnn_client import LocalTriton


@pytest.mark.full
def test_the_saved_language_task_and_beams_apply_unless_a_prefix_is_sent(tmp_path, shared_data):
    import soundfile

    processor = hf.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    model.generation_config.update(num_beams=3, max_length=16)
    model.generation_config.language, model.generation_config.task = "german", "transcribe"
    for part in (processor, model):
        part.save_pretrained(tmp_path / "german")
    samples, _ = soundfile.read(shared_data / "librispeech/audio/1688-142285-0002.flac", dtype="f4")
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    german, english = (
        processor.decode(model.generate(features, **options)[0], skip_special_tokens=True).strip()
        for options in ({}, {"language": "en"})
    )
    prefix = b"<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    folder = copy_bundled("asr", tmp_path / "models/asr", tmp_path / "german")
    with LocalTriton(folder.parent) as server:
        heard = [
            infer(server, "asr", {"WAV": samples[None], **more})["TRANSCRIPTS"].item().decode()
            for more in ({"TEXT_PREFIX": np.array([[prefix]], object)}, {})
        ]
    assert heard == [english, german] and english != german

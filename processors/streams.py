"""What a task needs whose rows are the keywords of `generate` or `speak`."""

from typing import Any

from fastnn_client import ModelSpec
from fastnn_client._generation.conventions import speech_convention
from fastnn_client._generation.options import (
    GenerateOptions,
    Prompt,
    SpeakOptions,
    sampling_options,
)
from fastnn_client._generation.prompts import is_url, load_templater
from fastnn_client._generation.speech import wav_bytes
from fastnn_client._generation.text_request import greedy_defaults
from fastnn_client.processors.audio.clips import read_audio, require_audio_libraries

__all__ = [
    "GenerateOptions",
    "Prompt",
    "SpeakOptions",
    "greedy_defaults",
    "is_url",
    "load_templater",
    "reference_inputs",
    "sampling_options",
    "wav_bytes",
]


def reference_inputs(spec: ModelSpec, audio: Any, text: str | None) -> dict[str, Any]:
    """The `inputs` of `speak` for a clip and its words, each of which may be `None`."""
    convention, inputs = speech_convention(spec), dict[str, Any]()
    if audio is not None:
        require_audio_libraries()
        rate = spec.parameters.get(convention.reference_rate_parameter, convention.reference_rate)
        inputs[convention.reference_audio_input] = read_audio(audio, int(rate))
    if text is not None:
        inputs[convention.reference_text_input] = text
    return inputs

"""A recording of a voice, as the inputs of a speech model that imitates it."""

from typing import Any

from fastnn_client import ModelSpec
from fastnn_client._errors import require_extra
from fastnn_client._generation.conventions import speech_convention
from fastnn_client.processors.audio.clips import read_audio


def reference_inputs(spec: ModelSpec, audio: Any, text: str | None) -> dict[str, Any]:
    """The `inputs` of `speak` for a clip and its words, each of which may be `None`."""
    convention, inputs = speech_convention(spec), dict[str, Any]()
    if audio is not None:
        require_extra("speech", "reading a reference voice", "soundfile", "soxr")
        rate = spec.parameters.get(convention.reference_rate_parameter, convention.reference_rate)
        inputs[convention.reference_audio_input] = read_audio(audio, int(rate))
    if text is not None:
        inputs[convention.reference_text_input] = text
    return inputs

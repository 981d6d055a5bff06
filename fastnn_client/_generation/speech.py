"""A speech model's responses as audio."""

import os
import wave
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from fastnn_client._values.datatypes import FLOATS
from fastnn_client._values.errors import InputError
from fastnn_client._values.spec import ModelSpec

_RATE_OUTPUTS = ("sample_rate", "sampling_rate")
_FULL_SCALE = 2**15


@dataclass(frozen=True)
class AudioChunk:
    """A stretch of mono audio.

    Attributes:
        samples: A one-dimensional float32 tensor, from -1 to 1.
        sample_rate: Samples a second.
    """

    samples: torch.Tensor
    sample_rate: int


class SpeechDecoder:
    """Finds a model's text input and audio output, and reads its responses."""

    def __init__(self, spec: ModelSpec, sample_rate: int | None) -> None:
        texts = [t.name for t in spec.inputs if t.datatype == "BYTES" and not t.optional]
        sounds = [
            t.name
            for t in spec.outputs
            if t.datatype in {*FLOATS, "INT16"} and t.name not in _RATE_OUTPUTS
        ]
        self.text_input = _the_one(spec, texts, "text", "text input")
        self._audio_output = _the_one(spec, sounds, "audio", "audio output")
        self._rate_output = next((t.name for t in spec.outputs if t.name in _RATE_OUTPUTS), "")
        self._asked_rate = self._rate = sample_rate
        if not self._rate_output and sample_rate is None:
            raise InputError(f"model {spec.name!r} does not say its sample rate: pass sample_rate=")

    def feed(self, outputs: Mapping[str, Any]) -> AudioChunk | None:
        if self._rate_output in outputs:
            self._rate = int(outputs[self._rate_output].reshape(-1)[0])
            if self._asked_rate not in (None, self._rate):
                raise InputError(f"the model speaks at {self._rate} Hz, not at {self._asked_rate}")
        audio = outputs.get(self._audio_output)
        if audio is None or not audio.numel():
            return None
        if self._rate is None:
            raise InputError("the model sent audio before its sample rate: pass sample_rate=")
        if audio.numel() != max(audio.shape, default=1):
            raise InputError(
                f"audio of shape {list(audio.shape)} is not mono: read it with stream()"
            )
        scale = 1 if audio.is_floating_point() else _FULL_SCALE
        return AudioChunk(audio.reshape(-1).float() / scale, self._rate)


def write_wav(chunks: Iterable[AudioChunk], path: str | os.PathLike[str]) -> float:
    """Write 16-bit mono audio as it arrives, and return its length in seconds.

    The file is a valid WAV after every chunk, so a stream that fails leaves what came before.
    """
    remaining = iter(chunks)
    if (first := next(remaining, None)) is None:
        raise InputError("there is no audio to write")
    with Path(path).open("wb") as file, wave.open(file, "wb") as wav:
        wav.setparams((1, 2, first.sample_rate, 0, "NONE", ""))
        for chunk in chain([first], remaining):
            if chunk.sample_rate != first.sample_rate:
                raise InputError(
                    f"the sample rate changed from {first.sample_rate} to {chunk.sample_rate}"
                )
            levels = (
                (chunk.samples.float() * _FULL_SCALE).round().clamp(-_FULL_SCALE, _FULL_SCALE - 1)
            )
            wav.writeframes(levels.to(torch.int16).numpy(force=True).tobytes())
            file.flush()
        return wav.getnframes() / first.sample_rate


def _the_one(spec: ModelSpec, names: list[str], usual: str, what: str) -> str:
    if usual in names or len(names) == 1:
        return usual if usual in names else names[0]
    found = f"it could be {' or '.join(names)}" if names else "it has none"
    raise InputError(f"cannot tell the {what} of model {spec.name!r}, as {found}: use stream()")

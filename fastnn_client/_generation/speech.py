"""A speech model's responses as audio."""

import io
import math
import os
import wave
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch

from fastnn_client._binding.arrays import to_array
from fastnn_client._errors import InputError
from fastnn_client._generation.conventions import (
    AUDIO_OUTPUTS,
    RATE_OUTPUTS,
    SPOKEN_TEXT_INPUTS,
    SpeechConvention,
    speech_convention,
)
from fastnn_client._protocol.arguments import check_count
from fastnn_client._protocol.datatypes import FLOATS
from fastnn_client._protocol.spec import ModelSpec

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


def speech_batch(spec: ModelSpec, text: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The batch for a text. `inputs` go by the model's names."""
    if not isinstance(text, str | bytes):
        raise InputError(f"speak takes one text, not {type(text).__name__}")
    required = [t.name for t in spec.inputs if t.datatype == "BYTES" and not t.optional]
    free = [name for name in required if name in SPOKEN_TEXT_INPUTS or name not in inputs]
    text_input = _the_one(spec, free, SPOKEN_TEXT_INPUTS, "text input")
    if text_input in inputs:
        raise InputError(f"{text_input} is given twice: it is the input that takes the text")
    convention, batch = speech_convention(spec), dict[str, Any]({text_input: text})
    reference = inputs.get(convention.reference_audio_input)
    if reference is not None:  # the binder drops the length if the model takes none
        batch[convention.reference_length_input] = to_array(reference, "FP32").size
    return batch | dict(inputs)


class SpeechDecoder:
    """Reads a model's responses, and cross-fades them where they overlap."""

    is_done = False  # the model alone ends its speech

    def __init__(self, spec: ModelSpec, sample_rate: int | None, overlap: float | None) -> None:
        convention = speech_convention(spec)
        if sample_rate is not None:
            check_count("sample_rate", sample_rate, 1)
        sounds = [
            t.name
            for t in spec.outputs
            if t.datatype in {*FLOATS, "INT16"} and t.name not in RATE_OUTPUTS
        ]
        self._audio_output = _the_one(spec, sounds, AUDIO_OUTPUTS, "audio output")
        self._rate_output = next((t.name for t in spec.outputs if t.name in RATE_OUTPUTS), "")
        self.outputs_read = (self._audio_output, self._rate_output)
        self._asked_rate, self._rate = sample_rate, sample_rate or convention.sample_rate
        if not self._rate_output and self._rate is None:
            raise InputError(f"model {spec.name!r} does not say its sample rate: pass sample_rate=")
        if overlap is None:
            overlap = _configured_overlap(spec, convention)
        elif not (isinstance(overlap, int | float) and 0 <= overlap < math.inf):
            raise InputError(f"overlap must be a number of seconds from 0 up, not {overlap!r}")
        self._overlap, self._tail = overlap, torch.empty(0)

    def feed(self, outputs: Mapping[str, Any]) -> AudioChunk | None:
        """The new audio in one response, whose outputs go by the model's names."""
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
        samples = audio.reshape(-1).float() / (1 if audio.is_floating_point() else _FULL_SCALE)
        if shared := round(self._overlap * self._rate):
            samples = _cross_fade(self._tail.to(samples.device), samples)
            samples, self._tail = samples[:-shared], samples[-shared:]
        return self._chunk(samples)

    def finish(self) -> AudioChunk | None:
        return self._chunk(self._tail)

    def _chunk(self, samples: torch.Tensor) -> AudioChunk | None:
        return AudioChunk(samples, self._rate) if self._rate and len(samples) else None


def write_wav(chunks: Iterable[AudioChunk], path: str | os.PathLike[str]) -> float:
    """Write 16-bit mono audio as it arrives, and return its length in seconds.

    The file is a valid WAV after every chunk, so a stream that fails leaves what came before.
    """
    remaining = iter(chunks)
    if (first := next(remaining, None)) is None:
        raise InputError("there is no audio to write")
    with Path(path).open("wb") as file:
        return _write(chain([first], remaining), first.sample_rate, file)


def wav_bytes(audio: AudioChunk) -> bytes:
    """The file that `write_wav` would write."""
    _write([audio], audio.sample_rate, file := io.BytesIO())
    return file.getvalue()


def _write(chunks: Iterable[AudioChunk], rate: int, file: BinaryIO) -> float:
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, rate, 0, "NONE", ""))
        for chunk in chunks:
            if chunk.sample_rate != rate:
                raise InputError(f"the sample rate changed from {rate} to {chunk.sample_rate}")
            levels = (
                (chunk.samples.float() * _FULL_SCALE).round().clamp(-_FULL_SCALE, _FULL_SCALE - 1)
            )
            wav.writeframes(levels.to(torch.int16).numpy(force=True).tobytes())
            file.flush()
        return wav.getnframes() / rate


def _cross_fade(tail: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    """Join the end of one chunk to the next, whose start repeats it."""
    size = min(len(tail), len(samples))
    rising = torch.linspace(0, 1, size, device=samples.device)
    return torch.cat([torch.lerp(tail[:size], samples[:size], rising), tail[size:], samples[size:]])


def _configured_overlap(spec: ModelSpec, convention: SpeechConvention) -> float:
    if not (convention.overlap_parameter and spec.decoupled):
        return 0.0
    setting = spec.parameters[convention.overlap_parameter]
    try:
        return math.ceil(float(setting) * convention.frame_rate) / convention.frame_rate
    except (ValueError, OverflowError):
        raise InputError(
            f"the config of model {spec.name!r} has {setting!r} for "
            f"{convention.overlap_parameter}: pass overlap= in seconds"
        ) from None


def _the_one(spec: ModelSpec, names: list[str], usual: tuple[str, ...], what: str) -> str:
    found = [name for name in usual if name in names]
    if found or len(names) == 1:
        return (found or names)[0]
    choice = f"it could be {' or '.join(names)}" if names else "it has none"
    raise InputError(f"cannot tell the {what} of model {spec.name!r}, as {choice}: use stream()")

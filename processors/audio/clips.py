"""Reading a clip as mono samples at a model's rate, and finding where to cut a long one."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastnn_client import InputError
from fastnn_client._errors import require_extra
from fastnn_client.processors.rows import as_array

Samples = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset(
    {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"}
)
# docs/speech.md states these.
AUDIO_SECONDS = 2 * 3600
AUDIO_RATES = range(1000, 384_001)

_BLOCK_SAMPLES = 2**20
_PAUSE_SECONDS = 0.2


def require_audio_libraries() -> None:
    require_extra("speech", "reading audio", "soundfile", "soxr")


def read_audio(
    audio: Any, rate: int, offset: float | None = None, duration: float | None = None
) -> Samples:
    """A clip, or `duration` seconds of it from `offset`, mixed to mono and resampled to `rate`."""
    if isinstance(audio, tuple) and len(audio) == 2:
        audio = {"array": audio[0], "sampling_rate": audio[1]}
    if isinstance(audio, Mapping):
        if audio.get("array") is not None:
            frames, own_rate = _as_frames(audio["array"]), _checked_rate(audio.get("sampling_rate"))
            part = _part(len(frames), own_rate, offset, duration)
            return _converted([frames[part.start : part.stop]], own_rate, rate)
        audio = audio.get("bytes") or audio.get("path")
    if isinstance(audio, bytes):
        return _read_file(io.BytesIO(audio), "its audio", rate, offset, duration)
    if not isinstance(audio, str | os.PathLike):
        raise InputError(
            "'audio' must be a path, a file's bytes, or samples with their rate, as in "
            f"{{'array': samples, 'sampling_rate': 16000}}, not {type(audio).__name__}"
        )
    name = os.fsdecode(audio)
    try:
        if not Path(name).is_file():  # opening a pipe would wait for ever
            raise InputError(f"there is no audio file {name}")
        with Path(name).open("rb") as file:
            return _read_file(file, name, rate, offset, duration)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from error


def _read_file(
    file: Any, name: str, rate: int, offset: float | None, duration: float | None
) -> Samples:
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            part = _part(sound.frames, _checked_rate(sound.samplerate), offset, duration)
            if part.start:
                sound.seek(part.start)
            return _converted(_blocks(sound, len(part), name), sound.samplerate, rate)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{name} cannot be read as audio ({error.error_string.rstrip('.')}): it is damaged, "
            "or not in a format such as WAV, FLAC, Ogg or MP3"
        ) from error


def _blocks(sound: Any, frames: int, name: str) -> Iterator[Samples]:
    """In blocks, so that many channels at a high rate are never held whole."""
    while frames:
        block = sound.read(min(frames, _BLOCK_SAMPLES // sound.channels), "float32", always_2d=True)
        if not len(block):
            if sound.format == "MP3":  # its length is an estimate
                return
            raise InputError(f"{name} is cut short: its last {frames} samples are missing")
        frames -= len(block)
        yield block


def _checked_rate(rate: Any) -> int:
    if not isinstance(rate, Real) or not AUDIO_RATES[0] <= float(rate) <= AUDIO_RATES[-1]:
        raise InputError(
            f"its sampling rate is {rate!r}, and must be from {AUDIO_RATES[0]:,} to "
            f"{AUDIO_RATES[-1]:,} Hz"
        )
    return round(float(rate))


def _part(frames: int, rate: int, offset: float | None, duration: float | None) -> range:
    """The frames to read."""
    part = range(frames)
    if offset is not None:
        if not 0 <= offset < frames / rate or not (duration is None or duration > 0):
            raise InputError(
                f"its offset {offset} and duration {duration} name no part of its "
                f"{frames / rate:g} seconds of audio"
            )
        part = part[round(offset * rate) :]
        part = part if duration is None else part[: round(min(duration * rate, frames))]
    if not part:
        raise InputError("its audio has no samples")
    if len(part) > AUDIO_SECONDS * rate:
        raise InputError(
            f"its audio lasts {len(part) / rate / 3600:.3g} hours, and the limit is "
            f"{AUDIO_SECONDS // 3600}: split it, or give each part an offset and a duration"
        )
    return part


def _as_frames(samples: Any) -> Samples:
    """Samples from -1 to 1, with a column for each channel."""
    array = as_array("audio", samples)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in ("i2", "i4")):
        raise InputError(
            "its samples must be floats, int16 or int32, in one row or one for each channel, "
            f"not {array.dtype} {list(array.shape)}"
        )
    if array.dtype.kind == "i":
        array = array / -np.float32(np.iinfo(array.dtype).min)
    if array.ndim == 1:
        array = array[:, None]
    elif len(array) < array.shape[1]:  # torchaudio puts the channels first
        array = array.T
    return array.astype(np.float32, copy=False)


def _converted(blocks: Iterable[Samples], own_rate: int, rate: int) -> Samples:
    import soxr

    mono: list[Samples] = []
    resampler = soxr.ResampleStream(own_rate, rate, 1) if own_rate != rate else None
    for block in blocks:
        if not np.isfinite(block).all():
            raise InputError("its audio holds NaN or infinity")
        mixed = block.mean(1)
        mono.append(resampler.resample_chunk(mixed) if resampler else mixed)
    if resampler:
        mono.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    if not sum(map(len, mono)):
        raise InputError("its audio has no samples")
    return np.concatenate(mono)


def cut_at_pauses(samples: Samples, longest: int, rate: int) -> Iterator[range]:
    """Cover the clip with spans of at most `longest`, each cut where its last third is quiet."""
    start = 0
    while len(samples) - start > longest:
        first = start + longest * 2 // 3
        width = max(min(int(_PAUSE_SECONDS * rate), longest // 6), 1)
        energy = np.cumsum(np.square(samples[first : start + longest], dtype=np.float64))
        end = first + int(np.argmin(energy[width:] - energy[:-width])) + width // 2
        yield range(start, end)
        start = end
    yield range(start, len(samples))

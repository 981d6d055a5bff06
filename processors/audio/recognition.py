"""Speech recognition."""

from __future__ import annotations

import logging
import math
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fastnn_client import InputError, ServedModel
from fastnn_client.metrics import Metric
from fastnn_client.metrics.error_rates import ErrorRates, word_errors
from fastnn_client.metrics.normalizers import (
    EnglishNormalizer,
    Normalizer,
    normalize_basic,
    normalize_pair,
)
from fastnn_client.processors.audio.clips import (
    AUDIO_SUFFIXES,
    Samples,
    cut_at_pauses,
    read_audio,
    require_audio_libraries,
)
from fastnn_client.processors.base import Processor
from fastnn_client.processors.cells import clean_text, number
from fastnn_client.processors.checkpoints import read_settings
from fastnn_client.processors.dummy_inputs import DummyInputs
from fastnn_client.processors.examples import Place, require, require_text
from fastnn_client.processors.file_columns import CellReader, FileColumns, find_files
from fastnn_client.processors.heads import CheckpointFacts, Head
from fastnn_client.processors.outputs import find_output, require_numbers
from fastnn_client.processors.rows import Row
from fastnn_client.processors.scoring import Verdict

if TYPE_CHECKING:
    from typing_extensions import Self


_USUAL_RATE = 16_000
_CHUNK_SECONDS = 30.0  # Whisper's limit
_SHORTEST_SECONDS = 0.1  # a CTC model's convolutions fail on much less
# The defaults of sherpa's and wenet's streaming models: 16 frames of 40 ms, and their look-ahead.
_STEP_SECONDS, _LOOK_AHEAD_SECONDS = 0.64, 0.05
_SPELLINGS_CHECKPOINT = "openai/whisper-tiny"
_SEGMENT_COLUMNS = ("offset", "duration")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Transcript:
    """What a clip says.

    Attributes:
        text: The model's own text, before any normalising.
        seconds: The length of the clip.
    """

    text: str
    seconds: float


@dataclass(frozen=True)
class _Chunk:
    """A row's part of its clip.

    Attributes:
        clip_seconds: The length of the whole clip.
        kept: Where the row's own part starts and ends, as shares of it. The rest is context.
    """

    clip_seconds: float
    kept: tuple[float, float] = (0.0, 1.0)


class _Speed:
    def __init__(self) -> None:
        self._audio_seconds = 0.0

    def update(self, results: Sequence[Transcript], /) -> None:
        self._audio_seconds += sum(result.seconds for result in results)

    def compute(self, seconds: float, /) -> dict[str, float]:
        if not (self._audio_seconds and seconds):
            return {}
        return {
            "audio_seconds": self._audio_seconds,
            "real_time_factor": seconds / self._audio_seconds,
            "times_real_time": self._audio_seconds / seconds,
        }


def _dummy_audio(model: Any, checkpoint: str | None) -> DummyInputs:
    noise = torch.randn(2, _USUAL_RATE // 2, generator=torch.Generator().manual_seed(0))
    if model.main_input_name == "input_values":  # clips are never padded, so no mask is needed
        return {"input_values": noise}, {"input_values": (1,)}
    if checkpoint is None:
        raise InputError(f"exporting a {type(model).__name__} needs a batch: pass example=")
    extractor = _load("AutoFeatureExtractor", checkpoint, trust_remote_code=False)
    batch = extractor(
        list(noise.numpy()), sampling_rate=extractor.sampling_rate, return_tensors="pt"
    )
    return dict(batch), dict.fromkeys(batch, (1,))


class _SpeechHead(Head):
    def bundled_model(self, facts: CheckpointFacts) -> str | None:
        return "asr" if facts.config.get("model_type") == "whisper" else None


class SpeechRecognitionProcessor(Processor[Transcript]):
    """Transcribes `audio`: a path, a file's bytes, or `{"array": ..., "sampling_rate": ...}`.

    An example is a clip, or a mapping with that key. To be scored it has the reference as `text`.
    With `offset`, and optionally `duration`, in seconds, it is that part of the audio. A folder
    stands for the clips in it.

    The model is a CTC model that gives `logits`, or has the signature of sherpa and wenet: `WAV`
    in and `TRANSCRIPTS` out. The second needs no checkpoint. Each request holds one clip, or one
    chunk of a long one, so no transcript depends on another clip.

    Args:
        feature_extractor: A CTC model's transformers feature extractor.
        tokenizer: A CTC model's tokenizer.
        sampling_rate: The rate that the model takes. Left out, the feature extractor's, or 16,000.
        language: The code of the spoken language, for Whisper's prefix and for the normaliser.
            `from_pretrained` follows the language and the task that a checkpoint saved.
        text_prefix: Whisper's whole prefix, in place of the one for transcribing `language`.
        normalizer: What both texts go through before they are scored: Whisper's `english` or
            `basic`, a function or its `module:name`, or `False` for nothing. `True` is `english`
            for English, and else `basic`.
        streaming: Send each clip as the steps of a sequence. Left out, where the model is
            known to be stateful.
        chunk_seconds: The longest audio in a request. Left out, 30, or 0.64 when streaming.
        first_chunk_seconds: The first step when streaming. Left out, 0.05 longer than the others.
    """

    task = "speech-recognition"
    side_effect_free = True
    bare_key = "audio"
    max_batch_rows = 1
    file_columns = FileColumns(
        inputs={"audio": "audio audio_filepath audio_path wav file_name filename path file"},
        label="text transcript transcription sentence reference txt normalized_text",
        label_role="text",
        extras=_SEGMENT_COLUMNS,
        empty_label_counts=True,  # a clip without speech
        suffixes=AUDIO_SUFFIXES,
    )
    shown_options = ("language", "text_prefix", "normalizer")
    head = _SpeechHead(
        name=task,
        auto_class="AutoModelForCTC",
        classes=("ForCTC", "WhisperForConditionalGeneration"),
        max_batch_size=4,
        # Only training masks frames, and many checkpoints were saved without this.
        unused_weights=tuple(
            f"{family}.masked_spec_embed"
            for family in ("wav2vec2", "wav2vec2_bert", "hubert", "wavlm", "data2vec_audio")
        ),
        dummy_inputs=_dummy_audio,
    )

    def __init__(
        self,
        feature_extractor: Any = None,
        tokenizer: Any = None,
        *,
        sampling_rate: int | None = None,
        language: str = "en",
        text_prefix: str | None = None,
        normalizer: bool | str | Normalizer | None = True,
        streaming: bool | None = None,
        chunk_seconds: float | None = None,
        first_chunk_seconds: float | None = None,
    ) -> None:
        require_audio_libraries()
        if (feature_extractor is None) != (tokenizer is None):
            raise InputError("a CTC model needs both its feature extractor and its tokenizer")
        own_rate = getattr(feature_extractor, "sampling_rate", None)
        self.sampling_rate = (own_rate or _USUAL_RATE) if sampling_rate is None else sampling_rate
        if self.sampling_rate < 1000 or own_rate not in (None, self.sampling_rate):
            raise InputError(f"sampling_rate is {sampling_rate}, not {own_rate or '1000 or more'}")
        for name, seconds in (("chunk", chunk_seconds), ("first_chunk", first_chunk_seconds)):
            if seconds is not None and not 0.01 <= seconds < math.inf:
                raise InputError(f"{name}_seconds must be at least 0.01, not {seconds}")
        self.feature_extractor, self.tokenizer = feature_extractor, tokenizer
        whisper_prefix = f"<|startoftranscript|><|{language}|><|transcribe|><|notimestamps|>"
        self.text_prefix = whisper_prefix if text_prefix is None else text_prefix
        if normalizer is True:
            normalizer = "english" if language == "en" else "basic"
        self.normalizer = normalizer
        if normalizer != "english":  # which is fetched only for scoring
            _find_normalizer(normalizer)
        self.streaming = streaming
        self.sent_as = "sequence" if streaming else "request"
        self.chunk_seconds, self.first_chunk_seconds = chunk_seconds, first_chunk_seconds
        self.pad_values = {"WAV": 0.0}  # WAV_LENS says where the audio ends
        self._shapes: Mapping[str, tuple[int, ...]] = {}
        self._is_ctc = tokenizer is not None
        self._has_warned = False

    @classmethod
    def from_pretrained(
        cls, checkpoint: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        """Build the processor for a CTC or a Whisper checkpoint.

        Args:
            checkpoint: A Hub id or a folder.
            trust_remote_code: Allow the checkpoint's own Python code to run.
            **options: As for the constructor.
        """
        if (read_settings(checkpoint, "config.json") or {}).get("model_type") == "whisper":
            return cls(**_saved_language(checkpoint, options) | options)  # its server gives text
        kinds = "AutoFeatureExtractor", "AutoTokenizer"
        return cls(*(_load(kind, checkpoint, trust_remote_code) for kind in kinds), **options)

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        audio = cells["audio"]
        decoded = isinstance(audio, Mapping) and audio.get("array") is not None
        example = {"audio": audio if decoded else reader.file(audio, "clip")}
        if (text := cells.get("label")) is not None:
            example["text"] = clean_text(text, "transcript") if str(text).strip() else ""
        return example | _read_segment(cells)

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(model := ServedModel.of(client))
        spec = model.spec
        fitted._shapes = {name: declared.shape[1:] for name, declared in model.inputs.items()}
        fitted._is_ctc = "WAV" not in fitted._shapes
        if fitted._is_ctc and self.tokenizer is None:
            raise InputError(
                f"model {spec.name!r} has no input WAV: it takes {', '.join(fitted._shapes)}. If "
                "it is a CTC model, give its checkpoint; if it gives text, rename its input"
            )
        if spec.stateful if self.streaming is None else self.streaming:
            if fitted._is_ctc:
                raise InputError(f"streaming needs the input WAV, which model {spec.name!r} lacks")
            fitted.sent_as = "sequence"
        return fitted

    def as_examples(self, examples: Any) -> Any:
        if isinstance(examples, str | os.PathLike):
            return _find_clips(Path(examples))
        datasets = sys.modules.get("datasets")
        if datasets and isinstance(examples, datasets.Dataset | datasets.IterableDataset):
            for name, feature in (examples.features or {}).items():
                if isinstance(feature, datasets.Audio) and feature.decode:  # it needs torchcodec
                    examples = examples.cast_column(name, datasets.Audio(decode=False))
        return super().as_examples(examples)

    def as_example(self, example: Any) -> Any:
        is_clip = isinstance(example, Mapping) and "audio" not in example and "array" in example
        return {**example, "audio": example} if is_clip else super().as_example(example)

    def encode(self, example: Mapping[str, Any]) -> list[Row]:
        audio, segment = require(example, "audio"), _read_segment(example)
        samples = read_audio(audio, self.sampling_rate, **segment)
        if self.sent_as == "sequence":
            return list(self._streamed_rows(samples))
        return list(self._ctc_rows(samples) if self._is_ctc else self._offline_rows(samples))

    @property
    def _fixed_samples(self) -> int | None:
        """The number of samples that the model insists on, if it does."""
        shape = self._shapes.get("input_values" if self._is_ctc else "WAV", ())
        return shape[0] if len(shape) == 1 and shape[0] > 0 else None

    def _samples_in(self, seconds: float) -> int:
        return min(round(seconds * self.sampling_rate), self._fixed_samples or sys.maxsize)

    def _offline_rows(self, samples: Samples) -> Iterator[Row]:
        rate, longest = self.sampling_rate, self._samples_in(self.chunk_seconds or _CHUNK_SECONDS)
        for span in cut_at_pauses(samples, longest, rate):
            # Whole seconds, as Triton's dynamic batcher joins only requests of equal shape.
            width = min(math.ceil(len(span) / rate) * rate, longest)
            yield self._wav_row(samples, span, width if self._takes("WAV_LENS") else len(span))

    def _streamed_rows(self, samples: Samples) -> Iterator[Row]:
        seconds = self.chunk_seconds or _STEP_SECONDS
        start, width = (
            0,
            self._samples_in(self.first_chunk_seconds or seconds + _LOOK_AHEAD_SECONDS),
        )
        while start < len(samples):
            yield self._wav_row(samples, range(len(samples))[start : start + width], width)
            start, width = start + width, self._samples_in(seconds)

    def _wav_row(self, samples: Samples, span: range, width: int) -> Row:
        inputs: dict[str, Any] = {"WAV": _padded(samples[span.start : span.stop], width)}
        if self._takes("WAV_LENS"):
            inputs["WAV_LENS"] = np.array([len(span)], np.int32)
        if self._takes("TEXT_PREFIX"):
            inputs["TEXT_PREFIX"] = np.array([self.text_prefix], object)
        return Row(inputs, context=_Chunk(len(samples) / self.sampling_rate))

    def _takes(self, name: str) -> bool:
        return name in self._shapes or not self._shapes

    def _ctc_rows(self, samples: Samples) -> Iterator[Row]:
        """Windows of one length. Each has context on both sides of the part that is kept."""
        rate, total = self.sampling_rate, len(samples)
        width = min(self._samples_in(self.chunk_seconds or _CHUNK_SECONDS), total)
        padded_width = self._fixed_samples or max(width, self._samples_in(_SHORTEST_SECONDS))
        for span in cut_at_pauses(samples, total if width == total else width * 5 // 6, rate):
            start = min(max((span.start + span.stop - width) // 2, 0), total - width)
            window = _padded(samples[start : start + width], padded_width)
            features = self.feature_extractor(window, sampling_rate=rate, return_tensors="np")
            inputs = {name: value[0] for name, value in features.items()}
            if "attention_mask" in self._shapes and "input_values" in inputs:
                inputs["attention_mask"] = np.ones(padded_width, np.int64)
            kept = (span.start - start) / padded_width, (span.stop - start) / padded_width
            yield Row(inputs, context=_Chunk(total / rate, kept))

    def outputs_read(self, available: Sequence[str]) -> Sequence[str]:
        wanted = "logits" if self._is_ctc else "TRANSCRIPTS"
        return [wanted] if wanted in available else available

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Any]:
        if not self._is_ctc:
            return list(map(_read_text, find_output(outputs, "TRANSCRIPTS", or_only=True)))
        logits = find_output(outputs, "logits", or_only=True)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 3:
            raise InputError(
                f"expected logits for each frame, but the model's output has shape "
                f"{list(logits.shape)}: is it a CTC model?"
            )
        frames, likeliest = logits.shape[1], require_numbers(logits).numpy().argmax(2)
        bounds = ([round(share * frames) for share in row.context.kept] for row in rows)
        return [
            ids[start:end].tolist() for ids, (start, end) in zip(likeliest, bounds, strict=True)
        ]

    def join_rows(self, parts: Sequence[Any], rows: Sequence[Row]) -> Transcript:
        if self._is_ctc:
            text = self.tokenizer.decode([token for ids in parts for token in ids])
        elif self.sent_as == "sequence":  # each answer repeats and revises those before it
            text = next(filter(None, reversed(parts)), "")
        else:
            text = " ".join(filter(None, parts))
        return Transcript(text, rows[0].context.clip_seconds)

    def prediction_fields(self, example: Any, result: Transcript) -> dict[str, Any]:
        path = {"audio": name} if (name := _path_of(example)) else {}
        return {**path, "transcript": result.text, "seconds": result.seconds}

    def read_prediction(self, example: Any, fields: Mapping[str, Any]) -> Transcript:
        seconds = number(require(fields, "seconds"), "seconds")
        return Transcript(require_text(fields, "transcript"), seconds)

    def target(self, example: Mapping[str, Any]) -> str:
        text = require_text(example, "text")
        if not text.strip() and not self._has_warned:  # it may only not be transcribed yet
            self._has_warned = True
            logger.warning(
                "%s has an empty text. Each such clip is scored as one without speech",
                example.get("source") or _path_of(example) or "a clip",
            )
        return text

    def default_metrics(self) -> dict[str, Metric]:
        _find_normalizer(self.normalizer)  # if it cannot be loaded, say so before any clip is sent
        named = self.normalizer if self.normalizer in ("english", "basic") else ""
        return {"error_rates": ErrorRates(normalized_by=str(named))}

    def metric_inputs(
        self, results: Sequence[Transcript], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        given = zip(results, targets, strict=True)
        pairs = [
            normalize_pair(_find_normalizer(self.normalizer), result.text, text)
            for result, text in given
        ]
        return [predicted for predicted, _ in pairs], [expected for _, expected in pairs]

    def judge(self, example: Any, result: Transcript, target: Any) -> Verdict:
        predicted, expected = normalize_pair(_find_normalizer(self.normalizer), result.text, target)
        shown = _path_of(example) or "(a clip in memory)"
        return Verdict(shown, expected, predicted, word_errors(predicted, expected)[0])

    def same_prediction(self, first: Transcript, second: Transcript) -> bool:
        return first.text == second.text

    def run_figures(self) -> _Speed:
        return _Speed()


def _load(kind: str, checkpoint: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    import transformers

    name = os.fspath(checkpoint)
    try:
        return getattr(transformers, kind).from_pretrained(
            name, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"cannot load a CTC model's feature extractor and tokenizer from {name!r}: {reason}"
        ) from error


def _saved_language(
    checkpoint: str | os.PathLike[str], options: Mapping[str, Any]
) -> dict[str, Any]:
    """The options that make a Whisper checkpoint answer as its own `generate` would."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    saved = read_settings(checkpoint, "generation_config.json") or {}
    forced = {pair[1] for pair in saved.get("forced_decoder_ids") or ()}

    def chosen(key: str, ids: str) -> str | None:
        named = (name for name, token in (saved.get(ids) or {}).items() if token in forced)
        return saved.get(key) or next(named, None)

    name = (
        (options.get("language") or chosen("language", "lang_to_id") or "en").strip("<|>").lower()
    )
    language = TO_LANGUAGE_CODE.get(name, name)
    if chosen("task", "task_to_id") != "translate":
        return {"language": language}
    prefix = f"<|startoftranscript|><|{language}|><|translate|><|notimestamps|>"
    return {"language": language, "text_prefix": prefix, "normalizer": "english"}


def _find_clips(folder: Path) -> list[dict[str, Any]]:
    found = find_files(folder, AUDIO_SUFFIXES, logger.warning)
    if not (clips := [{"audio": str(path), "source": Place(path)} for path, _ in found]):
        raise InputError(f"{folder} holds no audio files")
    return clips


def _read_segment(fields: Mapping[str, Any]) -> dict[str, float]:
    """The offset and the duration. Many manifests give a duration alone, which cuts nothing."""
    given = [name for name in _SEGMENT_COLUMNS if fields.get(name) not in (None, "")]
    return {name: number(fields[name], name) for name in given} if "offset" in given else {}


def _path_of(example: Mapping[str, Any]) -> str | None:
    audio = example.get("audio")
    path = audio.get("path") if isinstance(audio, Mapping) else audio
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else None


def _padded(samples: Samples, width: int) -> Samples:
    return np.pad(samples, (0, width - len(samples))) if len(samples) < width else samples


def _read_text(output: Any) -> str:
    """One row's transcript. sherpa's transducers give it as a list of words."""
    words = np.asarray(output, object).ravel().tolist()
    if not all(isinstance(word, str | bytes) for word in words):
        raise InputError("expected text as TRANSCRIPTS, but the model gives numbers")
    return " ".join(
        w.decode(errors="replace") if isinstance(w, bytes) else w for w in words
    ).strip()


def _find_normalizer(choice: bool | str | Normalizer | None) -> Normalizer:
    if not choice or choice == "none":
        return str
    if isinstance(choice, str) and ":" in choice:
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # as for --task module:Class
        try:
            choice = pkgutil.resolve_name(choice)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"normalizer {choice!r} cannot be imported: {error}") from error
    if callable(choice):
        return choice
    if choice not in ("english", "basic"):
        raise InputError(
            f"normalizer is english, basic, false, a function or its module:name, not {choice!r}"
        )
    return _english_normalizer() if choice == "english" else normalize_basic


@cache
def _english_normalizer() -> Normalizer:

    try:
        spellings = read_settings(_SPELLINGS_CHECKPOINT, "normalizer.json")
    except InputError:
        spellings = None
    if not spellings:
        raise InputError(
            f"Whisper's English normaliser needs normalizer.json of {_SPELLINGS_CHECKPOINT}, which "
            "could not be fetched from the Hub; without it, choose normalizer=basic"
        )
    return EnglishNormalizer(spellings)

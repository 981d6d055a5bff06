"""A transformers Whisper model behind the signature of sherpa's Whisper server."""

import json
import re
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

_PREFIX = re.compile(
    r"<\|startoftranscript\|>(?:(?P<language><\|\w+\|>)<\|(?P<task>transcribe|translate)\|>)?"
    r"<\|notimestamps\|>"
)


class BadRequest(Exception):
    """The caller's mistake."""


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        parameters = json.loads(args["model_config"])["parameters"]
        checkpoint = parameters["fastnn_checkpoint"]["string_value"]
        self._processor = WhisperProcessor.from_pretrained(checkpoint)
        self._model = WhisperForConditionalGeneration.from_pretrained(
            checkpoint, dtype=torch.float32
        ).to(parameters["fastnn_device"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        rows, width = inputs["WAV"].shape
        lengths = inputs["WAV_LENS"].ravel() if "WAV_LENS" in inputs else [width] * rows
        prefixes = inputs["TEXT_PREFIX"].ravel() if "TEXT_PREFIX" in inputs else [b""] * rows
        try:
            texts = list(map(self._transcribe, inputs["WAV"], lengths, prefixes))
        except BadRequest as error:
            refusal = pb_utils.TritonError(str(error), pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        transcripts = np.array([[text.encode()] for text in texts], dtype=object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("TRANSCRIPTS", transcripts)])

    def _transcribe(self, samples: Any, length: int, prefix: bytes) -> str:
        extractor = self._processor.feature_extractor
        if not 0 < length <= len(samples):
            raise BadRequest(f"WAV_LENS is {length}, but WAV has {len(samples)} samples")
        if length > extractor.n_samples:  # the extractor would drop the rest without a word
            raise BadRequest(
                f"WAV has {length} samples, and Whisper takes {extractor.n_samples} "
                f"({extractor.chunk_length} seconds): send a longer clip in chunks"
            )
        if not np.isfinite(samples[:length]).all():
            raise BadRequest("WAV holds NaN or infinity")
        options = self._options(prefix.decode(errors="replace"))
        features = extractor(
            samples[:length], sampling_rate=extractor.sampling_rate, return_tensors="pt"
        )
        tokens = self._model.generate(features.input_features.to(self._model.device), **options)
        return str(self._processor.decode(tokens[0], skip_special_tokens=True).strip())

    def _options(self, prefix: str) -> dict[str, str]:
        """The language and the task that a prefix names. With none, the checkpoint's own apply."""
        if not prefix:
            return {}
        if not (found := _PREFIX.fullmatch(prefix)):
            raise BadRequest(
                "TEXT_PREFIX must be empty, or like "
                f"<|startoftranscript|><|en|><|transcribe|><|notimestamps|>, not {prefix!r:.100}"
            )
        languages = getattr(self._model.generation_config, "lang_to_id", None) or {}
        multilingual = getattr(self._model.generation_config, "is_multilingual", bool(languages))
        if not found["language"] or (found["language"] == "<|en|>" and not multilingual):
            return {}
        if not multilingual or found["language"] not in languages:
            raise BadRequest(f"this Whisper model does not know the language {found['language']}")
        return found.groupdict()

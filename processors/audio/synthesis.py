"""Speech from text."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from typing_extensions import Self, Unpack

from fastnn_client import AudioChunk, InputError
from fastnn_client.processors.base import Processor
from fastnn_client.processors.cells import clean_text, exact_text
from fastnn_client.processors.examples import require_text
from fastnn_client.processors.file_columns import TEXT_NAMES, CellReader, FileColumns
from fastnn_client.processors.file_hooks import Attachment
from fastnn_client.processors.rows import Row
from fastnn_client.processors.streams import SpeakOptions, reference_inputs, wav_bytes


class TextToSpeechProcessor(Processor[AudioChunk]):
    """Sends a `text` through `speak`. The result is all its audio, as one `AudioChunk`.

    An example is a text, or a mapping with that key. A line of `fastnn predict` has the `text`
    and the path of its `audio`, so the file is a manifest that a recogniser can be scored on.

    Args:
        reference_audio: A recording of the voice to imitate, for a model that takes one: a path,
            a file's bytes, or samples with their rate. It is resampled as the model needs.
        reference_text: The words of that recording.
        **options: The keywords of `speak`.
    """

    task = "text-to-speech"
    side_effect_free = True
    bare_key = "text"
    single_row = True
    sent_as = "speak"
    shown_options = ("reference_text",)
    file_columns = FileColumns(
        inputs={"text": f"{TEXT_NAMES} transcript transcription prompt"}, empty_text_counts=False
    )

    def __init__(
        self,
        *,
        reference_audio: Any = None,
        reference_text: str | None = None,
        **options: Unpack[SpeakOptions],
    ) -> None:
        for name in options.keys() - SpeakOptions.__annotations__.keys():
            known = ", ".join(SpeakOptions.__annotations__)
            raise InputError(f"speak has no option {name!r}; it has {known}")
        self.options: dict[str, Any] = dict(options)
        self.reference_audio, self.reference_text = reference_audio, reference_text
        self._voice: dict[str, Any] = {}

    @classmethod
    def read_row(cls, cells: Mapping[str, Any], reader: CellReader) -> dict[str, Any]:
        return {"text": clean_text(cells["text"], "text")}

    def for_model(self, client: Any) -> Self:
        fitted = super().for_model(client)
        assert fitted.served_model
        fitted._voice = reference_inputs(
            fitted.served_model.spec, self.reference_audio, self.reference_text
        )
        return fitted

    def encode(self, example: Mapping[str, Any]) -> Row:
        text = exact_text(require_text(example, "text"), "text")
        inputs = {**self._voice, **(self.options.get("inputs") or {})}
        return Row({**self.options, "inputs": inputs, "text": text})

    def decode_batch(self, outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[AudioChunk]:
        return list(map(self._clip, outputs["chunks"], rows))

    def _clip(self, chunks: Sequence[AudioChunk], row: Row) -> AudioChunk:
        if not chunks:
            raise InputError(f"the model gave no audio for {row['text']!r:.80}")
        if len(rates := {chunk.sample_rate for chunk in chunks}) > 1:
            raise InputError(f"the model spoke at several sample rates: {sorted(rates)}")
        return AudioChunk(torch.cat([chunk.samples for chunk in chunks]), rates.pop())

    def same_prediction(self, first: AudioChunk, second: AudioChunk) -> bool:
        return first.sample_rate == second.sample_rate and first.samples.equal(second.samples)

    def prediction_fields(self, example: Any, result: AudioChunk) -> dict[str, Any]:
        return {
            "audio": Attachment(".wav", wav_bytes(result)),
            "text": example["text"],
            "duration": round(len(result.samples) / result.sample_rate, 3),
        }

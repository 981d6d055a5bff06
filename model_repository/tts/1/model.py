"""A Piper voice that sends each sentence as soon as it is synthesised."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from decoupled import DecoupledModel, Exchange
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice


class TritonPythonModel(DecoupledModel):
    def load(self, parameters: dict[str, str]) -> None:
        checkpoint, voice = parameters["fastnn_checkpoint"], parameters["fastnn_weights"]
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        kind, _, number = parameters["fastnn_device"].partition(":")
        provider = f"{kind.upper()}ExecutionProvider"
        session = onnxruntime.InferenceSession(
            str(_file(checkpoint, voice)), options, [provider], [{"device_id": number or "0"}]
        )
        if provider not in session.get_providers():  # it would fall back with only a warning
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")
        self._voice = PiperVoice(
            session=session,
            config=PiperConfig.from_dict(
                json.loads(_file(checkpoint, f"{voice}.json").read_bytes())
            ),
        )

    def respond(self, exchange: Exchange) -> None:
        for sentence in self._voice.synthesize(exchange.text("text")):
            exchange.send(
                audio=np.ascontiguousarray(sentence.audio_float_array, np.float32),
                sample_rate=np.array([sentence.sample_rate], np.int32),
            )
            exchange.stop_if_cancelled()


def _file(checkpoint: str, name: str) -> Path:
    folder = Path(checkpoint)
    return folder / name if folder.is_dir() else Path(hf_hub_download(checkpoint, name))

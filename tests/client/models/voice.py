"""A speech model whose audio is its reference, or a ramp, plus the length of its text."""

import json
import math

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.streams = pb_utils.using_decoupled_model_transaction_policy(config)
        overlap = config["parameters"].get("audio_chunk_overlap_duration", {"string_value": 0})
        self.overlap = math.ceil(float(overlap["string_value"]) * 50) * 320  # Spark's frames

    def execute(self, requests):
        if not self.streams:
            return [self.response(self.audio(request)) for request in requests]
        for request in requests:
            audio, sender = self.audio(request), request.get_response_sender()
            for start in range(0, len(audio) - self.overlap, 1000):
                sender.send(self.response(audio[start : start + 1000 + self.overlap]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def audio(self, request):
        got = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
        if "reference_wav" in got:
            audio = got["reference_wav"][: got["reference_wav_len"][0]]
        else:
            audio = np.arange(2500) / 5000
        return (audio + len(got["target_text"][0]) / 100).astype(np.float32)

    def response(self, audio):
        return pb_utils.InferenceResponse([pb_utils.Tensor("waveform", audio[None].copy())])

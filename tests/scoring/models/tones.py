"""Names the pitch of each tone that it hears, behind sherpa's and wenet's signatures."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

RATE = 16_000


def hear(samples):
    frames = samples[: len(samples) // 160 * 160].reshape(-1, 160)
    edges = np.flatnonzero(np.diff(np.abs(frames).max(1, initial=0) > 0.05, prepend=0, append=0))
    tones = [frames[start:end].ravel() for start, end in edges.reshape(-1, 2)]
    pitches = [np.abs(np.fft.rfft(tone)).argmax() * RATE / len(tone) for tone in tones]
    return [f"f{round(pitch / 100)}".encode() for pitch in pitches]


class TritonPythonModel:
    def initialize(self, args):
        self.streams = "sequence_batching" in json.loads(args["model_config"])
        self.gives_words = "sherpa" in args["model_name"]
        self.heard = {}

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        (wav,) = inputs["WAV"].astype(np.float32)
        samples = wav[: inputs["WAV_LENS"].item()]
        if self.streams:
            starts = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
            assert len(wav) == (11_040 if starts else 10_240)
            before = [] if starts else self.heard[request.correlation_id()]
            samples = self.heard[request.correlation_id()] = np.concatenate([before, samples])
        else:
            samples = samples[: 30 * RATE]  # as Whisper does, without a word
        words = [*inputs.get("TEXT_PREFIX", np.array([])).ravel(), *hear(samples)]
        # sherpa's transducers answer with words, and when streaming without a batch axis.
        answer = [b" ".join(words)] if not self.gives_words else words if self.streams else [words]
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("TRANSCRIPTS", np.array(answer, object))]
        )

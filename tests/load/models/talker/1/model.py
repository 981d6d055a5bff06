"""Answers with four pieces of two tokens, or of a quarter second of silence, 10 ms apart.

The prompt `Hush.` gets no piece. Only a model whose name says so takes `min_tokens`.
"""

import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils

PIECES = {
    "text_output": np.array(["la la "], object),
    "num_output_tokens": np.array([2], np.uint32),
    "audio": np.zeros(2000, np.float32),
    "sample_rate": np.array([8000], np.int32),
}


class TritonPythonModel:
    def initialize(self, args):
        self.outputs = [output["name"] for output in json.loads(args["model_config"])["output"]]
        self.takes_min_tokens = "min_tokens" in args["model_name"]

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            prompt = given.get("text_input", b"")
            options = json.loads(given.get("sampling_parameters", "{}"))
            piece = PIECES | {"num_input_tokens": np.array([len(prompt.split())], np.uint32)}
            tokens = min(max(8, options.get("min_tokens", 0)), options.get("max_tokens", 8))
            if "min_tokens" in options and not self.takes_min_tokens:
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("unknown")))
                tokens = 0
            for _ in range(0 if prompt == b"Hush." else tokens // 2):
                time.sleep(0.01)
                tensors = [pb_utils.Tensor(name, piece[name]) for name in self.outputs]
                sender.send(pb_utils.InferenceResponse(tensors))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

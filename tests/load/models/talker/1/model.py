"""Answers with four pieces of two tokens, or of a quarter second of silence, 10 ms apart.

The prompt `Hush.` gets no piece.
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

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            for _ in range(0 if given.get("text_input") == b"Hush." else 4):
                time.sleep(0.01)
                tensors = [pb_utils.Tensor(name, PIECES[name]) for name in self.outputs]
                sender.send(pb_utils.InferenceResponse(tensors))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

"""A stateful model: the running sum of its sequence, and how many sequences are open."""

import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        return [self.step(request) for request in requests]

    def step(self, request):
        key, flags = request.correlation_id(), request.flags()
        parameters = json.loads(request.parameters())
        if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.sums[key] = 0
        self.sums[key] += int(pb_utils.get_input_tensor_by_name(request, "x").as_numpy().sum())
        values = {"sum": self.sums[key], "open": len(self.sums), "id": key}
        if flags & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            del self.sums[key]
        time.sleep(parameters.get("sleep", 0))
        if parameters.get("fail"):
            error = pb_utils.TritonError("busy", pb_utils.TritonError.UNAVAILABLE)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array([[value]], np.int64)) for name, value in values.items()]
        )

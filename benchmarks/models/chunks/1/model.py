"""Counts up to `count`, a response for each number."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            for number in range(request.inputs()[0].as_numpy().item()):
                chunk = pb_utils.Tensor("y", np.array([[number]], np.int32))
                sender.send(pb_utils.InferenceResponse([chunk]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

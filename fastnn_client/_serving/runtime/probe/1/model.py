"""Doubles its input, so that the launcher can see values survive the backend."""

from typing import Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        values = (request.inputs()[0].as_numpy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", 2 * v)]) for v in values]

"""Answers `x` with itself, after the milliseconds that its config names."""

import json
import time
from typing import Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        delay = json.loads(args["model_config"])["parameters"].get("milliseconds", {})
        self._seconds = float(delay.get("string_value", 0)) / 1000

    def execute(self, requests: list[Any]) -> list[Any]:
        if self._seconds:
            time.sleep(self._seconds)
        arrays = (request.inputs()[0].as_numpy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", array)]) for array in arrays]

"""The last step of a model that takes raw text: a label and scores, or a finished vector."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._settings = json.loads(Path(__file__).with_name("settings.json").read_bytes())

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request.inputs()[0].as_numpy()) for request in requests]

    def _respond(self, values: Any) -> Any:
        for step in self._settings["steps"]:
            values = values[:, :step] if isinstance(step, int) else _STEPS[step](values)
        values = np.ascontiguousarray(values, np.float32)
        if np.isnan(values).any():
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("the model gave NaN"))
        if not (names := self._settings["labels"]):
            return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", values)])
        labels = np.array([[names[best].encode()] for best in values.argmax(1)], dtype=object)
        outputs = [pb_utils.Tensor("label", labels), pb_utils.Tensor("scores", values)]
        return pb_utils.InferenceResponse(outputs)


def _softmax(logits: Any) -> Any:
    raised = np.exp(logits - logits.max(1, keepdims=True))
    return raised / raised.sum(1, keepdims=True)


_STEPS: dict[str, Any] = {
    "none": lambda values: values,
    "softmax": _softmax,
    "sigmoid": lambda logits: 1 / (1 + np.exp(-logits)),
    "normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12),
}

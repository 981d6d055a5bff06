"""A classifier that costs nothing: it tells whether a text has an even number of tokens."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        masks = (pb_utils.get_input_tensor_by_name(r, "attention_mask") for r in requests)
        logits = (np.eye(2, dtype=np.float32)[mask.as_numpy().sum(1) % 2] for mask in masks)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("logits", one)]) for one in logits]

"""Stands in for a model on a GPU: it sleeps for each call and each token, and computes little.

Every output is a fixed function of a row's own tokens or pixels, so answers can be checked.
"""

import json
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

_TOKENS_AN_IMAGE = 197
_VOCABULARY = 2**15


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._sleeps = "free" not in config["parameters"]
        self._dims = {output["name"]: list(map(int, output["dims"])) for output in config["output"]}
        random = np.random.default_rng(0)
        self._tables = {
            name: random.uniform(-4, 4, (_VOCABULARY, abs(dims[-1]))).astype(np.float32)
            for name, dims in self._dims.items()
        }
        if self._dims.get("logits") == [-1, 3]:
            self._tables["logits"][:, 0] += 4  # as in real text, most words are no entity

    def execute(self, requests: list[Any]) -> list[Any]:
        began = time.perf_counter()
        batches = [{one.name(): one.as_numpy() for one in request.inputs()} for request in requests]
        responses = [pb_utils.InferenceResponse(self._answer(batch)) for batch in batches]
        if self._sleeps:
            tokens = sum(
                batch["input_ids"].size
                if "input_ids" in batch
                else len(batch["pixel_values"]) * _TOKENS_AN_IMAGE
                for batch in batches
            )
            time.sleep(max(began + 6e-3 + 1e-6 * tokens - time.perf_counter(), 0))
        return responses

    def _answer(self, batch: dict[str, Any]) -> list[Any]:
        if "pixel_values" in batch:
            keys = (batch["pixel_values"][:, :, ::16, ::16] > 0).sum((1, 2, 3))
        else:
            keys = (batch["input_ids"] * batch["attention_mask"]).sum(1) % _VOCABULARY
        outputs = []
        for name, dims in self._dims.items():
            table = self._tables[name]
            if dims[0] == -1:  # by position too, so that no two answers tie
                ids = batch["input_ids"]
                keys = (ids + 101 * np.arange(ids.shape[1])) % _VOCABULARY
            values = table[keys]
            outputs.append(pb_utils.Tensor(name, values[..., 0].copy() if dims == [-1] else values))
        return outputs

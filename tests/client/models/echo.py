"""Answers each input `x` with `x_out`, last one first. Request parameters make it misbehave."""

import json
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.version = int(args["model_version"])
        self.outputs = {output["name"] for output in json.loads(args["model_config"])["output"]}

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        parameters = json.loads(request.parameters())
        time.sleep(parameters.get("sleep", 0))
        if journal := parameters.get("until_cancelled"):
            self.wait_for_cancel(request, Path(journal))
        tensors = [self.echo(tensor) for tensor in reversed(request.inputs())]
        if "rows" in self.outputs:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            if (x == 666).any():
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("unlucky 666"))
            if (x < 0).any():
                time.sleep(-x.min() / 1000)
            width = len(x) if parameters.get("ragged") else 1
            tensors.append(pb_utils.Tensor("rows", np.full((len(x), width), len(x), np.int32)))
        if "version" in self.outputs:
            rows = request.inputs()[0].shape()[0]
            tensors.append(pb_utils.Tensor("version", np.full((rows, 1), self.version, np.int32)))
        if "request_id" in self.outputs:
            ids = np.full((request.inputs()[0].shape()[0], 1), request.request_id(), object)
            tensors.append(pb_utils.Tensor("request_id", ids))
        if "parameters" in self.outputs:
            tensors.append(pb_utils.Tensor("parameters", np.array([request.parameters()], object)))
        return pb_utils.InferenceResponse(tensors)

    def wait_for_cancel(self, request, journal):
        for _ in range(1000):
            if request.is_cancelled():
                journal.touch()
                return
            time.sleep(0.02)

    def echo(self, tensor):
        name = tensor.name() + "_out"
        if tensor.name() == "BF16":  # numpy cannot hold it
            import torch

            return pb_utils.Tensor.from_dlpack(name, torch.from_dlpack(tensor.to_dlpack()).clone())
        return pb_utils.Tensor(name, tensor.as_numpy())

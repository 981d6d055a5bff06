import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer({t.name(): t.as_numpy() for t in r.inputs()}) for r in requests]

    def answer(self, inputs):
        if "labels" in inputs:
            return triton.InferenceResponse(error=triton.TritonError("the labels were sent"))
        if (inputs["input_ids"] == 1).any():
            return triton.InferenceResponse(error=triton.TritonError("unknown token"))
        tokens = inputs["attention_mask"].sum(1, keepdims=True).astype(np.float32)
        return triton.InferenceResponse([triton.Tensor("tokens", tokens)])

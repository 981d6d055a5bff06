import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.logits = np.eye(3, dtype=np.float32)[int(args["model_version"])]

    def execute(self, requests):
        logits = (np.tile(self.logits, r.inputs()[0].as_numpy().shape) for r in requests)
        return [triton.InferenceResponse([triton.Tensor("logits", own)]) for own in logits]

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        logits = (np.eye(12, dtype=np.float32)[r.inputs()[0].as_numpy() + 1] for r in requests)
        return [triton.InferenceResponse([triton.Tensor("logits", own)]) for own in logits]

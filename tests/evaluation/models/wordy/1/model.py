import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        good = ([int(b"good" in text) for text in r.inputs()[0].as_numpy()] for r in requests)
        scores = (np.eye(2, dtype=np.float32)[own] for own in good)
        return [triton.InferenceResponse([triton.Tensor("score", own)]) for own in scores]

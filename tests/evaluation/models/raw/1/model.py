import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        rows = ([[0, len(raw) - 4] for (raw,) in r.inputs()[0].as_numpy()] for r in requests)
        return [triton.InferenceResponse([triton.Tensor("OUT", np.float32(own))]) for own in rows]

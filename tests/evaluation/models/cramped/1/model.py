import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    too_large = answered = 0

    def execute(self, requests):
        return [self.answer(triton.get_input_tensor_by_name(r, "input_ids")) for r in requests]

    def answer(self, tensor):
        ids = tensor.as_numpy()
        if ids.size > 700:
            self.too_large += 1
            return triton.InferenceResponse(error=triton.TritonError("CUDA out of memory"))
        if (ids == 1).any():
            return triton.InferenceResponse(error=triton.TritonError("unknown token"))
        self.answered += len(ids)
        counts = ids.size, len(ids), self.too_large, self.answered
        seen = np.int64([[first, *counts] for first in ids[:, 0]])
        return triton.InferenceResponse([triton.Tensor("seen", seen)])

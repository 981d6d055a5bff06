"""A decoupled model that answers a batch a row at a time: each row, and its place."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for index, row in enumerate(request.inputs()[0].as_numpy()):
                outputs = {"row": row[None].copy(), "batch_index": np.array([[index]], np.int32)}
                names = request.requested_output_names()
                tensors = [pb_utils.Tensor(name, outputs[name]) for name in names]
                sender.send(pb_utils.InferenceResponse(tensors))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

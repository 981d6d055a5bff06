"""A stateful model that says how many samples it has heard: if decoupled, after each one."""

import json
import time

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.streams = pb_utils.using_decoupled_model_transaction_policy(config)
        self.heard = {}

    def execute(self, requests):
        answers = [self.step(request) for request in requests]
        if not self.streams:
            return [responses[-1] for responses in answers]
        for request, responses in zip(requests, answers, strict=True):
            sender = request.get_response_sender()
            for response in responses[1:]:
                sender.send(response)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def step(self, request):
        key, plan = request.correlation_id(), json.loads(request.parameters())
        if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.heard[key] = 0
        if plan.get("refuse"):
            error = pb_utils.TritonError("refused", pb_utils.TritonError.INVALID_ARG)
            return [pb_utils.InferenceResponse(error=error)]
        before = self.heard[key]
        self.heard[key] += pb_utils.get_input_tensor_by_name(request, "WAV_LENS").as_numpy().item()
        time.sleep(plan.get("sleep", 0))
        texts = [np.array([[b"%d" % n]], object) for n in range(before, self.heard[key] + 1)]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("TRANSCRIPTS", t)]) for t in texts]

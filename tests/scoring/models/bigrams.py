"""A bigram model behind the signatures of TensorRT-LLM and of the vLLM backend."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(args["model_repository"])
        self.table = np.load(folder / "table.npy")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.decoupled = pb_utils.using_decoupled_model_transaction_policy(
            json.loads(args["model_config"])
        )

    def execute(self, requests):
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            answer = self.generate if "sampling_parameters" in inputs else self.score
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor(*answer(inputs))]))
            if self.decoupled:
                final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
                request.get_response_sender().send(responses[-1], flags=final)
        return None if self.decoupled else responses

    def score(self, inputs):
        if "input_ids" in inputs:
            (ids,) = inputs["input_ids"]
            assert inputs["input_lengths"].item() == len(ids)
        else:
            ids = self.tokenizer.encode(inputs["text_input"].item().decode()).ids
        if not inputs.get("return_context_logits", np.array(False)).item():
            return "context_logits", np.zeros((1, 1, 1), np.float32)
        return "context_logits", self.table[ids][None]

    def generate(self, inputs):
        """Says what it was asked, and leaves the stop string in."""
        options = json.loads(inputs["sampling_parameters"].item())
        said = json.dumps([inputs["text_input"].item().decode(), options["max_tokens"]])
        said += f" at {options['temperature']}" + "".join(options.get("stop", [])) + " and on"
        return "text_output", np.array([said.encode()], object)

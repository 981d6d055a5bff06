"""A text model of any signature. Its text is JSON of the inputs that it got, 7 bytes at a time."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.config = json.loads(args["model_config"])
        self.outputs = {output["name"]: output for output in self.config["output"]}

    def execute(self, requests):
        answers = [self.responses(request) for request in requests]
        if not pb_utils.using_decoupled_model_transaction_policy(self.config):
            return [responses[0] for responses in answers]
        for request, responses in zip(requests, answers, strict=True):
            sender = request.get_response_sender()
            for response in responses:
                sender.send(response)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def responses(self, request):
        got = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
        text = json.dumps(got, ensure_ascii=False, default=self.readable).encode()
        streams = np.all(got.get("stream", got.get("streaming", False)))
        if not streams and "bad_words" in got and "exclude_input_in_output" not in got:
            text = got["text_input"][0][0].replace(b"<s>", b"") + text  # as old TensorRT-LLM does
        size = 7 if streams else len(text)
        ends = range(size, len(text) + size, size)
        pieces = [text[end - size : end] for end in ends]
        if "streaming" in got or "accumulate_tokens" in self.config["parameters"]:
            texts = [text[:end].decode(errors="replace").encode() for end in ends]
        else:
            texts = pieces
        return [
            self.response(said, len(piece), number == len(pieces), got)
            for number, (said, piece) in enumerate(zip(texts, pieces, strict=True), 1)
        ]

    def readable(self, raw):
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return {"hex": raw.hex()}

    def response(self, piece, tokens, is_last, got):
        values = {next(iter(self.outputs)): piece}
        if "total_tokens" in self.outputs:
            values |= {"prompt_tokens": 11, "completion_tokens": 4, "total_tokens": 15}
            values["finish_reason"] = b"stop"
        if got.get("return_finish_reason"):
            values["finish_reason"] = b"length" if is_last else b"None"
        if got.get("return_num_input_tokens"):
            values["num_input_tokens"] = 5
        if got.get("return_num_output_tokens"):
            values["num_output_tokens"] = tokens
        if "output_log_probs" in self.outputs:  # TensorRT-LLM sends what nobody asked for
            values["output_log_probs"] = [[0.0, 0.0]]
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array([value], self.numpy_type(name)))
                for name, value in values.items()
            ]
        )

    def numpy_type(self, name):
        return pb_utils.triton_string_to_numpy(self.outputs[name]["data_type"])

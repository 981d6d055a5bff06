"""The code of every toy in toys.py. Its config says which outputs to give.

All is whole-number arithmetic on the inputs and the version, so every machine gets the same bits.
"""

import json

import numpy as np
import triton_python_backend_utils as triton

SPOKEN = ["Mr.", "Grey", "is", "twenty", "in", "Paris,", "the", "colour"]


class TritonPythonModel:
    def initialize(self, args):
        self.version = int(args["model_version"])
        self.answer = getattr(self, json.loads(args["model_config"])["name"])

    def execute(self, requests):
        return list(map(self.respond, requests))

    def respond(self, request):
        outputs = self.answer(**{tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        return triton.InferenceResponse([triton.Tensor(*pair) for pair in outputs.items()])

    def scores(self, numbers, count):
        """For each number, `count` scores that look random and have no ties."""
        places = np.arange(count)
        mixed = (numbers[..., None] + 3 * self.version) * (2 * places + 5) * (places + 7) % 23
        return np.float32(mixed / 8 + places / 64 - 1)

    def classifier(self, input_ids, attention_mask):
        return {"logits": self.scores((input_ids * attention_mask).sum(1), 3)}

    def tagger(self, input_ids, attention_mask):
        """A token's scores depend on how long its window is."""
        return {"logits": self.scores(input_ids + attention_mask.sum(1, keepdims=True), 3)}

    def answerer(self, input_ids, attention_mask):
        places = np.arange(input_ids.shape[1], dtype=np.float32)
        starts, ends = np.moveaxis(self.scores(input_ids, 2), 2, 0)
        return {"start_logits": starts - places / 1024, "end_logits": ends - places / 4096}

    def embedder(self, input_ids, attention_mask):
        return {"last_hidden_state": self.scores(input_ids, 4)}

    def predictor(self, input_ids, attention_mask):
        logprobs = -2 - self.scores(input_ids.cumsum(1), 1)[..., 0]
        return {"token_logprobs": logprobs, "token_is_greedy": logprobs > -2}

    def viewer(self, pixel_values):
        brightest = np.rint(255 * pixel_values.max((1, 2, 3))).astype(int)
        return {"logits": self.scores(brightest + pixel_values.shape[3], 3)}

    def detector(self, pixel_values):
        scores = (self.viewer(pixel_values)["logits"] + 1.5) / 4
        boxes = np.float32([[[0, 0, 3, 3], [1, 0, 4, 3], [0, 1, 2, 4]]] * len(scores))
        return {"boxes": boxes, "labels": scores.argsort(1), "scores": scores}

    def listener(self, WAV):
        first = WAV.shape[1] // 100 + self.version // 2
        text = " ".join(SPOKEN[(first + number) % len(SPOKEN)] for number in range(4))
        return {"TRANSCRIPTS": np.array([[text.encode()]], object)}

    def writer(self, text_input, max_tokens, stop_words=None):
        """The prompt's words, a token each. Later versions skip some at the start."""
        words = text_input.item().split()[self.version - 1 :][: max_tokens.item()]
        return {"text_output": np.array([b" ".join(words)], object)}

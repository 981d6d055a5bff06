"""The first step of a model that takes raw text: texts in, padded token ids out.

It needs only numpy from the server's Python. `tokenizers` lies beside this file.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

_HERE = Path(__file__).parent


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        sys.path.insert(0, str(_HERE / "packages"))
        from tokenizers import Tokenizer

        self._settings = json.loads((_HERE / "settings.json").read_bytes())
        self._tokenizer = Tokenizer.from_file(str(_HERE / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = self._settings["split_special_tokens"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        settings = self._settings
        try:
            given = {
                tensor.name(): [bytes(text).decode() for text in tensor.as_numpy().ravel()]
                for tensor in request.inputs()
            }
        except UnicodeDecodeError:
            refusal = pb_utils.TritonError("a text is not UTF-8", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)
        texts: list[Any] = [settings["prompt"] + text for text in given["text"]]
        if settings["lowercase"]:
            texts = [text.lower() for text in texts]
        if "text_pair" in given:
            texts = list(zip(texts, given["text_pair"], strict=True))
        rows = self._tokenizer.encode_batch_fast(texts)
        columns = {
            "input_ids": [row.ids for row in rows],
            "attention_mask": [row.attention_mask for row in rows],
            "token_type_ids": np.multiply([row.type_ids for row in rows], settings["segments"]),
        }
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array(columns[name], np.int64))
                for name in settings["inputs"]
            ]
        )

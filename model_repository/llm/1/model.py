"""A transformers language model, causal or encoder-decoder, behind vLLM's Triton signature."""

import json
from typing import Any

import numpy as np
from decoding import Piece, Sampling, generate, load_model
from decoupled import BadRequest, DecoupledModel, Exchange

_TRITON_PARAMETERS = ("triton_", "sequence_", "binary_data_output", "priority", "timeout")


class TritonPythonModel(DecoupledModel):
    def load(self, parameters: dict[str, str]) -> None:
        from transformers import (
            AutoConfig,
            AutoModelForCausalLM,
            AutoModelForSeq2SeqLM,
            AutoTokenizer,
        )

        checkpoint = parameters["fastnn_checkpoint"]
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
        config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        self._model = load_model(loader, parameters)

    def respond(self, exchange: Exchange) -> None:
        prompt = exchange.text("text_input")
        streams = exchange.value("stream", False)
        repeats_prompt = not exchange.value("exclude_input_in_output", streams)
        if streams and repeats_prompt:
            raise BadRequest("exclude_input_in_output cannot be false while stream is true")
        if exchange.value("image") is not None:
            raise BadRequest("this model takes no image; the model vlm does")
        sampling = Sampling.parse(_options(exchange))
        unsent, tokens_sent = prompt if repeats_prompt else "", 0

        def on_token(piece: Piece) -> None:
            nonlocal unsent, tokens_sent
            exchange.stop_if_cancelled()
            unsent += piece.text
            if piece.finish_reason or (streams and unsent):
                extras = {
                    "finish_reason": str(piece.finish_reason),
                    "num_input_tokens": np.array([piece.prompt_tokens], np.uint32),
                    "num_output_tokens": np.array(
                        [piece.completion_tokens - tokens_sent], np.uint32
                    ),
                }
                asked = {name: x for name, x in extras.items() if exchange.value(f"return_{name}")}
                exchange.send(text_output=unsent, **asked)
                unsent, tokens_sent = "", piece.completion_tokens

        # Another client may send a chat template's own start token.
        has_start = prompt.startswith(self._tokenizer.bos_token or "\0")
        inputs = self._tokenizer(
            prompt,
            add_special_tokens=not has_start,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        generate(self._model, self._tokenizer, inputs, sampling, on_token)


def _options(exchange: Exchange) -> dict[str, Any]:
    """As in the vLLM backend: the JSON input, or else the request's parameters."""
    if exchange.value("sampling_parameters") is None:
        given = exchange.parameters.items()
        return {key: value for key, value in given if not key.startswith(_TRITON_PARAMETERS)}
    try:
        options = json.loads(exchange.text("sampling_parameters"))
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise BadRequest("sampling_parameters must be a JSON object")
    return options

"""A transformers vision-language model behind the signature of Triton's LLaVA tutorial."""

import re
from typing import Any

import numpy as np
from decoding import Piece, Sampling, generate, load_model
from decoupled import BadRequest, DecoupledModel, Exchange
from pictures import PictureReader

_OPTIONS = ("max_tokens", "temperature", "top_k", "frequency_penalty", "seed")
_IMAGE = "<image>"
_LLAVA_PROMPT = re.compile(
    r"\s*USER:\s*<image>\s*(?:Question:)?(.*?)(?:Answer|ASSISTANT):\s*", re.S
)


class TritonPythonModel(DecoupledModel):
    def load(self, parameters: dict[str, str]) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        checkpoint = parameters["fastnn_checkpoint"]
        self._processor: Any = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)
        # As tiles, one picture costs a CPU a minute before the first token.
        self._processor.image_processor.do_image_splitting = False
        self._model = load_model(AutoModelForImageTextToText, parameters)
        self._pictures = PictureReader(
            allow_urls=parameters["allow_image_urls"] == "true",
            url_seconds=float(parameters["image_url_seconds"]),
            max_bytes=int(parameters["image_max_bytes"]),
            max_pixels=int(parameters["image_max_pixels"]),
        )

    def respond(self, exchange: Exchange) -> None:
        sampling = Sampling.parse({name: exchange.value(name) for name in _OPTIONS})
        prompt = self._in_own_form(exchange.text("prompt"))
        picture = self._pictures.read(exchange.value("image"))
        inputs = self._processor(text=prompt, images=[picture], return_tensors="pt")

        def on_token(piece: Piece) -> None:
            exchange.stop_if_cancelled()
            if piece.finish_reason:
                exchange.send(
                    text=piece.text,
                    finish_reason=piece.finish_reason,
                    prompt_tokens=np.array([piece.prompt_tokens], np.int32),
                    completion_tokens=np.array([piece.completion_tokens], np.int32),
                    total_tokens=np.array(
                        [piece.prompt_tokens + piece.completion_tokens], np.int32
                    ),
                )
            elif piece.text:
                exchange.send(text=piece.text)

        exchange.stop_if_cancelled()
        generate(self._model, self._processor.tokenizer, inputs, sampling, on_token)

    def _in_own_form(self, prompt: str) -> str:
        """Put LLaVA's prompt or a bare question into the chat form that the model was tuned on."""
        if prompt.count(_IMAGE) > 1:
            raise BadRequest(f"the prompt has {prompt.count(_IMAGE)} {_IMAGE} marks for one image")
        if llava := _LLAVA_PROMPT.fullmatch(prompt):
            prompt = llava[1].strip()
        elif _IMAGE in prompt:
            return prompt
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        return str(self._processor.apply_chat_template([turn], add_generation_prompt=True))

"""How the known text backends take a prompt and its options."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn_client._generation.options import GenerateOptions, Prompt, sampling_options
from fastnn_client._generation.prompts import image_value, prompt_text
from fastnn_client._values.errors import InputError
from fastnn_client._values.spec import ModelSpec, TensorSpec

# Inputs that carry an option, where it does not go by its own name alone.
_INPUT_NAMES = {
    "seed": ("seed", "random_seed"),
    "stop": ("stop_words", "stop"),
    "top_k": ("top_k", "runtime_top_k"),
    "top_p": ("top_p", "runtime_top_p"),
}
# Versions differ, so each of these is switched on only where the model declares it.
_FLAGS = (
    "exclude_input_in_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
_WORD_LISTS = ("stop_words", "bad_words")


class TextRequest(NamedTuple):
    batch: dict[str, Any]
    text_output: str


def text_request(
    spec: ModelSpec,
    output_names: Mapping[str, str],
    prompt: Prompt,
    options: GenerateOptions,
    carries_bytes: bool,
) -> TextRequest:
    """The batch for a prompt. `carries_bytes` says whether a binary input could be sent."""
    inputs = {declared.name: declared for declared in spec.inputs}
    prompt_input = _text_tensor(spec, "prompt_input", options.get("prompt_input"))
    theirs = {mine: name for name, mine in output_names.items()}
    asked = options.get("text_output")
    text_output = _text_tensor(spec, "text_output", theirs.get(asked or "", asked))
    is_vllm = "sampling_parameters" in inputs

    batch: dict[str, Any] = {prompt_input: prompt_text(prompt, options.get("tokenizer"), spec)}
    batch |= {flag: True for flag in _FLAGS if flag in inputs}
    if "stream" in inputs:  # a model that is not decoupled refuses to stream
        batch["stream"] = spec.decoupled or spec.max_batch_size is None
    sampling = sampling_options(options)
    if is_vllm:
        batch["sampling_parameters"] = json.dumps(sampling)
    else:
        for option, value in sampling.items():
            batch[_input_for(spec, inputs, option)] = value
        # Older TensorRT-LLM ensembles require the lists, and take "" for none.
        batch |= {
            n: [""]
            for n in _WORD_LISTS
            if n in inputs and n not in batch and not inputs[n].optional
        }
    if (image := options.get("image")) is not None:
        name, form = _input_for(spec, inputs, "image"), options.get("image_format")
        batch[name] = image_value(image, form, "base64" if is_vllm else "bytes")
        if isinstance(batch[name], bytes) and not carries_bytes:
            raise InputError(
                "a stream over HTTP cannot carry an image's bytes: use gRPC (grpc://), or "
                "image_format='base64' if the model takes that"
            )
    batch = {name: _one_example(value, inputs[name]) for name, value in batch.items()}
    for name in (extra := options.get("inputs") or {}):
        if name not in inputs:
            raise InputError(
                f"model {spec.name!r} has no input {name!r}; it has {', '.join(inputs)}"
            )
    return TextRequest(batch | dict(extra), text_output)


def _text_tensor(spec: ModelSpec, keyword: str, asked: str | None) -> str:
    tensors, usual = (
        (spec.inputs, ("text_input", "prompt"))
        if keyword == "prompt_input"
        else (spec.outputs, ("text_output", "text"))
    )
    texts = [tensor.name for tensor in tensors if tensor.datatype == "BYTES"]
    found = [name for name in ((asked,) if asked else usual) if name in texts]
    if found or (len(texts) == 1 and not asked):
        return (found or texts)[0]
    raise InputError(
        f"set {keyword}= to one of the BYTES tensors of model {spec.name!r}: "
        f"{', '.join(texts) or 'it has none, so it is no text model'}"
    )


def _input_for(spec: ModelSpec, inputs: Mapping[str, TensorSpec], option: str) -> str:
    for name in _INPUT_NAMES.get(option, (option,)):
        if name in inputs and (inputs[name].datatype == "BYTES") == (option in ("stop", "image")):
            return name
    raise InputError(
        f"model {spec.name!r} cannot take {option}: its inputs are {', '.join(inputs)}"
    )


def _one_example(value: Any, declared: TensorSpec) -> Any:
    """A list in the declared rank, along its last axis. The binder shapes a scalar."""
    if not isinstance(value, list):
        return value
    return np.array(value, dtype=object).reshape((1,) * (len(declared.shape) - 1) + (-1,))

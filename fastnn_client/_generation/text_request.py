"""A prompt and its options as the inputs of a language model."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn_client._binding.binding import Binder
from fastnn_client._errors import InputError
from fastnn_client._generation.conventions import (
    PROMPT_INPUTS,
    TEXT_OUTPUTS,
    TextConvention,
    text_convention,
)
from fastnn_client._generation.options import GenerateOptions, Prompt, sampling_options
from fastnn_client._generation.prompts import echoes_of, image_value, prompt_text
from fastnn_client._generation.text import Reading
from fastnn_client._protocol.spec import ModelSpec, TensorSpec

_SCHEDULER_PARAMETERS = ("priority", "timeout")  # Triton's own, and no model's options
_RANDOMNESS = ("temperature", "top_k", "top_p")
_TRUE = ("true", "yes", "1", "t")


class TextRequest(NamedTuple):
    batch: dict[str, Any]
    reading: Reading


def text_request(binder: Binder, prompt: Prompt, options: GenerateOptions) -> TextRequest:
    """The batch for a prompt, and how to read its responses. `inputs` go by the model's names."""
    spec, convention = binder.spec, text_convention(binder.spec)
    declared = {tensor.name: tensor for tensor in spec.inputs}
    prompt_input = _text_tensor(spec, "prompt_input", options.get("prompt_input"))
    if asked := options.get("text_output"):
        (asked,) = binder.select_outputs((asked,))
    text_output = _text_tensor(spec, "text_output", asked)

    sampling, extra = sampling_options(options), dict(options.get("inputs") or {})
    parameters = {
        name: value
        for name, value in (options.get("parameters") or {}).items()
        if name not in _SCHEDULER_PARAMETERS
    }
    stops = sampling.get("stop", ()) if convention.takes_stop else sampling.pop("stop", ())
    text = prompt_text(prompt, options, spec)
    given: dict[str, Any] = {prompt_input: text}
    if name := convention.options_input:
        merged = _merge(sampling, parameters, _json_object(name, extra.pop(name, {})))
        for option in convention.json_text_options:
            if isinstance(merged.get(option), Mapping):
                merged[option] = _to_json(name, merged[option])
        given[name] = _to_json(name, merged)
    else:
        given = _merge(given, *_option_inputs(spec, convention, sampling, parameters))
    if (image := options.get("image")) is not None:
        given |= _image_input(spec, convention, image, options.get("image_format"))
    given = {name: _one_example(value, declared[name]) for name, value in given.items()}
    batch = _default_inputs(spec, convention) | _merge(given, extra)

    cumulative, echoes = options.get("cumulative"), options.get("echoes_prompt")
    if cumulative is None:
        setting = spec.parameters.get(convention.cumulative_parameter, "")
        cumulative = convention.cumulative or setting.lower() in _TRUE
    if echoes is None:
        streams = np.all(np.asarray(batch.get(convention.stream_input, False)))
        echoes = convention.echoes_prompt and not streams and convention.no_echo_input not in batch
    echoed = echoes_of(text, prompt, options, spec) if echoes else ()
    return TextRequest(
        batch, Reading(text_output, cumulative, echoed, stops, not convention.takes_stop)
    )


def greedy_defaults(spec: ModelSpec, options: Mapping[str, Any], max_tokens: int) -> dict[str, Any]:
    """The keywords for a greedy answer of bounded length, less those that do not apply.

    One does not apply if the model cannot take it, or if `options` settle the matter.
    """
    convention, inputs = text_convention(spec), options.get("inputs") or {}
    given = {*sampling_options(options), *(options.get("parameters") or ())}
    known = ["max_tokens", *_RANDOMNESS]
    if name := convention.options_input:
        given.update(_json_object(name, inputs.get(name, {})))
    else:
        known = [option for option in known if _input_for(spec, convention, option)]
        given.update(option for option in known if _input_for(spec, convention, option) in inputs)
    defaults = {"max_tokens": max_tokens} if "max_tokens" not in given else {}
    if given.isdisjoint(_RANDOMNESS):
        defaults |= {"temperature": 0} if "temperature" in known else {"top_k": 1}
    return {option: value for option, value in defaults.items() if option in known}


def _default_inputs(spec: ModelSpec, convention: TextConvention) -> dict[str, Any]:
    """The inputs that are sent unless the caller gives them."""
    defaults: dict[str, Any] = {}
    for tensor in spec.inputs:
        if tensor.name in (convention.no_echo_input, *convention.flags):
            defaults[tensor.name] = True
        elif tensor.name == convention.stream_input:  # a model that is not decoupled refuses it
            defaults[tensor.name] = spec.decoupled or not spec.config_known
        elif tensor.name in convention.word_lists and not tensor.optional:
            defaults[tensor.name] = _one_example([""], tensor)
    return defaults


def _merge(*sources: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name, value in (entry for source in sources for entry in source.items()):
        if name in merged and _flat(merged[name]) != _flat(value):
            raise InputError(f"{name} is given twice, with two values: give it once")
        merged.setdefault(name, value)
    return merged


def _flat(value: Any) -> list[Any]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, list | tuple):
        return [item for part in plain for item in _flat(part)]
    return [plain.decode(errors="replace") if isinstance(plain, bytes) else plain]


def _json_object(name: str, value: Any) -> Mapping[str, Any]:
    try:
        (only,) = _flat(value)
        parsed = json.loads(only) if isinstance(only, str) else only
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise InputError(f"input {name!r} must be one JSON object, or a dict")
    return parsed


def _to_json(name: str, options: Mapping[str, Any]) -> str:
    try:
        return json.dumps(options, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} cannot be written as JSON: {error}") from None


def _option_inputs(
    spec: ModelSpec,
    convention: TextConvention,
    sampling: Mapping[str, Any],
    parameters: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Each keyword, and each request parameter that names an input, as that input."""
    found = []
    for option, value in sampling.items():
        if not (name := _input_for(spec, convention, option)):
            raise _cannot_take(spec, option)
        found.append({name: value})
    for option, value in parameters.items():
        if name := _input_for(spec, convention, option):
            found.append({name: value})
        elif convention.ignores_parameters:
            raise _cannot_take(spec, option)
    return found


def _input_for(spec: ModelSpec, convention: TextConvention, option: str) -> str | None:
    types = {tensor.name: tensor.datatype for tensor in spec.inputs}
    names = convention.option_prefix + option, option, convention.option_aliases.get(option)
    # A BOOL input named stop cancels a request.
    return next((n for n in names if n in types and (n, types[n]) != ("stop", "BOOL")), None)


def _image_input(
    spec: ModelSpec, convention: TextConvention, image: Any, chosen: str | None
) -> dict[str, Any]:
    for tensor in spec.inputs:
        if tensor.datatype == "BYTES" and (usual := convention.image_inputs.get(tensor.name)):
            return {tensor.name: image_value(image, chosen, usual, convention.fetches_urls)}
    raise _cannot_take(spec, "image")


def _cannot_take(spec: ModelSpec, option: str) -> InputError:
    names = ", ".join(tensor.name for tensor in spec.inputs)
    return InputError(f"model {spec.name!r} cannot take {option}: its inputs are {names}")


def _text_tensor(spec: ModelSpec, keyword: str, asked: str | None) -> str:
    tensors, usual = (
        (spec.inputs, PROMPT_INPUTS) if keyword == "prompt_input" else (spec.outputs, TEXT_OUTPUTS)
    )
    texts = [tensor.name for tensor in tensors if tensor.datatype == "BYTES"]
    found = [name for name in ((asked,) if asked else usual) if name in texts]
    if found or (len(texts) == 1 and not asked):
        return (found or texts)[0]
    raise InputError(
        f"set {keyword}= to one of the BYTES tensors of model {spec.name!r}: "
        f"{', '.join(texts) or 'it has none, so it is no text model'}"
    )


def _one_example(value: Any, declared: TensorSpec) -> Any:
    """A list in the declared rank, along its last axis. The binder shapes a scalar."""
    if not isinstance(value, list):
        return value
    return np.array(value, dtype=object).reshape((1,) * (len(declared.shape) - 1) + (-1,))

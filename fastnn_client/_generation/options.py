"""What a caller can ask of a language model or a speech model."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from fastnn_client._errors import InputError
from fastnn_client._protocol.arguments import Headers
from fastnn_client._protocol.call_options import Parameters

Prompt = str | Sequence[Mapping[str, Any]]

_WHOLE = ("max_tokens", "top_k", "seed")
_FRACTIONAL = ("temperature", "top_p", "frequency_penalty")


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate`. One left out, or `None`, keeps the model's default.

    Attributes:
        image: A path, bytes or a PIL image, or an http(s) URL for the server to fetch.
        max_tokens: The most tokens to generate.
        temperature: How freely to sample; 0 is greedy.
        top_k: Sample among this many likeliest tokens.
        top_p: Sample among the likeliest tokens that make up this probability.
        frequency_penalty: How much less likely a token gets with each use.
        seed: Makes sampling repeatable.
        stop: A string, or several, at which to stop.
        image_format: How to send the image, in place of the model's convention.
        tokenizer: A tokenizer or checkpoint with the chat template for messages. Left out, it is
            the checkpoint that the model's config records.
        adds_start_token: `False` for a server that adds no start token to a prompt. Otherwise the
            one that a chat template writes is left out, so that the model gets only one.
        prompt_input: The input that takes the prompt, for a model of no known convention.
        text_output: The output that holds the text.
        cumulative: Whether each response repeats all the text so far. Left out, the config tells.
        echoes_prompt: Whether the answer begins with the prompt, which is then taken off. Left
            out, the model's convention tells.
        inputs: Further inputs of the model, by name.
        timeout: The longest silence in seconds, in place of the client's.
        parameters: Further options of the backend, such as `lora_name`, and Triton's request
            parameters. An option that is given twice, with two values, is an error.
        headers: Sent beside the client's.
        request_id: Triton's id for the request.
    """

    image: Any
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    image_format: Literal["url", "bytes", "base64", "data-url"] | None
    tokenizer: Any
    adds_start_token: bool | None
    prompt_input: str | None
    text_output: str | None
    cumulative: bool | None
    echoes_prompt: bool | None
    inputs: Mapping[str, Any] | None
    timeout: float | None
    parameters: Parameters | None
    headers: Headers
    request_id: str | None


class SpeakOptions(TypedDict, total=False):
    """The keywords of `speak`.

    Attributes:
        sample_rate: The audio's rate, for a model that does not say it.
        overlap: The seconds by which each chunk repeats the last, which are cross-faded. Left out,
            the model's config tells.
        inputs: Further inputs of the model by name, such as a reference voice.
        timeout: The longest silence in seconds, in place of the client's.
        headers: Sent beside the client's.
        request_id: Triton's id for the request.
    """

    sample_rate: int | None
    overlap: float | None
    inputs: Mapping[str, Any] | None
    timeout: float | None
    headers: Headers
    request_id: str | None


def sampling_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that steer sampling, checked, as plain values."""
    for name in options.keys() - GenerateOptions.__annotations__.keys():
        known = ", ".join(GenerateOptions.__annotations__)
        raise InputError(
            f"generate has no option {name!r}; it has {known}. "
            "Give an option that only the backend knows in parameters"
        )
    chosen: dict[str, Any] = {}
    for name in _WHOLE + _FRACTIONAL:
        if (value := options.get(name)) is None:
            continue
        whole = name in _WHOLE
        if (
            isinstance(value, bool)
            or not isinstance(value, Integral if whole else Real)
            or not math.isfinite(value)
        ):
            raise InputError(
                f"{name} must be a {'whole' if whole else 'finite'} number, not {value!r}"
            )
        chosen[name] = int(options[name]) if whole else float(options[name])
    if stop := options.get("stop"):
        chosen["stop"] = list(stop) if isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(word, str) and word for word in chosen["stop"]):
            raise InputError(f"stop must be a string or a list of strings, not {stop!r}")
    return chosen

"""What a caller can ask of a language model."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from fastnn_client._values.errors import InputError
from fastnn_client._values.messages import Parameters

Prompt = str | Sequence[Mapping[str, Any]]

_WHOLE = ("max_tokens", "top_k", "seed")
_FRACTIONAL = ("temperature", "top_p", "frequency_penalty")


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate`. One left out, or `None`, keeps the model's default.

    Attributes:
        image: An http(s) URL, sent as text, or a path, bytes or a PIL image, sent as bytes.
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
        prompt_input: The input that takes the prompt, for a model of no known convention.
        text_output: The output that holds the text.
        cumulative: Whether each response repeats all the text so far.
        inputs: Further inputs of the model, by name.
        timeout: The longest silence in seconds, in place of the client's.
        parameters: Triton's request parameters.
    """

    image: Any
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    image_format: Literal["url", "bytes", "base64"] | None
    tokenizer: Any
    prompt_input: str | None
    text_output: str | None
    cumulative: bool
    inputs: Mapping[str, Any] | None
    timeout: float | None
    parameters: Parameters | None


def sampling_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that steer sampling, checked, as plain values."""
    for name in options.keys() - GenerateOptions.__annotations__.keys():
        known = ", ".join(GenerateOptions.__annotations__)
        raise InputError(f"generate has no option {name!r}; it has {known}")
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

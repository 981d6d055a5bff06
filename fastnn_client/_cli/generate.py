"""fastnn generate"""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._errors import InputError

if TYPE_CHECKING:
    from fastnn_client._clients.generations import Generation


@with_option_groups
def command(
    prompt: Annotated[str, Argument(help="Sent as it is, unless --chat is given.")],
    connection: Connection,
    model: Annotated[
        str | None,
        Option("--model", "-m", metavar="NAME", help="Default: llm, or vlm with --image."),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        Option(metavar="CHECKPOINT", help="Whose chat template. Default: the served model's."),
    ] = None,
    image: Annotated[str | None, Option(metavar="PATH|URL", help="A picture to ask about.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this probability.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="Discourage repetition.")] = None,
    seed: Annotated[int | None, Option(help="Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="Stop at this text; repeatable.")] = None,
    parameter: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE", help="An option of the backend, such as lora_name; repeatable."
        ),
    ] = None,
) -> None:
    """Print a language model's text as it arrives."""
    from fastnn_client._generation.prompts import image_value

    parameters = dict(map(_parameter, parameter or ()))
    if image is not None:
        image_value(image, None, "bytes")  # a missing file must not wait for the server to start
    asked: Any = [{"role": "user", "content": prompt}] if chat else prompt
    name = model or ("llm" if image is None else "vlm")
    with (
        connection.open(name, protocol="grpc", allow_image_urls=True) as client,
        client.generate(
            asked,
            image=image,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            frequency_penalty=frequency_penalty,
            seed=seed,
            stop=stop,
            tokenizer=tokenizer,
            parameters=parameters,
        ) as pieces,
    ):
        try:
            for piece in pieces:
                print(piece, end="", flush=True)
        finally:
            if pieces.text:
                print(flush=True)
        print(_summary(pieces), file=sys.stderr)


def _parameter(given: str) -> tuple[str, Any]:
    name, equals, text = given.partition("=")
    if not equals:
        raise InputError(f"--parameter takes NAME=VALUE, not {given!r}")
    with suppress(ValueError):
        if isinstance(value := json.loads(text), int | float | str):
            return name, value
    return name, text


def _summary(done: "Generation") -> str:
    figures = {
        "finish reason: {}": done.finish_reason,
        "{} prompt tokens": done.prompt_tokens,
        "{} generated": done.completion_tokens,
        "first piece after {:.2f} s": done.time_to_first_piece,
        "{:.1f} tokens/s": done.tokens_per_second,
    }
    return ", ".join(form.format(value) for form, value in figures.items() if value is not None)

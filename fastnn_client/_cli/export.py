"""fastnn export"""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from fastnn_client._errors import InputError


class _Format(str, Enum):
    onnx = "onnx"
    torchscript = "torchscript"
    transformers = "transformers"


def command(
    checkpoint: Annotated[str, typer.Argument(help="A Hub id, a checkpoint or a LoRA adapter.")],
    repository: Annotated[Path, typer.Argument(help="The model repository to write into.")],
    name: Annotated[
        str | None, typer.Option(help="The model's name. Default: the checkpoint's.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="Default: found from the checkpoint.")] = None,
    format: Annotated[
        _Format, typer.Option(help="transformers is for the local Triton only.")
    ] = _Format.onnx,
    version: Annotated[int | None, typer.Option(min=1, help="Default: the next one.")] = None,
    max_batch_size: Annotated[
        int | None, typer.Option(min=0, help="Default: by the task, mostly 32.")
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="fp32|fp16", help="The weights' type.")] = "fp32",
    quantize: Annotated[
        str | None, typer.Option(metavar="int8", help="Make the weights a quarter of the size.")
    ] = None,
    with_tokenizer: Annotated[
        bool, typer.Option("--with-tokenizer", help="Add NAME-text, which takes raw text.")
    ] = False,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Give the K likeliest in place of logits.")
    ] = None,
    hidden_states: Annotated[
        str | None, typer.Option(metavar="N,N", help="Also give these layers; -1 is the last.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")
    ] = False,
) -> None:
    """Write a checkpoint as a model folder for Triton."""
    try:
        layers = [int(number) for number in hidden_states.split(",")] if hidden_states else []
    except ValueError:
        raise InputError("--hidden-states takes numbers, as in --hidden-states=-1,6") from None
    from fastnn_client._export.exporter import export_model

    folder = export_model(
        checkpoint,
        repository,
        name=name,
        task=task,
        format=format.value,
        version=version,
        max_batch_size=max_batch_size,
        trust_remote_code=trust_remote_code,
        dtype=dtype,
        quantize=quantize,
        with_tokenizer=with_tokenizer,
        top_k=top_k,
        hidden_states=layers,
    )
    typer.echo(folder)

"""fastnn export"""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class _Format(str, Enum):
    onnx = "onnx"
    torchscript = "torchscript"


def command(
    checkpoint: Annotated[str, typer.Argument(help="A Hub id or a checkpoint folder.")],
    repository: Annotated[Path, typer.Argument(help="The model repository to write into.")],
    name: Annotated[
        str | None, typer.Option(help="The model's name. Default: the checkpoint's.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="Default: found from the checkpoint.")] = None,
    format: Annotated[_Format, typer.Option(help="The file to write.")] = _Format.onnx,
    version: Annotated[int | None, typer.Option(min=1, help="Default: the next one.")] = None,
    max_batch_size: Annotated[
        int | None, typer.Option(min=0, help="Default: by the task, mostly 32.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")
    ] = False,
) -> None:
    """Write a checkpoint as a model folder for Triton."""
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
    )
    typer.echo(folder)

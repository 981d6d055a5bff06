"""fastnn serve"""

import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fastnn_client._cli.connection import DeviceFlag

_Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: a free one.")]


def command(
    repository: Annotated[
        Path | None, typer.Argument(help="A model repository. Default: the bundled one.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            help="A model to load; repeat for more. Without a repository, also a Hub id, a "
            "checkpoint, a model's folder or an ONNX file. Default: all of your repository, or "
            "simple and distilbert-squad of the bundled one.",
        ),
    ] = None,
    http_port: _Port = None,
    grpc_port: _Port = None,
    metrics_port: _Port = None,
    python: Annotated[
        str | None, typer.Option(help="The Python (3.10 to 3.12) that runs the models.")
    ] = None,
    device: DeviceFlag = "cpu",
    allow_image_urls: Annotated[
        bool, typer.Option("--allow-image-urls", help="Let the vlm model fetch image URLs.")
    ] = False,
) -> None:
    """Run a local Triton until Ctrl-C, and print its addresses."""
    from fastnn_client._serving.local import LocalTriton, serve_until_it_ends
    from fastnn_client._serving.resolve import find_model, serve_models

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options: dict[str, Any] = {
        "http_port": http_port,
        "grpc_port": grpc_port,
        "metrics_port": metrics_port,
        "python": python,
        "device": device,
        "allow_image_urls": allow_image_urls,
    }
    with ExitStack() as stack:
        if model and repository is None:
            found = [find_model(name, prefer_bundled=True) for name in dict.fromkeys(model)]
            server, names = stack.enter_context(serve_models(found, **options))
            typer.echo(f"Serving {', '.join(names)}", err=True)
        else:
            server = stack.enter_context(LocalTriton(repository, models=model or None, **options))
        stack.enter_context(suppress(KeyboardInterrupt))
        typer.echo(
            f"HTTP     {server.http_url}\ngRPC     {server.grpc_url}\n"
            f"Metrics  {server.metrics_url}\nLog      {server.log_path}"
        )
        typer.echo("Triton is ready. Ctrl-C stops it.", err=True)
        serve_until_it_ends(server)

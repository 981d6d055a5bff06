"""The command table, and the one place where a failure becomes a line and an exit code."""

import io
import sys
from typing import Annotated

import typer

from fastnn_client import __version__
from fastnn_client._cli import eval, export, generate, inspect, predict, serve, speak
from fastnn_client._values.errors import FastNNError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Evaluate, stream from, export and serve models behind Triton."""


for _module in (eval, predict, generate, speak, export, serve, inspect):
    app.command(_module.__name__.rpartition(".")[2])(_module.command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text, in an ASCII locale
    try:
        app(prog_name="fastnn")
    except (FastNNError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))

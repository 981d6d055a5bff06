"""The command table, and the one place where a failure becomes a line and an exit code."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from fastnn_client._values.errors import FastNNError

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)


@app.callback()
def _root() -> None:
    """Evaluate, stream from, export and serve models behind Triton."""


for _name in ("eval", "predict", "generate", "speak", "export", "serve", "inspect"):
    if find_spec(f"fastnn_client._cli.{_name}"):
        app.command(_name)(import_module(f"fastnn_client._cli.{_name}").command)


def main() -> None:
    try:
        app(prog_name="fastnn")
    except (FastNNError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))

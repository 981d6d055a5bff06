"""The command table, and the one place where a failure becomes a line and an exit code."""

import gc
import io
import logging
import re
import sys
from copy import copy
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fastnn_client import __version__
from fastnn_client._cli import bench, eval, export, generate, inspect, predict, serve, speak
from fastnn_client._errors import FastNNError
from fastnn_client._reports.table import printable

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


_NAMES = ("model", "model_version", "against")  # even where they are written in digits
_NUMBER = re.compile(r"[\d.,]+")


class _Command(TyperCommand):
    """Refuses two names for a flag that takes one. Of two numbers the last wins, as is usual."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        probe = copy(self)
        probe.params = [copy(parameter) for parameter in self.params]
        single = [p for p in probe.params if not (p.multiple or getattr(p, "is_flag", True))]
        for parameter in single:
            parameter.multiple = True
        given, _, _ = probe.make_parser(ctx).parse_args(list(args))
        for parameter in single:
            values = dict.fromkeys(given.get(parameter.name or "") or ())
            if len(values) > 1 and (
                parameter.name in _NAMES or not all(map(_NUMBER.fullmatch, values))
            ):
                hint = "; to compare two models, use --against" * (parameter.name == "model")
                flag = parameter.opts[0]
                ctx.fail(f"{flag} takes one value, but was given {' and '.join(values)}{hint}")
        return super().parse_args(ctx, args)


for _module in (eval, predict, bench, generate, speak, export, serve, inspect):
    app.command(_module.__name__.rpartition(".")[2], cls=_Command)(_module.command)


def _without_control_codes(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def main() -> None:
    gc.set_threshold(700, 10, 1000)  # a full collection takes 0.2 s, once torch is imported
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text, in an ASCII locale
    if logging.lastResort:  # which prints our warnings
        logging.lastResort.addFilter(_without_control_codes)
    try:
        app(prog_name="fastnn")
    except (FastNNError, OSError) as error:
        sys.exit("error: " + printable(" ".join(str(error).split())))

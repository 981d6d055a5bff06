"""Every public name, argument and flag is a promise. public_names.txt lists them."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

import fastnn_client
from fastnn_client import metrics, processors, testing
from fastnn_client._cli.app import app
from fastnn_client._clients import generations, sequences, server, streams
from fastnn_client._generation.options import GenerateOptions
from fastnn_client._protocol.call_options import CallOptions

MODULES = (fastnn_client, processors, metrics, testing)
RETURNED = (streams.Stream, generations.Generation, sequences.Sequence, server.Server)


def arguments(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(kind, inherited):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fastnn_client")]
    if dataclasses.is_dataclass(kind):
        yield from (f".{f.name}" for f in dataclasses.fields(kind) if not f.name.startswith("_"))
    elif any("__init__" in vars(base) for base in ours) and kind not in RETURNED:
        yield arguments(kind.__init__)
    for name in sorted({name for base in ours for name in vars(base)} - set(inherited)):
        value = getattr(kind, name, None)
        if not name.startswith("_") and name not in getattr(kind, "__dataclass_fields__", ()):
            yield f".{name}{arguments(value) if callable(value) else ''}"


def public_names():
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    for value in (*exported, *RETURNED):
        if not inspect.isclass(value):
            yield f"{value.__name__}{arguments(value)}"
            continue
        yield value.__name__
        inherited = dir(processors.Processor) if processors.Processor in value.__mro__[1:] else ()
        yield from (value.__name__ + member for member in members(value, inherited))
    for options in (CallOptions, GenerateOptions):
        yield from (f"{options.__name__}.{name}" for name in options.__annotations__)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"fastnn {name} {' '.join(p.opts + p.secondary_opts)}" for p in command.params)


def test_the_public_names_are_those_listed():
    listed = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert list(public_names()) == listed


def test_the_reference_has_every_export():
    pages = (Path(__file__).parents[1] / "docs/reference").iterdir()
    shown = set(re.findall(r"^::: (\S+)", "".join(page.read_text() for page in pages), re.M))
    assert (
        not {f"{module.__name__}.{name}" for module in MODULES for name in module.__all__} - shown
    )


def test_importing_the_client_loads_no_transformers_and_no_network_library():
    code = "import sys; from fastnn_client import FastNNClient; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in loaded
    assert not {"transformers", "grpc", "tritonclient", "httptools"} & set(loaded)

"""fastnn inspect"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._protocol.served_model import (
    TOKENIZER_PARAMETER_PREFIX,
    VERSION_PARAMETER_PREFIX,
    read_record,
)

if TYPE_CHECKING:
    from fastnn_client._protocol.spec import ModelSpec


@with_option_groups
def command(
    connection: Connection,
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: Annotated[
        str | None,
        Option("--model", "-m", metavar="NAME", help="Show this model's signature, not the list."),
    ] = None,
) -> None:
    """Show a server's models, or one model's signature."""
    chosen = model or name
    # Listing needs a server and no model: the smallest bundled one starts the local Triton.
    with connection.open(chosen or "simple") as client:
        if chosen:
            _print_signature(client.spec)
        else:
            _print_table(
                ("Model", "Version", "State", "Reason"),
                [
                    (m["name"], m["version"], m["state"] or "not loaded", m["reason"])
                    for m in client.server.models()
                ],
            )


def _print_signature(spec: "ModelSpec") -> None:
    batching = {None: "config restricted", 0: "no batching"}.get(
        spec.max_batch_size, f"batches of up to {spec.max_batch_size}"
    )
    facts = [f"version {', '.join(spec.versions)}", spec.platform, batching]
    facts += ["decoupled"] * spec.decoupled + ["stateful"] * spec.stateful
    print(f"{spec.name}: {'; '.join(facts)}")
    _print_table(
        ("", "Name", "Type", "Shape", ""),
        [
            (kind, t.name, t.datatype, str(list(t.shape)), "optional" * t.optional)
            for kind, tensors in (("input", spec.inputs), ("output", spec.outputs))
            for t in tensors
        ],
    )
    for key, value in spec.parameters.items():
        is_record = key.startswith(VERSION_PARAMETER_PREFIX)  # kilobytes of JSON
        if not key.startswith(TOKENIZER_PARAMETER_PREFIX):
            print(f"{key} = {_summary(spec, key) if is_record else value}")


def _summary(spec: "ModelSpec", key: str) -> str:
    record = read_record(spec.parameters, key.removeprefix(VERSION_PARAMETER_PREFIX))
    labels = len(record.config.get("id2label") or ())
    parts = record.task, record.checkpoint, record.revision, f"{labels} labels" if labels else ""
    smaller = (
        record.precision and f"{record.precision} (outputs moved {record.difference or 0:.2%})"
    )
    return ", ".join(filter(None, [*parts, smaller]))


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)

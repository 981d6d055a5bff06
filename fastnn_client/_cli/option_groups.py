"""Lets commands share flags, by declaring them once as the fields of a dataclass."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter, and hand `command` the dataclass."""
    groups: dict[str, tuple[Callable[..., Any], list[str]]] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        group = parameter.annotation
        if isinstance(group, type) and is_dataclass(group):
            fields = inspect.signature(group).parameters
            groups[name] = (group, list(fields))
            flat.extend(fields.values())
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, (build, fields) in groups.items():
            arguments[name] = build(**{field: arguments.pop(field) for field in fields})
        command(**arguments)

    signature = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in flat])
    vars(run)["__signature__"] = signature
    run.__annotations__ = {item.name: item.annotation for item in flat}
    return run

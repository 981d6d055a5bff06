"""The flags that name a model and its processor, and those that set the pace."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from fastnn_client._errors import InputError
from fastnn_client.processors._table import TASKS, check_task


@dataclass(frozen=True)
class ModelFlags:
    """An option group: see `with_option_groups`."""

    model: Annotated[
        str,
        Option(
            "--model",
            "-m",
            metavar="NAME",
            help="A bundled model, a Hub id, a checkpoint or Triton model folder, or an ONNX file. "
            "With --url, its name there.",
        ),
    ]
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"{', '.join(TASKS)}, or a processor of yours as module:Class. "
            "Default: the model's own.",
        ),
    ] = None
    checkpoint: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Where the tokenizer and the labels come from. Default: the model's own.",
        ),
    ] = None
    option: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="An argument of the task's processor, such as max_length=256; repeatable.",
        ),
    ] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the checkpoint's own Python code run.")
    ] = False

    def __post_init__(self) -> None:
        if self.task is not None:
            check_task(self.task)
        self.option_texts()

    def option_texts(self) -> dict[str, str]:
        # Spaces are part of a value such as a prompt, and an empty one is a value too.
        texts: dict[str, str] = {}
        for item in self.option or ():
            name, equals, value = item.partition("=")
            if not (name.strip() and equals):
                raise InputError(f"--option takes NAME=VALUE, such as max_length=256, not {item!r}")
            if texts.setdefault(name.strip(), value) != value:
                raise InputError(f"--option has two values for {name.strip()}")
        return texts


@dataclass(frozen=True)
class PacingFlags:
    """An option group: see `with_option_groups`."""

    concurrency: Annotated[
        int | None, Option(metavar="N", help="Requests in flight. Default: found while running.")
    ] = None
    batch_tokens: Annotated[
        int | None,
        Option(metavar="N", help="The most tokens in a request. Default: found while running."),
    ] = None
    workers: Annotated[
        int | None,
        Option(
            metavar="N", help="Processes that share the work. Default: more than one if it pays."
        ),
    ] = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < 1:
                raise InputError(f"--{name.replace('_', '-')} must be at least 1")

"""The model of `eval` and `predict`: its task, its checkpoint, its processor and its client."""

import inspect
import json
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.data_flags import name_value_pairs
from fastnn_client._values.config_keys import CHECKPOINT_PARAMETER, TASK_PARAMETER
from fastnn_client._values.errors import InputError
from fastnn_client.processors._table import TASKS, processor_class

if TYPE_CHECKING:
    from fastnn_client._clients.blocking import FastNNClient
    from fastnn_client.processors import Processor


@dataclass(frozen=True)
class ModelFlags:
    """An option group: see `with_option_groups`."""

    model: Annotated[
        str,
        Option(
            "--model",
            "-m",
            metavar="NAME",
            help="A bundled model, a Hub id or a checkpoint folder. With --url, its name there.",
        ),
    ]
    task: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(TASKS)}. Default: the model's own.")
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
    concurrency: Annotated[
        int | None, Option(metavar="N", help="Requests in flight. Default: by the model's config.")
    ] = None
    batch_tokens: Annotated[
        int | None, Option(metavar="N", help="The most tokens in a request. Raise it for a GPU.")
    ] = None

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            raise InputError(f"unknown task {self.task!r}; the tasks are {', '.join(TASKS)}")
        for flag, value in (
            ("--concurrency", self.concurrency),
            ("--batch-tokens", self.batch_tokens),
        ):
            if value is not None and value < 1:
                raise InputError(f"{flag} must be at least 1")
        self.processor_options()

    def processor_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for name, text in name_value_pairs(self.option, "--option", "max_length=256").items():
            value: Any = {"true": True, "false": False}.get(text.lower(), text)
            with suppress(ValueError):
                value = json.loads(text)
            options[name.replace("-", "_")] = value
        return options

    def pacing(self) -> dict[str, Any]:
        return {"concurrency": self.concurrency, "batch_tokens": self.batch_tokens}


class Job:
    """What is known of the model before its server starts, and then the way to start it."""

    def __init__(self, flags: ModelFlags, connection: Connection, stack: ExitStack) -> None:
        self._flags, self._connection, self._stack = flags, connection, stack
        self._client: FastNNClient | None = None
        recorded = self.client().spec.parameters if connection.url else self._local_origin()
        checkpoint = flags.checkpoint or recorded.get(CHECKPOINT_PARAMETER)
        if not checkpoint:
            raise InputError(
                f"the config of model {flags.model!r} records no checkpoint; name the Hub id or "
                "the folder that holds its tokenizer and labels with --checkpoint"
            )
        task = recorded.get(TASK_PARAMETER)
        if task and flags.task and task != flags.task:
            raise InputError(f"model {flags.model!r} is for {task}, not for --task {flags.task}")
        if not (task := task or flags.task):
            from fastnn_client._export.origin import find_origin

            task = find_origin(checkpoint).task()
        if task not in TASKS:
            raise InputError(f"model {flags.model!r} is for {task}, none of {', '.join(TASKS)}")
        self.task, self.checkpoint = task, checkpoint

    def _local_origin(self) -> Mapping[str, str]:
        from fastnn_client._export.config import parameters_of, read_config
        from fastnn_client._export.origin import UnknownCheckpoint, find_origin
        from fastnn_client._serving.repository import BUNDLED, model_names

        name = self._flags.model
        bundled = {one: parameters_of(read_config(BUNDLED / one)) for one in model_names(BUNDLED)}
        usable = ", ".join(one for one in bundled if bundled[one].get(TASK_PARAMETER) in TASKS)
        if name in bundled:
            if bundled[name].get(TASK_PARAMETER) not in TASKS:
                raise InputError(f"the bundled model {name!r} takes no dataset; {usable} does")
            return bundled[name]
        try:
            origin = find_origin(name)
        except UnknownCheckpoint as error:
            raise InputError(
                f"{error}. Give a bundled model ({usable}), a Hub id, a folder, or --url"
            ) from None
        task = origin.task(self._flags.task)
        return {TASK_PARAMETER: task, CHECKPOINT_PARAMETER: origin.checkpoint}

    def processor(self, **defaults: Any) -> "Processor[Any]":
        """The task's processor, with `--option` over `defaults`."""
        from fastnn_client import processors

        _hide_weight_loading_bars()
        options = {**defaults, **self._flags.processor_options()}
        _check_options(options, processor_class(self.task))
        try:
            return processors.load_processor(
                self.task,
                self.checkpoint,
                trust_remote_code=self._flags.trust_remote_code,
                **options,
            )
        except InputError as error:
            if (
                self._connection.url
                and not self._flags.checkpoint
                and self.checkpoint in str(error)
            ):
                raise InputError(f"{error}. Name another with --checkpoint") from None
            raise

    def client(self) -> "FastNNClient":
        """The client. Without `--url`, the first call exports the model and starts the server."""
        if self._client is None:
            flags = self._flags
            task = None if self._connection.url else self.task
            self._client = self._stack.enter_context(
                self._connection.open(
                    flags.model, task=task, trust_remote_code=flags.trust_remote_code
                )
            )
        return self._client


@contextmanager
def open_job(flags: ModelFlags, connection: Connection) -> Iterator[Job]:
    """A job whose client and server end with the block, also on Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    with ExitStack() as stack:
        yield Job(flags, connection, stack)


def _hide_weight_loading_bars() -> None:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    downloads_shown = not are_progress_bars_disabled()
    if downloads_shown:
        disable_progress_bar()  # this hides the Hub's too, and a download can be long
        enable_progress_bars()


def _check_options(options: Mapping[str, Any], kind: type) -> None:
    parameters = inspect.signature(kind, eval_str=True).parameters.values()
    known = {one.name: one.annotation for one in parameters if one.kind is one.KEYWORD_ONLY}
    for name, value in options.items():
        if name not in known:
            raise InputError(f"--option {name}: {kind.__name__} takes {', '.join(known)}")
        if name == "labels":
            fits, wanted = isinstance(value, list), 'a JSON list, such as ["no","yes"]'
        else:
            fits = isinstance(value, float | int if known[name] is float else known[name])
            wanted = getattr(known[name], "__name__", str(known[name]))
        if not fits:
            raise InputError(f"--option {name} takes {wanted}, not {value!r}")

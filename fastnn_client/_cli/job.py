"""The model of `eval`, `predict` and `bench`: its task, its processor and its client."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.model_flags import ModelFlags
from fastnn_client._cli.processor_options import read_options
from fastnn_client._errors import InputError
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client.processors._table import TASKS, processor_class

if TYPE_CHECKING:
    from fastnn_client._clients.blocking import FastNNClient
    from fastnn_client._serving.resolve import LocalModel
    from fastnn_client.processors import Processor


class Job:
    """What is known of the model before its server starts, and then the way to start it."""

    def __init__(self, flags: ModelFlags, connection: Connection, stack: ExitStack) -> None:
        from fastnn_client._serving.resolve import find_model

        self._flags, self._connection, self._stack = flags, connection, stack
        self._client: FastNNClient | None = None
        self._local: LocalModel | None = None
        if connection.url:
            record = ServedModel.of(self.client()).record
            task, self.checkpoint = record.task, record.checkpoint
        else:
            self._local = find_model(
                flags.model,
                flags.task,
                version=connection.model_version,
                trust_remote_code=flags.trust_remote_code,
            )
            task, self.checkpoint = self._local.task, self._local.checkpoint
        if (
            task in TASKS
            and flags.task in TASKS
            and processor_class(flags.task).head.name not in (task, "")
        ):
            raise InputError(f"model {flags.model!r} is for {task}, not for --task {flags.task}")
        if not (flags.task or task) and (checkpoint := flags.checkpoint or self.checkpoint):
            task = find_model(checkpoint).task
        # A class is imported only if the user names it, and never because a server does.
        if not (task := flags.task or (task if task in TASKS else None)):
            raise InputError(
                f"model {flags.model!r} records no checkpoint and none of our tasks: name the Hub "
                "id or the folder with its tokenizer and labels with --checkpoint, or give --task"
            )
        self.task = task

    def processor(self, **defaults: Any) -> "Processor[Any]":
        """The task's processor, with `--option` over `defaults`."""
        flags, kind = self._flags, processor_class(self.task)
        options = defaults | read_options(flags.option_texts(), kind)
        checkpoint = flags.checkpoint or self.checkpoint
        if kind._reads_checkpoints:
            _hide_weight_loading_bars()
            options["trust_remote_code"] = flags.trust_remote_code
        # A checkpoint that awaits its export can be checked before the server starts.
        if checkpoint and kind._reads_checkpoints and not self._keeps_own_files():
            return kind.from_pretrained(checkpoint, **options)
        try:
            return kind.from_client(self.client(), checkpoint=flags.checkpoint, **options)
        except InputError as error:
            if (
                flags.checkpoint
                or "--checkpoint" in str(error)
                or str(checkpoint) not in str(error)
            ):
                raise
            raise InputError(f"{error}. Name another with --checkpoint") from None

    def client(self) -> "FastNNClient":
        """The client. Without `--url`, the first call exports the model and starts the server."""
        if self._client is None:
            model, trust = self._local or self._flags.model, self._flags.trust_remote_code
            opened = self._connection.open(model, trust_remote_code=trust)
            self._client = self._stack.enter_context(opened)
        return self._client

    def other_client(self, name: str) -> "FastNNClient":
        """The client of `--against NAME` or `NAME:VERSION`."""
        model, _, version = name.rpartition(":")
        if not (model and version.isdecimal()):
            model, version = name, ""
        flags = replace(self._flags, model=model, task=self.task, checkpoint=None)
        connection = replace(self._connection, model_version=version or None)
        if connection.url:
            connection = connection.with_names_of(model)
        return Job(flags, connection, self._stack).client()

    def _keeps_own_files(self) -> bool:
        """An export has its own labels and tokenizer, and its checkpoint may have changed since."""
        from fastnn_client._serving.repository import BUNDLED

        source = self._local.source if self._local else None
        is_folder = isinstance(source, Path) and source.is_dir() and source.parent != BUNDLED
        return source is None or is_folder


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

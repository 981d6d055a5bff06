"""A client's arguments, checked. They are all that a pickled client holds."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fastnn_client._protocol.arguments import Headers
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.endpoint import Endpoint


@dataclass(frozen=True)
class Settings:
    endpoints: tuple[Endpoint, ...]
    model_name: str
    model_version: str
    verbose: bool
    timeout: float
    retries: int | None
    headers: Headers = field(repr=False)
    input_names: Mapping[str, str]
    output_names: Mapping[str, str]
    device: torch.device | None
    shared_memory: bool

    @cached_property
    def call(self) -> Call:
        """A call with no options of its own."""
        return Call(self.timeout, version=self.model_version)

    def request_log(self) -> logging.Logger:
        """Where each request is logged. `verbose` has its own, so other clients stay quiet."""
        if not self.verbose:
            return logging.getLogger("fastnn_client")
        log = logging.getLogger("fastnn_client.verbose")
        log.setLevel(logging.DEBUG)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
        return log

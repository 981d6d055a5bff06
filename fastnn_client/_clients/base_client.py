"""What the two clients share: their arguments, their attributes and their life across processes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from types import MappingProxyType, ModuleType
from typing import Any

import torch
from typing_extensions import Self

from fastnn_client._binding.devices import check_device
from fastnn_client._clients.session import Session, Settings
from fastnn_client._clients.tritonclient import make_triton_client
from fastnn_client._errors import InputError
from fastnn_client._protocol import arguments
from fastnn_client._protocol.call_options import Call, CallOptions, check_timeout
from fastnn_client._protocol.endpoint import TLS, Endpoint, parse_endpoint
from fastnn_client._protocol.served_model import ServedModel
from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._transports.attempts import Hooks, check_hooks
from fastnn_client._transports.deadline import Deadline
from fastnn_client._transports.replica import Description
from fastnn_client._transports.waiting import BlockingIO, run_blocking

# Connections that a fork copied. They are the parent's: even freeing them could disturb it.
_inherited: list[object] = []


class BaseClient:
    _package_suffix = ""

    def __init__(
        self,
        url: str | Sequence[str] = "127.0.0.1:8000",
        model_name: str = "distilbert-squad",
        model_version: str | int | None = None,
        client_type: str | None = None,
        verbose: bool = False,
        *,
        timeout: float = 60.0,
        retries: int | None = None,
        headers: arguments.Headers = None,
        tls: TLS | bool | None = None,
        input_names: Mapping[str, str] | None = None,
        output_names: Mapping[str, str] | None = None,
        device: torch.device | str | int | None = None,
        shared_memory: bool | str = False,
        hooks: Hooks | None = None,
    ) -> None:
        """Check the arguments. The server is first contacted when it is first needed.

        Args:
            url: `host:port`, a URL (`http`, `https`, `grpc`, `grpcs`), or a list of replicas.
            model_name: The model to send batches to.
            model_version: The version to use. Left out, the server chooses.
            client_type: `"http"` or `"grpc"`. Left out, the scheme or the port tells.
            verbose: Log every request, to the logger `fastnn_client.verbose`.
            timeout: Seconds for a request and all its retries; for a stream, the longest silence.
            retries: The most retries of one request. Left out, as many as fit in `timeout`.
            headers: Sent with every request. A function, which may be `async`, is called before
                each attempt.
            tls: Certificates, or `True` to secure a `host:port` with the usual authorities.
            input_names: Your names for inputs, mapped to the model's.
            output_names: Your names for outputs, mapped to the model's.
            device: Where outputs go. Left out, they stay on the CPU.
            shared_memory: Pass tensors through system shared memory, if the server can attach.
                `"cuda"` passes them on the GPU that is `device`, and `"cuda:1"` gives that GPU's
                number on the server, where it has another.
            hooks: `{"request": [...], "response": [...]}`: functions that are called before each
                attempt with a `RequestEvent`, and after it with a `ResponseEvent`.
        """
        urls: list[Any] = list(url) if isinstance(url, list | tuple) else [url]
        if not urls:
            raise InputError("url is an empty list")
        if isinstance(shared_memory, str) and not re.fullmatch(
            r"cuda(:[0-9]{1,3})?", shared_memory
        ):
            raise InputError(f'shared_memory is True, False or "cuda", not {shared_memory!r}')
        settings = Settings(
            endpoints=tuple(parse_endpoint(one, client_type, tls) for one in urls),
            model_name=arguments.check_model_name(model_name),
            model_version=arguments.check_model_version(model_version),
            verbose=verbose,
            timeout=check_timeout(timeout),
            retries=None if retries is None else arguments.check_count("retries", retries, 0),
            headers=arguments.check_header_source(headers),
            input_names=dict(input_names or {}),
            output_names=dict(output_names or {}),
            device=None if device is None else check_device(device),
            shared_memory=shared_memory,
            hooks=check_hooks(hooks or {}),
        )
        self.__setstate__((url if isinstance(url, str) else urls, settings, False))

    def __getstate__(self) -> tuple[Any, Settings, bool]:
        return self._url, self._settings, self._was_reached or self._known() is not None

    def __setstate__(self, state: tuple[Any, Settings, bool]) -> None:
        self._url, self._settings, self._was_reached = state
        self._sessions: dict[Any, Session] = {}
        self._triton_clients: dict[int, Any] = {}
        self._closed = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(url={self.url!r}, model_name={self.model_name!r})"

    @property
    def url(self) -> str | list[str]:
        """The `url` that was given."""
        url: str | list[str] = self._url
        return url

    @property
    def model_name(self) -> str:
        """The model that batches go to."""
        return self._settings.model_name

    @property
    def model_version(self) -> str:
        """The version asked for: empty, as in tritonclient, where the server chooses."""
        return self._settings.model_version

    @property
    def input_names(self) -> Mapping[str, str]:
        """Your names for inputs, mapped to the model's."""
        return MappingProxyType(self._settings.input_names)

    @property
    def output_names(self) -> Mapping[str, str]:
        """Your names for outputs, mapped to the model's."""
        return MappingProxyType(self._settings.output_names)

    @property
    def spec(self) -> ModelSpec:
        """The model's description, read once."""
        return self._description().spec

    @property
    def model_metadata(self) -> Any:
        """The metadata as tritonclient gives it: a dict over HTTP, a protobuf over gRPC."""
        return self._description().metadata.native

    @property
    def model_config(self) -> Any:
        """The config as tritonclient gives it, or `None` where the server restricts it."""
        config = self._description().config
        return config and config.native

    @property
    def client_type(self) -> str:
        """`"http"` or `"grpc"`. With replicas, that of the first that answers."""
        return self._endpoint().protocol or ""

    @property
    def client_pkg(self) -> ModuleType:
        """tritonclient's module for the protocol."""
        return import_module(f"tritonclient.{self.client_type}{self._package_suffix}")

    @property
    def triton_client(self) -> Any:
        """A tritonclient for the same server, for calls that this client lacks.

        It has the same address and TLS settings. Headers must be passed to each of its calls.
        """
        if os.getpid() not in self._triton_clients:
            made = make_triton_client(self.client_pkg, self._endpoint())
            self._triton_clients[os.getpid()] = made
        return self._triton_clients[os.getpid()]

    def _with_settings(self, **changes: Any) -> Self:
        """A new client, with connections of its own, that differs only in these settings."""
        url, settings, was_reached = self.__getstate__()
        twin = object.__new__(type(self))
        twin.__setstate__((url, replace(settings, **changes), was_reached))
        return twin

    def _call(self, options: CallOptions, binary: bool = True) -> Call:
        call = self._settings.call.with_options(options)
        return call if binary else call._replace(binary=False)

    def _require(self, protocol: str) -> None:
        if self.client_type != protocol:
            raise InputError(
                f"request_{protocol} needs client_type={protocol!r}, and this client uses "
                f"{self.client_type}: call request(), which works over both"
            )

    def _adopt(self, key: Any, session: Session) -> Session:
        """Make `session` the one for `key`, unless another thread was quicker."""
        if (known := self._known()) is not None:
            session.learn(known)
        session.closed = self._closed
        session.was_reached |= self._was_reached
        _inherited.extend(
            old for old in list(self._sessions.values()) if old.process != session.process
        )
        return self._sessions.setdefault(key, session)

    def _known(self) -> Description | None:
        seen = (session.description for session in reversed(list(self._sessions.values())))
        return next(filter(None, seen), None)

    def _blocking_session(self) -> Session:
        process = os.getpid()
        return self._sessions.get(process) or self._adopt(
            process, Session(self._settings, BlockingIO())
        )

    def _pin_model(self, call: Call | None = None, *, recent: bool = False) -> ServedModel:
        deadline = Deadline.of(call or self._settings.call)
        return run_blocking(self._blocking_session().pin_model(deadline, recent=recent))

    def _description(self) -> Description:
        if (known := self._known()) is not None:
            return known
        run_blocking(self._blocking_session().describe(Deadline(self._settings.timeout)))
        return self._description()

    def _endpoint(self) -> Endpoint:
        """An endpoint whose protocol is known."""
        sessions = list(self._sessions.values())
        seen = (replica.endpoint for session in sessions for replica in session.replicas.members)
        for endpoint in (*self._settings.endpoints, *seen):
            if endpoint.protocol:
                return endpoint
        session = self._blocking_session()
        return run_blocking(session.replicas.first_endpoint(Deadline(self._settings.timeout)))

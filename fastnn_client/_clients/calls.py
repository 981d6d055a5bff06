"""A batch made ready to send, and its reply made into outputs."""

import logging
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from time import perf_counter
from typing import Any, NamedTuple, TypedDict

from fastnn_client._clients.session import Session
from fastnn_client._clients.settings import Settings
from fastnn_client._rules.arguments import check_parameters, check_timeout
from fastnn_client._rules.binding import Binder, Bound
from fastnn_client._rules.splitting import without_batch_axis
from fastnn_client._values.errors import InputError
from fastnn_client._values.messages import Parameters, Reply, Request, Tensor
from fastnn_client._values.outputs import Outputs, Renderer, outputs_from


class CallOptions(TypedDict, total=False):
    """The keywords that every request takes.

    Attributes:
        timeout: Seconds, in place of the client's.
        outputs: The outputs to return, in place of all.
        parameters: Triton's request parameters: strings, integers, floats and booleans.
    """

    timeout: float | None
    outputs: Sequence[str] | str | None
    parameters: Parameters | None


class Call(NamedTuple):
    """What a caller asked for, apart from the batch."""

    timeout: float
    outputs: Sequence[str] | str | None
    parameters: Parameters
    version: str
    binary: bool = True


def make_call(settings: Settings, options: CallOptions, binary: bool = True) -> Call:
    for name in options.keys() - CallOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword {name!r}: expected timeout, outputs or parameters")
    timeout = options.get("timeout")
    return Call(
        settings.timeout if timeout is None else check_timeout(timeout),
        options.get("outputs"),
        check_parameters(options.get("parameters")),
        settings.model_version,
        binary,
    )


class Prepared:
    """A batch bound to the model as it was last described."""

    __slots__ = ("_call", "_session", "_started", "binder", "bound", "wanted")

    def __init__(self, session: Session, binder: Binder, batch: Any, call: Call) -> None:
        if binder.spec.stateful and "sequence_id" not in call.parameters:
            raise InputError(f"model {binder.spec.name!r} is stateful: use client.sequence()")
        self._session, self._call, self.binder = session, call, binder
        self.wanted = binder.select_outputs(call.outputs)
        self.bound: Bound = binder.bind(batch)
        self._started = perf_counter()

    def request(self, inputs: tuple[Tensor, ...], version: str) -> Request:
        call = self._call
        return Request(self.binder.spec, version, inputs, self.wanted, call.parameters, call.binary)

    def finish(self, reply: Reply) -> Outputs:
        session, binder = self._session, self.binder
        if self.wanted and len(reply.outputs) > len(self.wanted):
            reply = reply._replace(outputs=tuple(t for t in reply.outputs if t.name in self.wanted))
        if self.bound.bare:
            reply = without_batch_axis(reply, binder.spec)
        seconds = perf_counter() - self._started
        if session.log.isEnabledFor(logging.DEBUG):
            sent, got = _listing(self.bound.inputs), _listing(reply.outputs)
            session.log.debug("%s: %s -> %s in %.1f ms", binder.spec.name, sent, got, seconds * 1e3)
        render = _renderer(session.replicas.members[0].endpoint.protocol or "http")
        return outputs_from(reply, binder.output_names, session.settings.device, seconds, render)


@cache
def _renderer(protocol: str) -> Renderer:
    render: Renderer = import_module(f"fastnn_client._codecs.{protocol}").render_response
    return render


def _listing(tensors: tuple[Tensor, ...]) -> str:
    return ", ".join(f"{t.name} {t.datatype} {list(t.array.shape)}" for t in tensors)

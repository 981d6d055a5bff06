"""Turning a batch into requests, and a reply into `Outputs`."""

import logging
from time import perf_counter
from typing import Any

from fastnn_client._binding.binding import Binder, Bound
from fastnn_client._binding.devices import move_to
from fastnn_client._binding.splitting import without_batch_axis
from fastnn_client._clients.session import Session
from fastnn_client._errors import InputError
from fastnn_client._protocol.call_options import Call
from fastnn_client._protocol.messages import Reply, Request, Tensor
from fastnn_client._protocol.outputs import Outputs, outputs_from


class PreparedBatch:
    """A batch bound to the model as it was last described."""

    __slots__ = ("_call", "_render", "_session", "_started", "binder", "bound", "wanted")

    def __init__(self, session: Session, binder: Binder, batch: Any, call: Call) -> None:
        if binder.spec.stateful and "sequence_id" not in call.parameters:
            raise InputError(f"model {binder.spec.name!r} is stateful: use client.sequence()")
        self._session, self._call, self.binder = session, call, binder
        self.wanted = binder.select_outputs(call.outputs)
        self.bound: Bound = binder.bind(batch)
        assert session.description is not None
        self._render = session.description.render_response
        self._started = perf_counter()

    def request(self, inputs: tuple[Tensor, ...], version: str) -> Request:
        call = self._call
        if self.wanted or version != call.version:
            call = call._replace(outputs=self.wanted, version=version)
        return Request(self.binder.spec, inputs, call)

    def finish(self, reply: Reply) -> Outputs:
        session, binder = self._session, self.binder
        if self.wanted and len(reply.outputs) > len(self.wanted):
            reply = reply._replace(outputs=tuple(t for t in reply.outputs if t.name in self.wanted))
        if self.bound.added_batch_axis:
            reply = without_batch_axis(reply, binder.spec)
        seconds = perf_counter() - self._started
        if session.log.isEnabledFor(logging.DEBUG):
            sent, got = _listing(self.bound.inputs), _listing(reply.outputs)
            session.log.debug("%s: %s -> %s in %.1f ms", binder.spec.name, sent, got, seconds * 1e3)
        outputs = outputs_from(
            reply, session.model_of(reply), binder.output_names, seconds, self._render
        )
        if session.settings.device is not None:
            move_to(outputs, session.settings.device)
        return outputs


def _listing(tensors: tuple[Tensor, ...]) -> str:
    return ", ".join(f"{t.name} {t.datatype} {list(t.array.shape)}" for t in tensors)

"""Requests and replies, the same for both protocols."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from fastnn_client._protocol.call_options import Call, Parameters
from fastnn_client._protocol.spec import ModelSpec

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Tensor(NamedTuple):
    """An array, already of the numpy type that `datatype` travels as.

    With CUDA shared memory it may be a torch tensor on that GPU instead.
    """

    name: str
    datatype: str
    array: Any


class Placement(NamedTuple):
    """Where a tensor lies in shared memory."""

    region: str
    offset: int
    memory: Any  # a memoryview, or a tensor of bytes on a GPU


class Request(NamedTuple):
    """One message to a model. `call.outputs` holds the model's own names."""

    spec: ModelSpec
    inputs: tuple[Tensor, ...]
    call: Call = Call()
    placed_inputs: Mapping[str, Placement] = NOTHING
    placed_outputs: Mapping[str, Placement] = NOTHING
    trusts_idle_connections: bool = True  # a last chance must not meet one that a proxy dropped
    headers: Mapping[str, str] = NOTHING  # of this attempt

    def with_parameters(self, more: Parameters) -> "Request":
        return self._replace(call=self.call._replace(parameters={**self.call.parameters, **more}))


class Reply(NamedTuple):
    """One response of a model. Its arrays are writable and share memory with nothing else.

    `spec` is its server's description of the model, where that is not the request's own.
    """

    model: str
    version: str
    outputs: tuple[Tensor, ...]
    parameters: Parameters = NOTHING
    binary: bool = True
    spec: ModelSpec | None = None
    request_id: str = ""


class Answer(NamedTuple):
    """What a query gave: as plain data, as the type that tritonclient would return, and raw."""

    plain: dict[str, Any]
    native: Any
    raw: bytes = b""


class Query(NamedTuple):
    """A call to the control plane, by the name and fields of its gRPC method.

    `known` is an earlier answer, which is returned as it is if the server says the same again.
    """

    method: str
    fields: Mapping[str, Any] = NOTHING
    known: Answer | None = None
    headers: Mapping[str, str] = NOTHING

"""Requests and replies, the same for both protocols."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from fastnn_client._values import call_options
from fastnn_client._values.call_options import Call
from fastnn_client._values.datatypes import Array
from fastnn_client._values.spec import ModelSpec

Parameter = call_options.Parameter
Parameters = call_options.Parameters
NOTHING: Mapping[str, Any] = MappingProxyType({})


class Tensor(NamedTuple):
    """An array, already of the numpy type that `datatype` travels as."""

    name: str
    datatype: str
    array: Array


class Placement(NamedTuple):
    """Where a tensor lies in shared memory."""

    region: str
    offset: int
    memory: memoryview


class _Request(NamedTuple):
    """One message to a model. `call.outputs` holds the model's own names."""

    spec: ModelSpec
    inputs: tuple[Tensor, ...]
    call: Call = Call()
    placed_inputs: Mapping[str, Placement] = NOTHING
    placed_outputs: Mapping[str, Placement] = NOTHING


class Request(_Request):
    __slots__ = ()

    def with_parameters(self, more: Parameters) -> "Request":
        return self._replace(call=self.call._replace(parameters={**self.call.parameters, **more}))

    # Former spellings, kept until the codecs have switched.
    version = property(lambda self: self.call.version)
    outputs = property(lambda self: self.call.outputs)
    parameters = property(lambda self: self.call.parameters)
    binary = property(lambda self: self.call.binary)

    def _replace(self, **fields: Any) -> "Request":
        if "parameters" in fields:
            fields["call"] = self.call._replace(parameters=fields.pop("parameters"))
        return super()._replace(**fields)


class Reply(NamedTuple):
    """One response of a model. Its arrays are writable and share memory with nothing else."""

    model: str
    version: str
    outputs: tuple[Tensor, ...]
    parameters: Parameters = NOTHING
    binary: bool = True


class Query(NamedTuple):
    """A call to the control plane, by the name and fields of its gRPC method."""

    method: str
    fields: Mapping[str, Any] = NOTHING


class Answer(NamedTuple):
    """What a query gave: as plain data, and as the type that tritonclient would return."""

    plain: dict[str, Any]
    native: Any

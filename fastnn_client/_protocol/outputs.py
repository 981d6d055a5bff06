"""What a request gives back."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastnn_client._errors import FastNNError
from fastnn_client._protocol.datatypes import Array
from fastnn_client._protocol.messages import Reply, Tensor
from fastnn_client._protocol.served_model import (
    VERSION_PARAMETER_PREFIX,
    ServedModel,
    VersionRecord,
)
from fastnn_client._protocol.spec import Export

Renderer = Callable[[Reply, bool], Any]

_IN_TENSOR: Any = None  # stands for an array in a pickled reply


class Outputs(Mapping[str, Any]):
    """A model's outputs by name, in its declared order: `out["logits"]` or `out.logits`.

    Numbers are writable torch tensors. BYTES outputs are numpy object arrays of `bytes`.

    Attributes:
        model_version: The version of the model that answered.
        request_seconds: The time from sending the request to having these outputs.
    """

    __slots__ = (
        "_model",
        "_names",
        "_render",
        "_reply",
        "_tensors",
        "model_version",
        "request_seconds",
    )

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = dict(tensors)
        self._model: ServedModel | None = None  # the one that answered, for a processor to check
        self._reply: Reply | None = None
        self._names: Mapping[str, str] = {}
        self._render: Renderer | None = None
        self.model_version = ""
        self.request_seconds = 0.0

    def __getitem__(self, name: str) -> Any:
        try:
            return self._tensors[name]
        except KeyError:
            raise KeyError(self._lacks(name)) from None

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # unset while unpickling
            raise AttributeError(name)
        try:
            return self._tensors[name]
        except KeyError:
            raise AttributeError(self._lacks(name)) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def values(self) -> ValuesView[Any]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, Any]:
        return self._tensors.items()

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Outputs({self._tensors!r})"

    def __getstate__(self) -> dict[str, Any]:
        if (reply := self._reply) is not None:
            # The reply's arrays are the tensors' memory, which would be saved twice.
            outputs = tuple(
                tensor if self._held(tensor.name) is None else tensor._replace(array=_IN_TENSOR)
                for tensor in reply.outputs
            )
            reply = reply._replace(outputs=outputs, parameters=dict(reply.parameters), spec=None)
        state = {name: getattr(self, name) for name in self.__slots__}
        return state | {"_reply": reply, "_model": self._model and _with_weights_alone(self._model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def as_numpy(self, name: str) -> Array | None:
        """The output as a numpy array, or `None` if there is none, as in tritonclient."""
        value = self._tensors.get(name)
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.bfloat16:
            from tritonclient.utils import triton_to_np_dtype

            return np.asarray(value.float().numpy(force=True), triton_to_np_dtype("BF16"))
        return value.numpy(force=True)

    def get_response(self, as_json: bool = False) -> Any:
        """The response as tritonclient shows it: a dict over HTTP, a protobuf over gRPC.

        It uses the model's own output names. `as_json` turns the protobuf into a dict.
        """
        if self._reply is None or self._render is None:
            raise FastNNError("these outputs did not come from a server, so have no response")
        outputs = tuple(
            tensor._replace(array=self._wire_array(tensor.name))
            if not isinstance(tensor.array, np.ndarray)
            else tensor
            for tensor in self._reply.outputs
        )
        return self._render(self._reply._replace(outputs=outputs), as_json)

    def get_output(self, name: str, as_json: bool = False) -> Any:
        """The entry for one output in `get_response`, or `None` if there is none."""
        response = self.get_response(as_json)
        if isinstance(response, dict):
            return next((o for o in response.get("outputs", ()) if o["name"] == name), None)
        return next((output for output in response.outputs if output.name == name), None)

    def _held(self, name: str) -> torch.Tensor | None:
        """The tensor with the numbers of the model's output `name`."""
        value = self._tensors.get(self._names.get(name, name))
        return value if isinstance(value, torch.Tensor) and not value.is_meta else None

    def _wire_array(self, name: str) -> Array:
        tensor = self._tensors[self._names.get(name, name)]
        is_bfloat16 = tensor.dtype == torch.bfloat16
        array: Array = (tensor.view(torch.uint16) if is_bfloat16 else tensor).numpy(force=True)
        return array

    def _lacks(self, name: object) -> str:
        return f"there is no output {name!r}; the outputs are {', '.join(self._tensors)}"


def to_torch(tensor: Tensor, *, copy: bool = False) -> Any:
    """A view of its numbers, or for BYTES its array. `copy` is for an array that is the user's."""
    _, datatype, array = tensor
    if not isinstance(array, np.ndarray):
        return array
    if copy:
        array = array.copy()
    if datatype == "BF16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return array if datatype == "BYTES" else torch.from_numpy(array)


def outputs_from(
    reply: Reply,
    model: ServedModel | None,
    names: Mapping[str, str],
    seconds: float,
    render: Renderer,
) -> Outputs:
    """Wrap a reply's arrays without copying. `names` maps the model's names to the user's."""
    arrived = {tensor.name: to_torch(tensor) for tensor in reply.outputs}
    outputs = Outputs.__new__(Outputs)
    declared = {mine: arrived.pop(name) for name, mine in names.items() if name in arrived}
    outputs._tensors = declared | arrived if arrived else declared
    outputs._reply, outputs._names, outputs._render = reply, names, render
    outputs._model = model
    outputs.model_version, outputs.request_seconds = reply.version, seconds
    return outputs


def _with_weights_alone(model: ServedModel) -> ServedModel:
    """Enough to tell the model from another. Its whole config may hold megabytes."""
    spec, version = model.spec, model.model_version
    record = VersionRecord(weights=spec._exports.get(version, Export()).weights)
    parameters = ((VERSION_PARAMETER_PREFIX + version, record.to_json()),)
    return replace(model, spec=replace(spec, _parameters=parameters))

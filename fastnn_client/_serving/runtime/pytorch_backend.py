"""Stands in for Triton's native TorchScript backend, which the local server lacks.

torch is imported inside the methods, as Triton also imports this file just to read the config.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

if TYPE_CHECKING:
    from fastnn_client._serving.runtime.stand_in import Arrays, StandIn, inputs_supplied
else:
    from stand_in import Arrays, StandIn, inputs_supplied

_LACKING_TYPES = ("TYPE_BF16", "TYPE_UINT16", "TYPE_UINT32", "TYPE_UINT64")


def positions(names: list[str], arguments: list[str]) -> dict[str, int]:
    """The native rule: `forward`'s argument names, else `name__index`, else the config's order."""
    if all(name in arguments for name in names):
        return {name: arguments.index(name) for name in names}
    indexed = {name: int(found[1]) for name in names if (found := re.search(r"__(\d+)$", name))}
    return indexed if len(indexed) == len(names) else {name: i for i, name in enumerate(names)}


class TritonPythonModel(StandIn):
    default_file = "model.pt"

    def load(self, path: Path, config: dict[str, Any]) -> None:
        from torch.jit._serialization import load  # from 2.16, torch.jit no longer exposes it

        self._module = load(str(path), map_location=self.device).eval()
        arguments = self._module.forward.schema.arguments[1:]
        self._takes_dict = len(arguments) == 1 and arguments[0].type.kind() == "DictType"
        self._arguments = [argument.name for argument in arguments]
        self._inputs = positions([tensor["name"] for tensor in config["input"]], self._arguments)
        self._outputs = positions([tensor["name"] for tensor in config["output"]], [])
        if not self._takes_dict and max(self._inputs.values()) >= len(arguments):
            raise ValueError(
                f"the config has the inputs {list(self._inputs)}, "
                f"but the model takes {self._arguments}"
            )

    def native_load_errors(self, config: dict[str, Any]) -> Iterator[str]:
        if not self._takes_dict:
            for argument in self._module.forward.schema.arguments[1:]:
                if argument.type.kind() not in ("TensorType", "ListType"):
                    yield f"the argument {argument.name} is {argument.type}, and not a tensor"
            if len(config["input"]) + inputs_supplied(config) != len(self._arguments):
                yield (
                    f"the config has the inputs {list(self._inputs)}, "
                    f"but the model takes {self._arguments}"
                )
        for entry in (*config["input"], *config["output"]):
            if entry["data_type"] in _LACKING_TYPES:
                yield f"{entry['name']} is {entry['data_type']}, a type that it lacks"

    def forward(self, inputs: Arrays) -> Arrays:
        import torch

        with torch.inference_mode():
            if self._takes_dict:
                result = self._module(inputs)
            else:
                result = self._module(
                    **{self._arguments[self._inputs[name]]: x for name, x in inputs.items()}
                )
        results = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(tensor, torch.Tensor) for tensor in results):
            raise TypeError("the model must return a tensor or a tuple of tensors")
        return {name: results[position].cpu() for name, position in self._outputs.items()}

    def read(self, tensors: list[Any]) -> Any:
        import torch

        # Only DLPack carries BF16. Joining copies, so a model may write to its input.
        parts = [torch.utils.dlpack.from_dlpack(tensor.to_dlpack()) for tensor in tensors]
        return torch.cat(parts).to(self.device)

    def write(self, name: str, array: Any) -> Any:
        import torch

        if array.dtype == torch.bfloat16:
            copy = array.clone(memory_format=torch.contiguous_format)
            return pb_utils.Tensor.from_dlpack(name, copy)
        return pb_utils.Tensor(name, array.detach().contiguous().numpy())

"""What the stand-ins for Triton's native backends share: one forward pass per group of requests.

These files run inside the server's Python, which may not have fastnn_client.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

Arrays = dict[str, Any]  # numpy arrays or torch tensors, by name


class StandIn(ABC):
    default_file: str

    @abstractmethod
    def load(self, path: Path, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def native_load_errors(self, config: dict[str, Any]) -> Iterator[str]:
        """Why the native backend would refuse the loaded model, though it can run here."""

    @abstractmethod
    def forward(self, inputs: Arrays) -> Arrays: ...

    @abstractmethod
    def read(self, tensors: list[Any]) -> Any:
        """Join Triton's tensors along their first axis."""

    @abstractmethod
    def write(self, name: str, array: Any) -> Any:
        """Make a Triton tensor."""

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._batches = config["max_batch_size"] > 0
        self.parameters = {k: v["string_value"] for k, v in config.get("parameters", {}).items()}
        self.device: str = self.parameters.get("fastnn_device", "cpu")
        name = config.get("default_model_filename")
        # Triton fills in the Python backend's own default when the config names no file.
        name = self.default_file if name in (None, "", "model.py") else name
        path = Path(args["model_repository"], args["model_version"], name)
        if not path.exists():
            raise FileNotFoundError(f"version {args['model_version']} has no file {name}")
        if not config["input"] or not config["output"]:
            raise ValueError("the local Triton needs a config.pbtxt that lists inputs and outputs")
        self.load(path, config)
        if errors := "; ".join(self.native_load_errors(config)):
            message = f"Triton's native backend would not load this model: {errors}"
            if not _is_format_1(self.parameters, args["model_version"]):
                raise ValueError(message)
            pb_utils.Logger.log_warn(message)

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [{tensor.name(): tensor for tensor in request.inputs()} for request in requests]
        groups = defaultdict(list)
        for index, tensors in enumerate(inputs):
            shapes = frozenset((name, *tensor.shape()[1:]) for name, tensor in tensors.items())
            groups[shapes if self._batches else index].append(index)
        responses: dict[int, Any] = {}
        for indices in groups.values():
            responses.update(zip(indices, self._answer([inputs[i] for i in indices]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _answer(self, group: list[dict[str, Any]]) -> list[Any]:
        try:
            outputs = self.forward({name: self.read([r[name] for r in group]) for name in group[0]})
            return [
                pb_utils.InferenceResponse([self.write(*output) for output in part.items()])
                for part in self._split(outputs, group)
            ]
        except Exception as error:
            if len(group) == 1:
                return [pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))]
        # One bad request must not fail those that were grouped with it.
        return [response for request in group for response in self._answer([request])]

    def _split(self, outputs: Arrays, group: list[dict[str, Any]]) -> list[Arrays]:
        if not self._batches:
            return [outputs]
        parts, start = [], 0
        for request in group:
            end = start + next(iter(request.values())).shape()[0]
            parts.append({name: array[start:end] for name, array in outputs.items()})
            start = end
        for name, array in outputs.items():
            if len(array) != start:
                raise ValueError(f"the output {name} has {len(array)} rows for a batch of {start}")
        return parts


def inputs_supplied(config: dict[str, Any]) -> int:
    """How many inputs Triton adds to those of a request: controls, states and batch inputs."""
    sequences = config.get("sequence_batching", {})
    added = (sequences.get("control_input"), sequences.get("state"), config.get("batch_input"))
    return sum(len(entries or ()) for entries in added)


def _is_format_1(values: dict[str, str], version: str) -> bool:
    """Exports in that format were not held to the native rules, and keep loading."""
    if record := values.get(f"fastnn_version_{version}"):
        return bool(json.loads(record).get("format") == 1)
    return values.get("fastnn_format") == "1"

"""Stands in for Triton's native ONNX Runtime backend, which the local server lacks."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as pb_utils

if TYPE_CHECKING:
    from fastnn_client._serving.runtime.stand_in import Arrays, StandIn, inputs_supplied
else:
    from stand_in import Arrays, StandIn, inputs_supplied

_FLOATS = {"float16": "FP16", "float": "FP32", "double": "FP64"}


class TritonPythonModel(StandIn):
    default_file = "model.onnx"

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        """As the native backend does, describe a model whose config lists no tensors."""
        given = config.as_dict()
        if given.get("input") or given.get("output"):
            return config
        import onnxruntime

        file = next(Path(pb_utils.get_model_dir()).rglob("*.onnx"))
        session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
        # A free first axis does not prove that rows are independent, so only a config batches.
        first = int(given.get("max_batch_size", 0) > 0)
        for add, tensors in (
            (config.add_input, session.get_inputs()),
            (config.add_output, session.get_outputs()),
        ):
            for tensor in tensors:
                dims = _sizes(tensor)[first:]
                add({"name": tensor.name, "data_type": _datatype(tensor), "dims": dims})
        return config

    def load(self, path: Path, config: dict[str, Any]) -> None:
        import onnxruntime  # not at the top: Triton also imports this file just to read the config

        options = onnxruntime.SessionOptions()
        # Idle threads that spin would take the core that the client needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        threads = int(self.parameters.get("intra_op_thread_count", 0))
        options.intra_op_num_threads = threads or _allowed_cores()
        provider, settings = "CPUExecutionProvider", {}
        if self.device != "cpu":
            onnxruntime.preload_dlls()  # CUDA's libraries, where pip installed them
            # TF32 would round more coarsely than the export's check allows.
            settings = {"device_id": self.device.partition(":")[2], "use_tf32": "0"}
            provider = "CUDAExecutionProvider"
        file = path / self.default_file if path.is_dir() else path
        self._session = onnxruntime.InferenceSession(str(file), options, [(provider, settings)])
        if provider not in self._session.get_providers():  # it falls back with only a warning
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")
        self._outputs = [output["name"] for output in config["output"]]
        inputs = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        for kind, actual in (("input", inputs), ("output", self._session.get_outputs())):
            names = [tensor.name for tensor in actual]
            if unknown := [t["name"] for t in config[kind] if t["name"] not in names]:
                raise ValueError(f"the config has the {kind}s {unknown}, but the model has {names}")

    def native_load_errors(self, config: dict[str, Any]) -> Iterator[str]:
        session, batches = self._session, config["max_batch_size"] > 0
        required = [entry["name"] for entry in config["input"] if not entry.get("optional")]
        if len(required) + inputs_supplied(config) != len(session.get_inputs()):
            names = [tensor.name for tensor in session.get_inputs()]
            yield f"the config requires the inputs {required}, but the model has {names}"
        if batches and len(required) < len(config["input"]):
            yield "a model that batches cannot have optional inputs"
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        for kind, tensors in (("input", inputs), ("output", session.get_outputs())):
            by_name = {tensor.name: tensor for tensor in tensors}
            for entry in config[kind]:
                name, tensor = entry["name"], by_name[entry["name"]]
                if entry["data_type"] != _datatype(tensor):
                    yield (
                        f"the {kind} {name} is {entry['data_type']} in the config, "
                        f"but {_datatype(tensor)} in the model"
                    )
                dims = entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"]
                if not _sizes_agree(_sizes(tensor), dims, batches, exactly=kind == "output"):
                    yield (
                        f"the {kind} {name} has the shape {[-1] * batches + dims} in the config, "
                        f"but {_sizes(tensor)} in the model"
                    )

    def forward(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))

    def read(self, tensors: list[Any]) -> Any:
        arrays = [tensor.as_numpy() for tensor in tensors]
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        # Given bytes, ONNX Runtime would read their printed form.
        return np.frompyfunc(bytes.decode, 1, 1)(array) if array.dtype == object else array

    def write(self, name: str, array: Any) -> Any:
        if array.dtype == object:
            array = np.frompyfunc(str.encode, 1, 1)(array)
        return pb_utils.Tensor(name, np.ascontiguousarray(array))


def _datatype(tensor: Any) -> str:
    kind = tensor.type.removeprefix("tensor(").removesuffix(")")
    return f"TYPE_{_FLOATS.get(kind, kind.upper())}"


def _sizes(tensor: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def _sizes_agree(model: list[int], dims: list[int], batches: bool, *, exactly: bool) -> bool:
    """A config may fix an input's free axis, but not an output's."""
    if not model:  # a scalar, or a tensor of unknown rank
        return all(size == 1 for size in dims)
    config = [-1] * batches + dims
    return len(model) == len(config) and all(
        ours == theirs or (ours == -1 and not exactly)
        for ours, theirs in zip(model, config, strict=True)
    )


def _allowed_cores() -> int:
    """0 lets ONNX Runtime choose, but it counts the machine's cores and not this process's."""
    allowed = len(os.sched_getaffinity(0))
    return allowed if allowed < (os.cpu_count() or 0) else 0

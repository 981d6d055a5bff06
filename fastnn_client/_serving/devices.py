"""Where the local Triton's models run."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from fastnn_client._errors import InputError
from fastnn_client._export.config import ModelConfig

# The backends that the local Triton brings, and what each imports.
STAND_INS = {
    "onnxruntime": ("onnxruntime",),
    "pytorch": ("torch",),
    "transformers": ("torch", "transformers", "PIL", "fastnn_client"),
}
_PARAMETER = "fastnn_device"


@dataclass(frozen=True)
class Device:
    name: str  # cpu or cuda:N
    is_required: bool  # with `auto`, a model that cannot use the GPU runs on the CPU

    @classmethod
    def find(cls, asked: str) -> "Device":
        if not (found := re.fullmatch(r"cpu|auto|cuda(?::(\d+))?", str(asked))):
            raise InputError(f"'{asked}' is not a device: choose cpu, auto or cuda:N")
        if asked == "cpu":
            return cls("cpu", True)
        import torch

        number, count = int(found[1] or 0), torch.cuda.device_count()
        if number >= count and asked != "auto":
            raise InputError(f"there is no device cuda:{number}, as torch sees {count} GPU(s)")
        return cls(f"cuda:{number}" if count else "cpu", asked != "auto")

    @property
    def format(self) -> Literal["onnx", "torchscript"]:
        """The format in which a checkpoint runs here."""
        return "onnx" if self.name == "cpu" or _onnx_has_cuda() else "torchscript"

    def place(self, name: str, config: ModelConfig, backend: str, imports: Collection[str]) -> None:
        """Tell a stand-in, or a Python model that has our parameter, to run here."""
        groups, cpu = config.instance_group, ModelInstanceGroup.KIND_CPU
        is_free = backend in STAND_INS and not any(g.kind == cpu for g in groups)
        if self.name == "cpu" or not (is_free or _PARAMETER in config.parameters):
            return
        if "onnxruntime" in imports and self.format != "onnx":
            if not self.is_required:
                return
            raise InputError(
                f"model '{name}' cannot run on {self.name}, as this ONNX Runtime has no CUDA. "
                "Install onnxruntime-gpu in its place, or serve the checkpoint or a TorchScript "
                "export, which torch runs"
            )
        config.parameters[_PARAMETER].string_value = self.name
        # The model moves its own tensors. Triton would start an instance for each GPU.
        for group in groups or [groups.add(count=1)]:
            group.kind = cpu
            group.ClearField("gpus")


def _onnx_has_cuda() -> bool:
    if not find_spec("onnxruntime"):
        return False
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()

"""Runs a checkpoint that has no faithful export, with the inputs and outputs of one."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnn_client._serving.runtime import pytorch_backend
    from fastnn_client._serving.runtime.stand_in import Arrays
else:
    import pytorch_backend
    from stand_in import Arrays

# transformers imports these if it can, and their newer releases refuse the server's numpy 1.
for _unused in ("scipy", "sklearn", "pandas"):
    sys.modules.setdefault(_unused, None)  # type: ignore[arg-type]


class TritonPythonModel(pytorch_backend.TritonPythonModel):
    default_file = "transformers.json"

    def load(self, path: Path, config: dict[str, Any]) -> None:
        from fastnn_client._export.pretrained import load_model

        module = load_model(path.with_name("checkpoint"), **json.loads(path.read_bytes()))
        self._module = module.to(self.device)
        self._names = [tensor["name"] for tensor in config["output"]]

    def native_load_errors(self, config: dict[str, Any]) -> Iterator[str]:
        return iter(())

    def forward(self, inputs: Arrays) -> Arrays:
        import torch

        from fastnn_client._export.signature import twin

        with torch.inference_mode():
            outputs = twin(self._module)(**inputs)
        return {name: outputs[name].cpu() for name in self._names}

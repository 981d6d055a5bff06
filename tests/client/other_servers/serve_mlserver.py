"""Serves the test models on MLServer. Run it in an empty folder, with an HTTP and a gRPC port."""

import json
import os
import sys
from pathlib import Path

from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput

LOGITS = {"name": "logits", "datatype": "FP32", "shape": [-1, 2]}
FEATURES = {"name": "x", "datatype": "FP32", "shape": [-1, 2]}


class Echo(MLModel):
    async def predict(self, request):
        outputs = [
            ResponseOutput(name=f"{t.name}_out", datatype=t.datatype, shape=t.shape, data=t.data)
            for t in request.inputs
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)


class Swap(MLModel):
    """It answers with logits only if they are asked for, as mlserver-sklearn does."""

    async def predict(self, request):
        (x,) = request.inputs
        name = request.outputs[0].name if request.outputs else "label"
        data = [x.data[index ^ 1] for index in range(len(x.data))]
        output = ResponseOutput(name=name, datatype="FP32", shape=x.shape, data=data)
        return InferenceResponse(model_name=self.name, model_version=self.version, outputs=[output])


def main(http_port, grpc_port):
    kinds = {"ids": "INT64", "half": "FP16", "flag": "BOOL", "text": "BYTES"}
    echoed = [{"name": name, "datatype": kind, "shape": [-1, 1]} for name, kind in kinds.items()]
    swap = {"implementation": "serve_mlserver.Swap", "inputs": [FEATURES], "outputs": [LOGITS]}
    models = {
        "swap": swap,
        "named": swap | {"parameters": {"version": "v0.1.0"}},
        "undeclared": {"implementation": "serve_mlserver.Swap"},
        "echo": {
            "implementation": "serve_mlserver.Echo",
            "inputs": echoed,
            "outputs": [tensor | {"name": f"{tensor['name']}_out"} for tensor in echoed],
        },
    }
    for name, settings in models.items():
        Path(name).mkdir()
        Path(name, "model-settings.json").write_text(json.dumps(settings | {"name": name}))
    ports = {"host": "127.0.0.1", "http_port": http_port, "grpc_port": grpc_port}
    plain = {"metrics_endpoint": None, "parallel_workers": 0, "debug": False}
    Path("settings.json").write_text(json.dumps(ports | plain))
    program = Path(sys.executable).with_name("mlserver")
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    os.execve(program, [program, "start", "."], variables)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
